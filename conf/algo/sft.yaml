# @package _global_
# Fine-tune on the dataset's demonstrations, with the loss on the last reply alone, or with algo.turns=all on every one.
algo:
  _target_: exp.algos.offline.sft.SFT

# Any field of TRL's SFTConfig. Unless you set them: one epoch, and learning_rate 2e-4 with LoRA and 2e-5 without.
# docs/scale.md has those of scale=full.
trainer:
  per_device_train_batch_size: ${by_scale:8,4}
  logging_steps: 1
  save_steps: ${by_scale:100,0} # 0 leaves it to checkpoint.minutes
  save_total_limit: 2
