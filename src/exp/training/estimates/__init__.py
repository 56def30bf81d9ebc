"""What a dry run can tell of a run: its sizes, time, memory, disk and first sample, and whether its trainer starts."""
