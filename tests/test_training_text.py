"""Training and speaking give a model the same text."""

from dataclasses import replace
from pathlib import Path

import pytest
from helpers import MICRO, cli, make_corpus, tokenised_rows

import gepard_train
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.examples import Examples
from gepard_train.corpus.store import Corpus
from gepard_train.prompt import Repetition


@pytest.mark.parametrize(("keys", "said"), [({}, "Pay two dollars."), ({"normalise": False}, "Pay $2.")])
def test_a_model_is_asked_for_what_it_was_trained_on(keys, said):
    rows = [row | {"text": f"Pay ${number}."} for number, row in enumerate(tokenised_rows(12))]
    corpus = make_corpus(Path("corpus"), rows, **keys)
    cli("pretrain", MICRO | {"trainer.steps": 1}, corpus=corpus, out="run")
    voice = gepard_train.load("run", "cpu")
    config = replace(voice.model.config, repetition=Repetition())
    (example,) = Examples(Corpus(corpus), config, voice.model.tokenizer, ExampleConfig()).make([2], [[0]], False)
    assert voice.model.tokenizer.decode(example.row.prompt[1:-2]).strip() == voice.spoken("Pay $2.") == said
    assert config.longest_text == 100
