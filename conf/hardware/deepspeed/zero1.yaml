# ZeRO-1 shards the optimizer state.
stage: 1
