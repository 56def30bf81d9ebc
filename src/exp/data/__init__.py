"""Sources of prompts, the held-out split, and how a prompt becomes tokens."""
