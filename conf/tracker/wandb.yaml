# Weights & Biases. WANDB_API_KEY, WANDB_ENTITY and its other variables apply.
name: wandb
project: exp
url: null # of a server of your own
offline: false # keep everything in the run's folder, for `wandb sync`
