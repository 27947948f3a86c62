# The rate, the batch and the steps are not set here, because checkpoint=builtin has its own. `--help` shows them.
out: runs/grpo
trainer:
  frame_budget: 2048
  clip_norm: 1.0
  save_every: 25
