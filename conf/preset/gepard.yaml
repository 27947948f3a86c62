# @package _global_
# The published size. The other presets change only numbers and judges in this file: a size never chooses a method.
defaults:
  - /judges: large
  - _self_

dataset:
  transcriber: ${judges.transcriber}
  check: {recogniser: "${judges.check}", other_recogniser: "${judges.other_check}"}

finetune:
  trainer: {learning_rate: 2.0e-4, batch_size: 64, warmup_steps: 150}
  data: {reference_min_seconds: 3.0, reference_max_seconds: 15.0}
  distil: {steps: 288, batch_size: 16, learning_rate: 2.0e-4}
  listen:
    limit: 48
    judges: {recogniser: "${judges.choosing}", speaker: "${judges.speaker}"}
    other_recogniser: ${judges.verdict}

distil:
  trainer: {learning_rate: 2.0e-4, batch_size: 16, steps: 384}
  listen:
    judges: ${finetune.listen.judges}
    other_recogniser: ${judges.verdict}

respell:
  judges: {recogniser: "${judges.choosing}"}

enrol:
  transcriber: ${judges.transcriber}
  trainer: {learning_rate: 1.0e-3}
  listen:
    judges: ${finetune.listen.judges}
    other_recogniser: ${judges.verdict}

dpo:
  trainer: {learning_rate: 1.0e-5}
  sample: {voices_per_text: 5}
  validation: {repeats: 4}
  judges: {recogniser: "${judges.reward}", speaker: "${judges.speaker}"}
  listen:
    judges: {recogniser: "${judges.choosing_after_reward}", speaker: "${judges.speaker}"}

grpo:
  trainer: {learning_rate: 1.0e-5, batch_size: 16, steps: 500}
  sample: {rollouts: 12}
  judges: ${dpo.judges}
  listen:
    limit: 144
    judges: ${dpo.listen.judges}

eval:
  judges: {recogniser: "${judges.verdict}", speaker: "${judges.speaker}"}

doctor:
  judges: ${finetune.listen.judges}

serve:
  threads: null
