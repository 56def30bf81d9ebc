#!/usr/bin/env bash
# Two learning rates and three seeds as one job array, two jobs at a time, each on one GPU.
set -euo pipefail

exec python -m exp.run -m name=lr_sweep trainer.learning_rate=1e-4,4e-4 seed=1,2,3 \
  hardware=1xa100 launcher=slurm launcher.parallelism=2 "$@"
