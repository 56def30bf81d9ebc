"""`exp report`: which run won, read from the runs' folders alone."""
