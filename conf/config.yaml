# A run is one choice from each group, plus overrides. docs/reference.md describes every key.
defaults:
  - base # registered in exp/config/compose.py: lets an override add a key without "+"
  - _self_
  - model: smollm2_135m
  - dataset: auto
  - reward: auto
  - env: none
  - algo: grpo
  - hardware: auto
  - launcher: local
  - tracker: none
  - search: none
  - experiment: null

scale: auto
seed: 0
name: null
output_root: outputs
run_dir: null
dry_run: false
accept_changes: false
branch_from: null
preference: null

bounds:
  rate: 0.1
  damping: 3.0
  max_multiplier: 10.0

eval:
  every: auto
  samples: auto
  temperature: auto
  max_new_tokens: null
  seed: 0
  measure: null
  patience: null
  grid: null
  sets: {}

checkpoint:
  minutes: 30
  keep_best: true

timeout:
  reward: null
  tool: null
  env: null
  warn: 600
  stall: auto
  stall_requeues: 2

export:
  weights: last
  merge: false
  merge_dtype: auto
  hub_id: null
