# ZeRO-3 shards the weights too. They are gathered for sampling, so each device needs room for a whole copy, unless you
# use vLLM or `trainer.ds3_gather_for_generation=false`.
stage: 3
zero_optimization:
  reduce_bucket_size: auto
  stage3_prefetch_bucket_size: auto
  stage3_param_persistence_threshold: auto # smaller tensors stay whole on every rank
