# Submit to SLURM. Nodes, GPUs, CPUs and memory come from hardware. docs/slurm.md lists every key.
name: slurm
partition: null
account: null
time: "4:00:00" # keep the quotes: YAML reads 4:00:00 as a number. At the limit the job saves and requeues.
setup: [] # shell lines to run first, such as "module load cuda"
wait: false # follow the log, and exit with the job's status
