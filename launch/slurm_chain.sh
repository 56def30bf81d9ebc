#!/usr/bin/env bash
# Queue a training, and behind it a greedy evaluation of the model that it will produce.
#   launch/slurm_chain.sh outputs/chain scale=full launcher.partition=gpu
set -euo pipefail

folder=${1:?give a folder for the two runs}
shared=(hardware=1xa100 launcher=slurm "${@:2}")

python -m exp.run "${shared[@]}" "run_dir='$folder/train'"
python -m exp.run "${shared[@]}" "run_dir='$folder/eval'" algo=eval eval.temperature=0 \
  "model.path='$folder/train'" "launcher.after='$folder/train'"
