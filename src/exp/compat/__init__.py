"""What exists only to keep the runs and programs of earlier releases working. No other code needs to read it."""
