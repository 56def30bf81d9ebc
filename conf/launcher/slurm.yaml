# Check the run, submit it to SLURM, and return. Nodes, GPUs, CPUs and memory come from `hardware`, which can't be
# `auto`. A sweep becomes a job array.
name: slurm
partition: null
account: null
time: "4:00:00" # keep the quotes: YAML reads 4:00:00 as a number
setup: []
wait: false
