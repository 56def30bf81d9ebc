#!/usr/bin/env bash
# Two learning rates, three seeds each, one job after another. All six are evaluated on the same prompts.
set -euo pipefail

exec python -m exp.run -m name=lr_sweep trainer.learning_rate=1e-4,4e-4 seed=1,2,3 "$@"
