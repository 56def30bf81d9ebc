# ZeRO-3 shards the weights too. They are gathered while sampling.
stage: 3
zero_optimization: # passed to DeepSpeed; "auto" follows the model's hidden size
  reduce_bucket_size: auto
  stage3_prefetch_bucket_size: auto
  stage3_param_persistence_threshold: auto # smaller tensors stay whole on every rank
