# The published pretraining settings. The default source has 5.4M rows. The published run had 27.6M (68,833 hours, one
# epoch, 90 hours on four GPUs), so add sources of your own to match it.
inputs:
  source: nineninesix/emolia_filtered_nano_codec_21_dataset
  model: gepard
  codec: nanocodec
  devices: 4
  out: runs/reference
  spoken: en # What the judges listen for.

stages:
  corpus:
    command: dataset
    source: $source
    codec: $codec
    out: $out/corpus

  report:
    command: inspect
    corpus: $out/corpus
    out: $out/corpus.html

  pretrain:
    command: pretrain
    model: $model
    corpus: $out/corpus
    out: $out/pretrain
    trainer: {devices: $devices}
    listen: {enabled: true, judges: {language: $spoken}}

  eval:
    command: eval
    checkpoint: $out/pretrain/final
    baseline: none
    corpus: $out/corpus
    judges: {language: $spoken}
    out: $out/eval

  verify:
    command: verify
    checkpoint: $out/pretrain/final

follows:
  pretrain.listen.judges.recogniser: eval.judges.recogniser
  pretrain.listen.judges.speaker: eval.judges.speaker
