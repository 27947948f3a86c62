# Makes the model say your names and jargon as your recordings do: by respelling where that is enough, and else by training.
extends: voice
inputs:
  source: # Recordings of sentences that use the terms, about ten for each.
  terms: # A text file with one term on each line, spelt as in the transcripts. A respelling may follow: Nguyen = win
  out: runs/vocabulary
  keep_speaker: null
  voice: none # The default voice stays as it was.

stages:
  corpus:
    check: {terms: $terms}
  respell:
    after: doctor
    command: respell
    checkpoint: $checkpoint
    terms: $terms
    corpus: $out/corpus
    judges: {language: $spoken}
    out: $out/respelt
  enrol: null
  finetune:
    checkpoint: $out/respelt/final
    terms: $out/respelt/remaining.txt
    # Rows without a reference would draw the default voice towards these speakers.
    data: {null_share: 0}
  eval:
    terms: $terms
    goal: terms
  export:
    fallback: $out/respelt/final

follows:
  respell.judges.recogniser: eval.judges.recogniser
