"""Sources of records, the held-out split, and how a prompt becomes tokens."""
