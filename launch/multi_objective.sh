#!/usr/bin/env bash
# Scalarised RL, Rewarded Soups and Rewards-in-Context on one task, and a report with their fronts. Run it again to resume.
#   launch/multi_objective.sh outputs/fronts                          # here, at a laptop's size
#   RL=hh_morlhf RIC=hh_ric launch/multi_objective.sh outputs/fronts launcher=slurm
# Overrides go to every run. On SLURM all are queued at once; run `exp report` when they have finished.
set -euo pipefail

folder=${1:?give a folder for the runs}
shared=("${@:2}")
rl=${RL:-hh_morlhf_small}
ric=${RIC:-hh_ric_small}

at() { printf "'%s'" "${folder//\'/\\\'}/$1"; } # a run's folder, quoted for Hydra

after=()
if [[ " ${shared[*]} " == *" launcher=slurm "* ]]; then after=("launcher.after=$(at morlhf)"); fi

# The sweep's jobs 0 and 1 each train for one reward alone, and so are the soup's ingredients.
python -m exp.run -m "experiment=$rl" "${shared[@]}" "run_dir=$(at morlhf)" "preference=1,0,${BETWEEN:-0.75,0.5,0.25}"
python -m exp.run "experiment=$rl" "${shared[@]}" "${after[@]}" "run_dir=$(at soup)" name=soup \
  algo=soup "algo.runs=[$(at morlhf/0),$(at morlhf/1)]"
python -m exp.run "experiment=$ric" "${shared[@]}" "run_dir=$(at ric)"
python -m exp report --output "$folder/report.html" --json "$folder/report.json" -- "$folder"
