# @package _global_
# Small enough to learn a narrow domain from nothing, in minutes on two CPU cores.
model:
  backbone: null
  layers: 4
  width: 128
  heads: 4
  kv_heads: 2
  head_dim: 32
  mlp_width: 384
  vocabulary: 1024
  audio_embed_dim: 8
  dtype: float32
  compressor: {num_queries: 4, num_layers: 1, num_heads: 4, ffn_hidden_size_multiplier: 2, dropout: 0.0}

trainer:
  epochs: 20
  batch_size: 24
  learning_rate: 3.0e-3
  # Nothing here is pretrained, so nothing needs sparing.
  rates: {text_table: 1.0, audio: 1.0, stop_head: 1.0, voice: 0.3}
  warmup_steps: 100
  weight_decay: 0.05
  beta2: 0.98
  # At this rate, 1e-8 turns the rounding of near-zero gradients into steps that depend on the number of passes.
  epsilon: 1.0e-5
  save_every: 500

data:
  reference_min_seconds: 1.5
  reference_max_seconds: 3.0
  code_jitter: 0.15

loss:
  regularisers_start: 100
  diversity_ramp: 150
  contrast_ramp: 50
