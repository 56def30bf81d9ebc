"""The parent process: prepare a run's folder, start its workers, and report how they ended."""
