# Trains every weight but the Q-Former's, for tens of hours of audio or more. With less, LoRA forgets less.
extends: voice
inputs:
  out: runs/full-finetune
  keep_speaker: null

stages:
  enrol: null
  finetune:
    method: full
    # A few speakers would teach it to forget all the others.
    freeze: [voice]
    trainer: {learning_rate: 5e-5}
