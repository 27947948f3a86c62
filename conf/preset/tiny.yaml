# @package _global_
# For any model narrower than 512. A narrower model takes a higher rate, and a CPU a smaller batch.
defaults:
  - gepard
  - _self_

# Listening has to be as quick as this model's training.
judges: {choosing: openai/whisper-tiny, choosing_after_reward: openai/whisper-tiny}

finetune:
  trainer: {learning_rate: 1.6e-3, batch_size: 8, warmup_steps: 20}
  distil: {steps: 144, batch_size: 8, learning_rate: 1.6e-3}

distil:
  trainer: {learning_rate: 2.0e-3, batch_size: 8, steps: 288}

enrol:
  trainer: {learning_rate: 1.0e-2}

grpo:
  trainer: {learning_rate: 1.0e-3, batch_size: 8, steps: 60}
  sample: {rollouts: 4}
  listen: {limit: 96}

# Its products are too small to share among threads.
serve:
  threads: 1
