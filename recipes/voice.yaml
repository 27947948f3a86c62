# From a folder of one person's recordings to a verified checkpoint that speaks in their voice, in $out/final.
# For a house style with several speakers, add keep_speaker=null, and voice= naming a recording of the one to serve.
inputs:
  source: # A folder of recordings, or anything else that `dataset` reads.
  checkpoint: nineninesix/gepard-1.0 # The base model. builtin is a small one for trying the job on a CPU.
  out: runs/voice # The folder for everything. The same command again resumes it.
  keep_speaker: main # Whose clips to train on: a name, main for whoever speaks most, or null for everyone.
  speaker: null # A name for every clip, in place of the source's labels.
  voice: auto # The recording that becomes the default voice. auto chooses one.
  language: null # A tag, if the checkpoint was trained with one.
  spoken: $language # What the judges listen for, such as es. null: English.
  polish: false # true improves the fine-tune with GRPO, which takes several times as long as all the rest.

stages:
  corpus:
    command: dataset
    source: $source
    codec_of: $checkpoint
    speaker: $speaker
    keep_speaker: $keep_speaker
    language: $language
    check: {enabled: true, language: $spoken}
    out: $out/corpus

  report:
    command: inspect
    corpus: $out/corpus
    out: $out/corpus.html

  doctor:
    command: doctor
    checkpoint: $checkpoint
    quick: true
    out: $out/doctor.json

  enrol:
    command: enrol
    checkpoint: $checkpoint
    source: $out/corpus
    listen: {judges: {language: $spoken}}
    # It is the fallback for when there is too little speech to train on.
    only_under_seconds: 120
    out: $out/enrolled.voice

  finetune:
    command: finetune
    checkpoint: $checkpoint
    corpus: $out/corpus
    voice: $voice
    out: $out/finetune
    listen: {judges: {language: $spoken}}

  polish:
    when: $polish
    command: grpo
    checkpoint: $out/finetune/final
    judges: {language: $spoken}
    out: $out/polish

  eval:
    command: eval
    checkpoint: $out/polish/final
    baseline: $checkpoint
    corpus: $out/corpus
    judges: {language: $spoken}
    decides: true
    out: $out/eval

  export:
    command: hand-over
    checkpoint: $out/polish/final
    # If the evaluation finds the trained model worse, the result is this one.
    fallback: $checkpoint
    out: $out/final

  verify:
    command: verify
    checkpoint: $out/final

  samples:
    command: before-and-after
    checkpoint: $out/final
    baseline: $checkpoint
    corpus: $out/corpus
    out: $out/samples

follows:
  export.evaluation: eval.out
  doctor.judges.recogniser: eval.judges.recogniser
  doctor.judges.speaker: eval.judges.speaker
  export.enrolment: enrol.out
  # Judges that you name for the evaluation serve the earlier stages too, so they need naming only once.
  corpus.check.recogniser: eval.judges.recogniser
  finetune.listen.judges.recogniser: eval.judges.recogniser
  finetune.listen.judges.speaker: eval.judges.speaker
  enrol.listen.texts: finetune.listen.texts
  enrol.listen.device: finetune.listen.device
  enrol.listen.judges.recogniser: finetune.listen.judges.recogniser
  enrol.listen.judges.speaker: finetune.listen.judges.speaker
