"""How the user's code is run: within a time limit, on copies, and with no way to end or change the run."""
