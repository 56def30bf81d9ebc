"""`-m ... search=halving`: run a sweep in rounds, and stop the jobs that are behind."""
