# @package _global_
# For checkpoint=builtin, and any other model of the size model=small. It runs on a CPU, and so do its judges.
defaults:
  - tiny
  - override /judges: small
  - _self_

judges: {choosing: facebook/wav2vec2-base-960h}

finetune:
  trainer: {learning_rate: 3.0e-3}
  # As in its pretraining.
  data: {reference_min_seconds: 2.0, reference_max_seconds: 6.0}

dpo:
  trainer: {learning_rate: 2.0e-4}
  sample: {voices_per_text: 1}
  validation: {repeats: 2}
