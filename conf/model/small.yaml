# @package _global_
# The size of checkpoint=builtin: about the most that two CPU cores can train in an hour or two.
preset: builtin

model:
  backbone: null
  layers: 6
  width: 160
  heads: 4
  kv_heads: 2
  head_dim: 40
  mlp_width: 384
  vocabulary: 320
  audio_embed_dim: 6
  dtype: float32
  compressor: {num_queries: 4, num_layers: 1, num_heads: 4, ffn_hidden_size_multiplier: 2, dropout: 0.0}

trainer:
  epochs: 2
  batch_size: 12
  optimiser: muon
  learning_rate: 4.0e-3
  # Nothing here is pretrained, so nothing needs sparing.
  rates: {text_table: 1.0, audio: 1.0, stop_head: 1.0, voice: 0.3}
  warmup_steps: 100
  weight_decay: 0.05
  beta2: 0.98
  save_every: 500

data:
  reference_min_seconds: 2.0
  reference_max_seconds: 6.0
  code_jitter: 0.4

loss:
  alignment_weight: 4.0
  regularisers_start: 100
  diversity_ramp: 150
  contrast_ramp: 50
