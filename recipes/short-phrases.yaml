# Makes one- and two-word replies reliable in a single pass: distillation, and then DPO on the failures that remain.
inputs:
  source: # Recordings with short phrases among them. They give the voices, the phrases, and the judge's own floor.
  checkpoint: nineninesix/gepard-1.0
  out: runs/short-phrases
  prompts: $out/corpus # A file of phrases to practise. A corpus gives its own short texts, and the English ones that ship.
  voices: $out/corpus
  language: null # A tag, if the checkpoint was trained with one.
  spoken: $language # What the judges listen for, such as es. null: what is heard in the recordings.

stages:
  corpus:
    command: dataset
    source: $source
    codec_of: $checkpoint
    language: $language
    check: {enabled: true, language: $spoken}
    # Nothing trains on the recordings, so the verdict can have many of their phrases.
    validation_share: 0.3
    out: $out/corpus

  doctor:
    command: doctor
    checkpoint: $checkpoint
    quick: true
    out: $out/doctor.json

  distil:
    command: distil
    checkpoint: $checkpoint
    prompts: $prompts
    voices: $voices
    goal: short-phrases
    listen: {judges: {language: $spoken}}
    out: $out/distil

  dpo:
    command: dpo
    checkpoint: $out/distil/final
    prompts: $prompts
    voices: $voices
    rounds: 2
    sample: {limit: 400} # Each round draws other prompts.
    shards: auto
    judges: {language: $spoken}
    out: $out/dpo

  eval:
    command: eval
    checkpoint: $out/dpo/final
    baseline: $checkpoint
    corpus: $out/corpus
    goal: short-phrases
    repeats: 4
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
  doctor.judges.recogniser: eval.judges.recogniser
  doctor.judges.speaker: eval.judges.speaker
  corpus.check.recogniser: eval.judges.recogniser
  distil.listen.judges.recogniser: eval.judges.recogniser
  distil.listen.judges.speaker: eval.judges.speaker
