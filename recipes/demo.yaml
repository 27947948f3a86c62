# Every stage, on the tiny model and the built-in codec: from nothing to speech that a recogniser understands.
inputs:
  out: runs/demo

stages:
  corpus:
    command: dataset
    source: $data/demo/pretrain.parquet
    codec: builtin
    # The corpus is synthetic and large for its model, so few texts need holding out.
    validation_share: 0.02
    out: $out/corpus

  pretrain:
    command: pretrain
    model: tiny
    corpus: $out/corpus
    out: $out/pretrain
    # With the published optimiser and little jitter, this much training leaves the digits in the wrong order.
    trainer: {optimiser: muon, steps: 6000, batch_size: 16, learning_rate: 5e-3, epsilon: 1e-8, validate_every: 500}
    data: {code_jitter: 0.5, textless_share: 0.06}

  recordings:
    command: demo-voices
    clips: 150
    prompts: 100
    out: $out/recordings

  dataset:
    command: dataset
    source: $out/recordings/speech
    codec: builtin
    out: $out/recordings-corpus

  finetune:
    command: finetune
    checkpoint: $out/pretrain/final
    corpus: $out/recordings-corpus
    out: $out/finetune
    # The tiny tokenizer makes one token of a word, so only one- and two-word phrases count as short.
    repetition: {enabled: true, apply_below: 4, target_text_tokens: 6}
    data: {reference_min_seconds: 1.5, reference_max_seconds: 3, code_jitter: 0.5, textless_share: 0.06}
    lora: {rank: 16, alpha: 32, dropout: 0.05, targets: [q_proj, k_proj, v_proj, o_proj]}
    trainer: {steps: 200, batch_size: 16, min_steps: null, learning_rate: 1e-3, validate_every: 50}
    # The texts that ship to listen to are ordinary English, and this model says nothing outside its grammar.
    listen: false

  dpo:
    command: dpo
    checkpoint: $out/finetune/final
    prompts: $out/recordings/prompts.txt
    voices: $out/recordings/references
    out: $out/dpo
    sample: {voices_per_text: 2, rollouts: 4}
    # Not the recogniser that measures the result.
    judges: {recogniser: facebook/wav2vec2-base-960h, speaker: null}
    trainer: {batch_size: 8, learning_rate: 2e-4, rates: {stop_head: 1}, precision: fp32}
    listen: false

  merge:
    command: merge
    checkpoint: $out/dpo/adapter
    out: $out/final
    overwrite: true

  samples:
    command: demo-samples
    checkpoint: $out/final
    reference: $out/recordings/references/ljspeech.wav
    recogniser: openai/whisper-base
    out: $out/samples

  eval:
    command: eval
    checkpoint: $out/final
    baseline: $out/pretrain/final
    corpus: $out/corpus
    voices: $out/recordings/references
    # The shipped sets are ordinary English, and this model says nothing outside its grammar.
    texts: $out/recordings/held-out.txt
    general: $out/recordings/general.txt
    edges: $out/recordings/edges.txt
    short: $out/recordings/short.txt
    limit: 24
    repeats: 2
    judges: {recogniser: openai/whisper-base, speaker: resemblyzer}
    out: $out/eval
