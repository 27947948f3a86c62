# A small model that reads ordinary English, from Piper's word runs and two sets of people. Kathleen is in none of them.
inputs: {words: , speech: , out: }

stages:
  corpus:
    command: dataset
    sources:
      words: {path: $words}
      an4: {path: $speech/an4}
      excerpts: {path: $speech/excerpts}
    codec: builtin
    validation_share: 0.01
    out: $out/corpus

  pretrain:
    command: pretrain
    model: tiny
    # Larger than the demo's, with tokens of a letter or two, so that it can spell out words that it never heard.
    model.layers: 6
    model.width: 192
    model.heads: 6
    model.mlp_width: 512
    model.vocabulary: 448
    corpus: $out/corpus
    out: $out/pretrain
    trainer: {optimiser: muon, steps: 15000, batch_size: 16, learning_rate: 5e-3, epsilon: 1e-8}
    data: {code_jitter: 0.5}
