# @package _global_
# Train a reward model on the dataset's pairs. Use the run's folder as reward.rm.path.
algo:
  _target_: exp.algos.offline.reward_model.TrainRewardModel
  head_only: false # true freezes the trunk; otherwise model.lora decides
  input: auto # what it reads, as reward.rm.input

# Any field of TRL's RewardConfig. Unless you set them: one epoch, and learning_rate 1e-3 for the head alone,
# 1e-4 with LoRA and 1e-5 without.
# docs/scale.md has those of scale=full.
trainer:
  per_device_train_batch_size: ${by_scale:8,4}
  logging_steps: 1
  save_steps: ${by_scale:100,0} # 0 leaves it to checkpoint.minutes
  save_total_limit: 2
