# @package _global_
# Train a reward model on the dataset's pairs. Use the run's folder as reward.rm.path.
algo:
  _target_: exp.algos.offline.reward_model.TrainRewardModel
  head_only: false # true freezes the trunk; otherwise model.lora decides
  input: auto # what it reads, as reward.rm.input

# Any field of TRL's RewardConfig. Unless you set them: one epoch, and learning_rate 1e-3 for the head alone,
# 1e-4 with LoRA and 1e-5 without.
trainer:
  per_device_train_batch_size: 8
  logging_steps: 1
  save_steps: 100
  save_total_limit: 2
