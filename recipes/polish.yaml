# Makes a model that exists more reliable with GRPO, and says whether it worked. It needs no transcribed audio.
inputs:
  checkpoint: # The model to improve.
  voices: "[]" # Recordings of the voices that it will clone, or a corpus. []: its default voice alone.
  prompts: null # A file of texts like those that it will say. null: the English ones that ship.
  out: runs/polish
  spoken: null # What the judges listen for, such as es. null: the checkpoint's language, or English.

stages:
  doctor:
    command: doctor
    checkpoint: $checkpoint
    quick: true
    out: $out/doctor.json

  grpo:
    command: grpo
    checkpoint: $checkpoint
    voices: $voices
    prompts: $prompts
    judges: {language: $spoken}
    out: $out/grpo

  eval:
    command: eval
    checkpoint: $out/grpo/final
    baseline: $checkpoint
    voices: $voices
    judges: {language: $spoken}
    decides: true
    out: $out/eval

  export:
    command: hand-over
    checkpoint: $out/grpo/final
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
