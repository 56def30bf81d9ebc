"""One rank of a run. It knows the run's folder and nothing of how it was launched."""
