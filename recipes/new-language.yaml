# Adds a language, while replaying those that the model has. Its general set then shows what was forgotten.
inputs:
  source: # Recordings in the new language.
  language: # Its tag, such as ar.
  replay: nineninesix/emolia_filtered_nano_codec_21_dataset # Speech in the languages that it already speaks, or null.
  replay_rows: 200000
  checkpoint: nineninesix/gepard-1.0
  out: runs/new-language

stages:
  corpus:
    command: dataset
    sources:
      new: {path: $source, language: $language}
      replay: {path: $replay, share: 0.5, limit: $replay_rows}
    codec_of: $checkpoint
    out: $out/corpus

  tokenizer:
    command: check-tokenizer
    checkpoint: $checkpoint
    corpus: $out/corpus

  report:
    command: inspect
    corpus: $out/corpus
    out: $out/corpus.html

  finetune:
    command: finetune
    checkpoint: $checkpoint
    corpus: $out/corpus
    voice: none
    out: $out/finetune
    # Off for now, so that the next stage sees which lengths fail in this language.
    repetition: {enabled: false}
    trainer: {learning_rate: 1e-4, min_steps: 1000}
    # The starting model does not know these words, so it has nothing to teach.
    guidance: {weights: [0]}
    listen: {judges: {language: $language, speaker: null}}

  lengths:
    command: eval
    checkpoint: $out/finetune/final
    baseline: none
    corpus: $out/corpus
    general: none
    edges: none
    judges: {speaker: null, quality: false}
    out: $out/lengths

  refit:
    command: finetune
    checkpoint: $out/finetune/final
    corpus: $out/corpus
    voice: none
    out: $out/refit
    repetition: {enabled: true, fit_on: $out/lengths}
    data: {favour_short: true}
    trainer: {learning_rate: 1e-4, epochs: 1, min_steps: 300}
    listen: {judges: {language: $language, speaker: null}}

  eval:
    command: eval
    checkpoint: $out/refit/final
    baseline: $checkpoint
    corpus: $out/corpus
    judges: {language: $language}
    decides: true
    out: $out/eval

  export:
    command: hand-over
    checkpoint: $out/refit/final
    # If the evaluation finds the trained model worse, the result is this one.
    fallback: $checkpoint
    out: $out/final

  verify:
    command: verify
    checkpoint: $out/final

follows:
  export.evaluation: eval.out
  lengths.judges.recogniser: eval.judges.recogniser
  finetune.listen.judges.recogniser: eval.judges.recogniser
  refit.listen.judges.recogniser: eval.judges.recogniser
