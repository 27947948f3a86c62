# The full size: 555.7M parameters.
backbone: nineninesix/qwen3_5-full-attn-only-14
layers: 14
width: 1024
heads: 8
kv_heads: 2
head_dim: 256
mlp_width: 3584
vocabulary: 248320
special_tokens:
  start_of_speech: 248070
  end_of_speech: 248071
  start_of_text: 248073
  end_of_text: 248074
  tts_pad: 248076
  tokeniser_length: 248077
