# Rebuilds checkpoint=builtin from Piper's speech, in about two hours on two cores. It needs the demo extra.
inputs:
  out: runs/builtin # The model ends in final/ here. The same command again resumes it.
  shards: 22 # Hundreds of texts for Piper to speak.
  uses: 16 # How many pseudo-speakers say each of them.
  steps: 5600 # Of 12 clips each.

stages:
  speech:
    command: builtin-corpus
    shards: $shards
    uses: $uses
    out: $out/speech

  corpus:
    command: dataset
    source: $out/speech/speech.parquet
    codec: builtin
    validation_share: 0.015
    out: $out/corpus

  pretrain:
    command: pretrain
    model: small
    model.pronunciations: $out/speech/pronunciations.txt
    corpus: $out/corpus
    out: $out/pretrain
    trainer: {steps: $steps, validate_every: 250, save_every: 250, validation_size: 48}
    # The export gets a default voice, so the null prefix needs few rows. Guidance needs the textless ones.
    data: {null_share: 0.02, textless_share: 0.04}

  export:
    command: merge
    checkpoint: $out/pretrain/final
    voice: $out/speech/ljspeech.wav
    out: $out/final

  verify:
    command: verify
    checkpoint: $out/final
