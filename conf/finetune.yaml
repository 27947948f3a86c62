# Its rates, batches and judges are in preset/, where builtin builds on tiny, and that on gepard. --cfg shows the sum.
checkpoint: nineninesix/gepard-1.0
out: runs/finetune
trainer:
  epochs: 3
  min_steps: 300
  frame_budget: 2048
  clip_norm: 1.0
  save_every: 200
data:
  # Guidance compares the model with itself without the text, so that branch has to learn the voice too.
  textless_share: 0.3
listen:
  times: 2
guidance:
  scales: [2.0, 1.5]
  weights: [1.25, 0.6, 0.0, 2.0]
  frames: [4000, 20]
