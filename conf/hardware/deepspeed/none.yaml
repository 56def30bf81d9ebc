# No DeepSpeed. Several processes each hold everything (PyTorch DDP).
stage: 0
