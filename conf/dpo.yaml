# The published DPO recipe. All four stages read this file.
out: runs/dpo
lora:
  targets: [q_proj, v_proj]
  dropout: 0.0
trainer:
  epochs: 2
  batch_size: 16
  frame_budget: 2048
  warmup_steps: 100
  clip_norm: 1.0
  save_every: 200
