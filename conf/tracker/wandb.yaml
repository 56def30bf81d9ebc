# Weights & Biases. `WANDB_API_KEY`, `WANDB_ENTITY` and its other variables apply.
name: wandb
project: exp
url: null
offline: false
