# The lowest stage with which the run is expected to fit: none, ZeRO-2 or ZeRO-3. The plan says which.
defaults:
  - zero3
  - _self_

stage: auto
