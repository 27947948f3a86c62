# The published pretraining recipe. The model comes last, so that a size can bring settings of its own.
defaults:
  - _self_
  - model: gepard

out: runs/pretrain
trainer:
  epochs: 1
  batch_size: 512
  learning_rate: 9.0e-4
  warmup_steps: 500
  clip_norm: 3.0
listen:
  enabled: false
  times: 10
