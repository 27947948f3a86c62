# The published LoRA recipe.
checkpoint: nineninesix/gepard-1.0
out: runs/finetune
trainer:
  epochs: 3
  batch_size: 64
  frame_budget: 2048
  learning_rate: 2.0e-4
  warmup_steps: 150
  clip_norm: 1.0
  save_every: 200
