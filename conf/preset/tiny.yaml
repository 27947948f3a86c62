# @package _global_
# For any model narrower than 512. A narrower model takes a higher rate, and a CPU a smaller batch.
defaults:
  - gepard
  - override /judges: small
  - _self_

finetune:
  trainer: {learning_rate: 1.6e-3, batch_size: 8, warmup_steps: 20}
  distil: {batch_size: 8}

distil:
  trainer: {learning_rate: 2.0e-3, batch_size: 8, steps: 288}

enrol:
  trainer: {learning_rate: 1.0e-2}

grpo:
  trainer: {learning_rate: 1.0e-3, batch_size: 8, steps: 60}
  sample: {rollouts: 4}
  listen: {limit: 96}
