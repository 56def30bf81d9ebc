# @package _global_
# Fine-tune on the dataset's demonstrations, with the loss on the last reply alone, or with algo.turns=all on every one.
algo:
  _target_: exp.algos.offline.sft.SFT

# Any field of TRL's SFTConfig. Unless you set them: one epoch, and learning_rate 2e-4 with LoRA and 2e-5 without.
trainer:
  per_device_train_batch_size: 8
  logging_steps: 1
  save_steps: 100
  save_total_limit: 2
