# Adds a language, and keeps the model's English by replaying it. Texts in the new language begin with its tag.
inputs:
  source: # Recordings in the new language.
  language: # Its tag, such as de.
  checkpoint: nineninesix/gepard-1.0
  out: runs/new-language
  replay: $out/own-speech.parquet # Speech in the languages that it has, or null. Unset: English that it speaks itself.
  replay_rows: 200000

stages:
  doctor:
    command: doctor
    checkpoint: $checkpoint
    quick: true
    out: $out/doctor.json

  speech:
    command: own-speech
    checkpoint: $checkpoint
    replay: $replay
    out: $out/own-speech.parquet

  corpus:
    command: dataset
    sources:
      new: {path: $source, language: $language}
      replay: {path: $replay, share: 0.25, limit: $replay_rows}
    codec_of: $checkpoint
    check: {enabled: true}
    out: $out/corpus

  report:
    command: inspect
    corpus: $out/corpus
    out: $out/corpus.html

  finetune:
    command: finetune
    checkpoint: $checkpoint
    corpus: $out/corpus
    out: $out/finetune
    # A language takes more learning than a voice.
    lora: {rank: 64, alpha: 128}
    trainer: {optimiser: muon, epochs: 10, min_steps: 1000}
    # Jittered codes teach it to recover from its own slips.
    data: {textless_share: 0.15, code_jitter: 0.15}
    # Half of the rollouts go to English, and the new language has more slips to unlearn.
    distil: {steps: 576}
    listen: {judges: {language: $language}}

  eval:
    command: eval
    checkpoint: $out/finetune/final
    baseline: $checkpoint
    corpus: $out/corpus
    goal: language
    guard: 0.05
    judges: {language: $language}
    decides: true
    out: $out/eval

  export:
    command: hand-over
    checkpoint: $out/finetune/final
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
  finetune.listen.judges.recogniser: eval.judges.recogniser
  finetune.listen.judges.speaker: eval.judges.speaker
