verdict: openai/whisper-large-v3-turbo
choosing: openai/whisper-large-v3-turbo
# DPO and GRPO learn to please their recogniser, so another one chooses their result. This one knows only English.
reward: distil-whisper/distil-large-v3
choosing_after_reward: openai/whisper-large-v3-turbo
transcriber: openai/whisper-large-v3-turbo
check: openai/whisper-large-v3-turbo
other_check: openai/whisper-large-v3-turbo
speaker: microsoft/wavlm-base-plus-sv
