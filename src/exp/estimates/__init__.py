"""What a dry run can tell of a run: its memory, its first sample, and whether its trainer would start."""
