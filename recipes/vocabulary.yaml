# Teaches terms that the base model mangles, from recordings that use them, and scores it on those terms.
extends: voice
inputs:
  terms: # A text file with one term on each line, spelt as in the transcripts.
  out: runs/vocabulary
  keep_speaker: null
  voice: none # The default voice stays as it was.

stages:
  enrol: null
  eval:
    terms: $terms
