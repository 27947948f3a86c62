"""Replay: the base's own speech, converted to the speaker's voice, in the toy language."""

from pathlib import Path

import numpy as np
import pytest
from helpers import cli, column, largest_difference, random_codes, refusal
from hypothesis import given
from hypothesis import strategies as st
from test_resume import stop_at
from toy_speech import toy_corpus

from gepard_train import fsq
from gepard_train.corpus.examples import Examples
from gepard_train.corpus.store import Corpus
from gepard_train.training.conversion import Converter


@given(st.integers(0, 99), st.floats(0, 1), st.integers(1, 9))
def test_converted_codes_are_codes_of_the_same_length(seed, pull, frames):
    rng = np.random.default_rng(seed)
    source, target = ([random_codes(rng, frames) for _ in range(3)] for _ in range(2))
    converted = Converter(source, target).convert(source[0], pull)
    assert fsq.are_codes(converted) and len(converted) == frames


def test_conversion_takes_the_speakers_levels_and_keeps_the_sounds():
    rng = np.random.default_rng(0)
    sounds = rng.integers(0, 4, (40, fsq.CHANNELS)).astype(np.uint8)
    # The speaker says the same sounds two levels higher, and in another order.
    source, target = (sounds[np.repeat(rng.permutation(40), 6)] + shift for shift in (0, 2))
    for pull in (0, 1):
        assert (Converter([source], [target]).convert(source, pull) == source + 2).mean() > 0.99


def test_each_kind_of_sound_moves_in_its_own_way():
    rng = np.random.default_rng(0)
    # One linear map cannot move the middle sound and leave the two around it.
    kinds = rng.integers(0, 3, 9_000)
    sounds = np.ones((3, fsq.CHANNELS), np.uint8) * np.array([[0], [2], [4]], np.uint8)
    source = sounds[kinds] + rng.integers(0, 2, (len(kinds), fsq.CHANNELS), np.uint8)
    wanted = source.copy()
    wanted[kinds == 1, :8] += 1
    converted = Converter([source], [rng.permutation(wanted)]).convert(source[:600], 0)
    assert (converted == wanted[:600])[:, :8].mean() > 0.95


@pytest.fixture
def keys(toy, tmp_path):
    corpus = toy_corpus(tmp_path / "theirs", 60, speakers=[5])
    trainer = {"trainer.steps": 4, "trainer.previews": 0, "trainer.precision": "fp32", "repetition.enabled": False}
    # The toy base cannot say this speaker at all, so a batch's loss swings with the rows that it drew.
    trainer |= {"trainer.stop_on_divergence": False}
    return trainer | {"checkpoint": toy / "run/final", "corpus": corpus, "replay.clips": 30}


def test_a_run_trains_on_the_bases_speech_in_the_speakers_voice_and_resumes(keys, monkeypatch):
    weights = []
    own_weights = Examples.weights
    monkeypatch.setattr(Examples, "weights", lambda self: weights.append(own_weights(self)) or weights[-1])
    cli("finetune", keys | {"replay.share": 0.75}, out="run")
    replay = Corpus("run/replay")
    is_replayed = replay.index["source"][replay.training_rows] == 1
    # The first channel tells the speaker, and the base has never heard this one.
    assert all((replay.codes(row)[:, 0] == 5).all() for row in replay.training_rows[is_replayed])
    assert is_replayed.sum() > 20 and weights[-1][is_replayed].sum() / weights[-1].sum() == pytest.approx(0.75)
    texts = np.array(column(Path("run/replay"), "text"))
    assert not set(texts[replay.training_rows]) & set(texts[replay.validation_rows])

    stop_at(2, "finetune", keys | {"replay.share": 0.75}, out="stopped")
    cli("finetune", keys | {"replay.share": 0.75}, out="stopped")
    cli("finetune", keys | {"replay.share": 0.75, "replay.pull": 0}, out="less pull")
    cli("finetune", keys | {"replay.share": 0.75, "replay.cfg_scale": 3}, out="guided")
    cli("finetune", keys | {"replay.clips": 0}, out="without")
    assert largest_difference("run", "stopped") == 0 < largest_difference("run", "without")
    assert largest_difference("run", "less pull") > 0 and largest_difference("run", "guided") > 0
    assert "replay.clips was 30" in refusal("finetune", keys | {"replay.clips": 9, "replay.share": 0.75}, out="run")


def test_replay_is_refused_for_several_speakers(keys, toy):
    assert "one named speaker" in refusal("finetune", keys | {"corpus": toy / "corpus"}, out="run")
