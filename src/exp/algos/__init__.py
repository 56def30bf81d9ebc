"""What a run does: one file per algorithm, and the parts that they share."""
