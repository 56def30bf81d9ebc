"""`launcher=slurm`: submit through submitit, and look after the run on its nodes."""
