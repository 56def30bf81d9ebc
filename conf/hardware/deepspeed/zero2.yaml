# ZeRO-2 shards the optimizer state and the gradients.
stage: 2
