#!/usr/bin/env bash
# SFT, a reward model, PPO, and a greedy evaluation, each from the folders before it. Run it again to resume.
#   launch/pipeline.sh outputs/rlhf                                      # here, one after another
#   launch/pipeline.sh outputs/rlhf hardware=1xa100 launcher=slurm       # queued at once, as a chain
# Overrides go to every stage. Those in SFT, REWARD and PPO go to one: SFT='model=qwen2.5_0.5b dataset.size=null'.
set -euo pipefail

folder=${1:?give a folder for the four runs}
shared=("${@:2}")
read -ra sft <<<"${SFT:-}"
read -ra reward <<<"${REWARD:-}"
read -ra ppo <<<"${PPO:-}"

at() { printf "'%s'" "${folder//\'/\\\'}/$1"; } # a stage's folder, quoted for Hydra

previous=
stage() {
  local after=()
  if [[ -n $previous && " ${shared[*]} " == *" launcher=slurm "* ]]; then after=("launcher.after=$(at "$previous")"); fi
  python -m exp.run "run_dir=$(at "$1")" "${after[@]}" "${shared[@]}" "${@:2}"
  previous=$1
}

task=() # PPO's overrides, without those of the algorithm itself
for override in "${ppo[@]}"; do [[ $override == algo[.=]* || $override == model.path=* ]] || task+=("$override"); done

stage sft experiment=hh_sft "${sft[@]}"
stage reward experiment=hh_reward_model "model.path=$(at sft)" "${reward[@]}"
stage ppo experiment=hh_ppo "model.path=$(at sft)" "reward.rm.path=$(at reward)" "${ppo[@]}"
stage eval experiment=hh_ppo "model.path=$(at ppo)" "reward.rm.path=$(at reward)" "${task[@]}" algo=eval eval.temperature=0
