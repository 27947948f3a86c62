# Makes one- and two-word phrases reliable in a single pass: LoRA with text repetition, then two rounds of DPO.
inputs:
  source: # Recordings of many speakers, with short phrases among them.
  checkpoint: nineninesix/gepard-1.0
  out: runs/short-phrases
  prompts: null # A file of prompts for DPO. null: the English ones that ship.
  voices: $out/corpus
  language: null
  spoken: $language # What the judges listen for, such as es. null: English.

stages:
  corpus:
    command: dataset
    source: $source
    codec_of: $checkpoint
    language: $language
    out: $out/corpus

  finetune:
    command: finetune
    checkpoint: $checkpoint
    corpus: $out/corpus
    out: $out/finetune
    data: {favour_short: true}
    repetition: {enabled: true}
    listen: {judges: {language: $spoken}}

  dpo:
    command: dpo
    checkpoint: $out/finetune/final
    prompts: $prompts
    voices: $voices
    rounds: 2
    shards: auto
    judges: {language: $spoken}
    out: $out/dpo

  eval:
    command: eval
    checkpoint: $out/dpo/final
    baseline: $checkpoint
    corpus: $out/corpus
    judges: {language: $spoken}
    decides: true
    out: $out/eval

  export:
    command: hand-over
    checkpoint: $out/dpo/final
    # If the evaluation finds the trained model worse, the result is this one.
    fallback: $checkpoint
    out: $out/final

  verify:
    command: verify
    checkpoint: $out/final

follows:
  export.evaluation: eval.out
  finetune.listen.judges.recogniser: eval.judges.recogniser
  finetune.listen.judges.speaker: eval.judges.speaker
