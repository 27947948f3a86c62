# The published LoRA recipe. Its rate, batch, epochs and rank are not set here, because they follow the model's size
# unless a config gives them. `gepard-train finetune --help` shows the published values.
checkpoint: nineninesix/gepard-1.0
out: runs/finetune
trainer:
  frame_budget: 2048
  clip_norm: 1.0
  save_every: 200
