# Its rate, its batch and its judges follow the model: see preset/.
out: runs/distil
lora:
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
trainer:
  epochs: 1
  warmup_steps: 8
  frame_budget: 2048
  clip_norm: 1.0
  save_every: 48
listen:
  limit: 96
  times: 3
guidance:
  scales: [2.5, 1.5]
  weights: [1.25, 0.6, 0.0]
  frames: [4000, 20]
