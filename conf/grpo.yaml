# Its rate, its batch, its steps and its judges follow the model: see preset/.
out: runs/grpo
lora:
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
trainer:
  epochs: 1
  warmup_steps: 10
  frame_budget: 2048
  clip_norm: 1.0
  save_every: 25
