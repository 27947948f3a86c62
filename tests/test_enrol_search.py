"""Enrolment by search, on the built-in model, with a speaker judge that hears only the mean spectrum."""

from pathlib import Path

import numpy as np
import pytest
from helpers import make_corpus, refusal, tokenised_row
from toy_speech import use_toy_judges

import gepard_train
from gepard_train.audio import builtin, vocoder
from gepard_train.model.enrolled_voice import read_voice
from gepard_train.stages import enrol
from gepard_train.training.prefix_search import gauss_newton_step

TEXTS = ["The shop is closed.", "We will call you.", "Turn left here.", "It is raining."]


class Spectrum:
    def __init__(self, *_):
        pass

    def embed(self, audio):
        bands = vocoder.analyse(audio)[:, : vocoder.BANDS].mean(0)
        shape = bands - np.polyval(np.polyfit(range(len(bands)), bands, 1), range(len(bands)))
        return shape / np.linalg.norm(shape)

    def embed_all(self, clips):
        return np.stack([self.embed(audio) for audio in clips])


def test_it_comes_closer_than_cloning_and_a_dry_run_keeps_nothing(monkeypatch):
    codec = builtin.BuiltinCodec
    use_toy_judges(monkeypatch)
    monkeypatch.setattr(builtin, "BuiltinCodec", codec)
    monkeypatch.setattr("gepard_train.scoring.panel.speaker_encoder", Spectrum)
    model = gepard_train.load("builtin", "cpu")
    # A microphone with a ripple, which cloning does not follow.
    ripple = np.append(1.5 * np.cos(np.arange(vocoder.BANDS) / 2), [0, 0])
    clips = [
        model.codec.quantise(model.codec.parameters(one.codes.numpy()) + ripple)
        for one in model.generate(TEXTS * 4, seed=0)
    ]
    rows = [tokenised_row(text, codes, "a") for text, codes in zip(TEXTS * 4, clips, strict=True)]
    Path("texts.txt").write_text("\n".join(TEXTS))
    keys = {"listen.texts": "texts.txt", "search.texts": "texts.txt", "search.pairs": 64, "search.frames": 30}
    keys |= {"search.rounds": 2, "listen.margin": 1, "source": make_corpus(Path("corpus"), rows, validation_share=0)}

    figures = gepard_train.enrol("builtin", out="found.voice", **keys).figures
    assert figures["step"] > 0 and figures["similarity"] > figures["cloning_similarity"]
    target = np.mean([Spectrum().embed(model.codec.decode(codes)) for codes in clips], 0)
    found, cloned = (
        np.mean([Spectrum().embed(one.audio) @ target for one in model.generate(TEXTS * 2, reference, seed=1)])
        for reference in ("found.voice", read_voice(Path("found.voice")).reference)
    )
    assert found > cloned + 0.05

    rehearsed = gepard_train.enrol("builtin", out="rehearsed.voice", dry_run=True, **keys)
    assert rehearsed.figures["steps"] == 2 and not Path("rehearsed.voice").exists()


@pytest.mark.parametrize("seed", range(5))
def test_an_undamped_step_reaches_a_near_target_and_damping_shortens_it(seed):
    rng = np.random.default_rng(seed)
    response, embedding = rng.normal(size=(6, 40)) * np.geomspace(1, 0.01, 6)[:, None], rng.normal(size=40)
    wanted = rng.normal(size=6) / 100
    target = embedding + wanted @ response
    target /= np.linalg.norm(target)
    free, damped = (gauss_newton_step(response, embedding, target, damping) for damping in (0, 1))
    assert free == pytest.approx(wanted, rel=0.02, abs=1e-4) and np.linalg.norm(damped) < np.linalg.norm(free)
    assert not gauss_newton_step(0 * response, embedding, target, 1).any()


@pytest.mark.parametrize(
    ("keys", "method"),
    [({}, "search"), ({"trainer": {"seed": 1}}, "search"), ({"trainer": {"steps": 5}}, "likelihood")],
)
def test_a_key_of_one_method_chooses_it(keys, method):
    config = enrol.resolve(enrol.Config(checkpoint="builtin", source=["x"], **keys))
    assert config.method == method
    assert enrol.resolve(enrol.Config(**config.model_dump())).method == enrol.resolve(config).method == method


def test_a_key_of_the_other_method_is_refused():
    keys = {"checkpoint": "builtin", "source": "x", "method": "search", "replay.clips": 8}
    assert "replay.clips is only for method=likelihood" in refusal("enrol", keys)
