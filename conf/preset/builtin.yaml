# @package _global_
# For checkpoint=builtin, and any other model of the size model=small.
defaults:
  - tiny
  - _self_

finetune:
  trainer: {learning_rate: 1.28e-3}
  # As in its pretraining.
  data: {code_jitter: 0.4, reference_min_seconds: 2.0, reference_max_seconds: 6.0}
  loss: {alignment_weight: 4.0}
  listen: {limit: 32}
