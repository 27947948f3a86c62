# For a CPU. wav2vec2 takes a quarter of Whisper's time, since Whisper pads every clip to 30 seconds.
verdict: openai/whisper-base
choosing: facebook/wav2vec2-base-960h
reward: facebook/wav2vec2-base-960h
choosing_after_reward: openai/whisper-tiny
transcriber: openai/whisper-small
check: facebook/wav2vec2-base-960h
# For other languages. It wrongly sets aside 16 of Kerstin's 1,374 German clips, mostly for names or its own loops.
other_check: openai/whisper-tiny
speaker: resemblyzer
