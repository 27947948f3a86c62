"""Enrolment and its voice file, in the toy language."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import GOLDEN, ROOT, WORDS, altered, cli, refusal
from hypothesis import given
from hypothesis import strategies as st
from servers import floats, is_same, serving, spoken_whole
from toy_speech import toy_corpus, use_toy_judges

import gepard_train
from gepard_train.model.enrolled_voice import read_voice
from gepard_train.serving.voices import VoiceStore

STORED = ROOT / "tests/stored"
KEYS = {"trainer.steps": 60, "trainer.learning_rate": 0.1, "trainer.precision": "fp32"}
TEXTS = "\n".join(f"{a} {b}." for a, b in pairwise(WORDS[:8]))


def without_cloning(tensors):
    """The toy model clones perfectly, which would leave nothing to gain."""
    tensors["ref_compressor.input_proj.weight"] *= 0


@pytest.fixture(scope="module")
def enrolled(toy, tmp_path_factory):
    """The model, the voice file, and what `enrol` returned."""
    folder = tmp_path_factory.mktemp("enrol")
    model = altered(toy / "run/final", folder / "run/final", without_cloning)
    (folder / "texts.txt").write_text(TEXTS)
    before = (model / "model.safetensors").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        use_toy_judges(patch)
        corpus = toy_corpus(folder / "corpus", 80, speakers=[1])
        keys = KEYS | {"listen.texts": folder / "texts.txt", "listen.margin": 0.3}
        result = gepard_train.enrol(model, source=corpus, out=folder / "them.voice", **keys)
    assert (model / "model.safetensors").read_bytes() == before
    assert not list(folder.glob(".*enrolling"))
    return model, result.out, result


def test_it_comes_closer_than_cloning(enrolled):
    figures = enrolled[2].figures
    assert figures["step"] > 0 and figures["similarity"] > figures["cloning_similarity"] + 0.1


def test_the_file_speaks_the_same_as_a_reference_baked_in_and_served(enrolled):
    checkpoint, path, _ = enrolled
    model, options = gepard_train.load(checkpoint, "cpu"), {"seed": 0, "temperature": 1}
    expected = model.generate("one two.", path, **options).codes
    assert not torch.equal(expected, model.generate("one two.", read_voice(path).reference, **options).codes)
    cli("merge", checkpoint=checkpoint, voice=path, out="baked")
    baked = gepard_train.load("baked", "cpu")
    assert all(torch.equal(expected, baked.generate("one two.", given, **options).codes) for given in (None, path))

    Path("voices").mkdir()
    shutil.copy(path, "voices/theirs.voice")
    audio, keys = spoken_whole(model, "one two.", path, **options), {"voice_store": "store", "trim_silence": False}
    with serving(checkpoint, voices="voices", **keys) as server:
        assert is_same(floats(server.speak("one two.", voice="theirs", **options).content), audio)
        server.http.post("/voices/clone", files={"clip": path.read_bytes()}, data={"name": "sent"}).raise_for_status()
    with serving(checkpoint, **keys) as server:
        assert is_same(floats(server.speak("one two.", voice="sent", **options).content), audio)


def test_eval_and_verify_take_it(enrolled, monkeypatch, capsys):
    checkpoint, path, result = enrolled
    cli("verify", checkpoint=checkpoint, voice=path)
    assert "vLLM-Omni cannot take it" in capsys.readouterr().out
    use_toy_judges(monkeypatch)
    Path("texts.txt").write_text(TEXTS)
    sets = {"general": "texts.txt", "edges": "none", "short": "none", "judges.quality": False, "baseline": "none"}
    found = gepard_train.evaluate(checkpoint, voices=path, out="eval", **sets)
    assert found.figures["similarity"] > result.figures["cloning_similarity"] + 0.1


def test_another_model_refuses_it_and_so_does_training(enrolled, pretrained, corpus):
    checkpoint, path, _ = enrolled
    for command, keys in (
        ("speak", {"text": "one.", "reference": path}),
        ("merge", {"voice": path, "out": "merged"}),
        ("verify", {"voice": path}),
    ):
        assert "was fitted to the checkpoint 'run/final'" in refusal(command, keys, checkpoint=pretrained / "final")
    assert "is an enrolled voice" in refusal("finetune", checkpoint=checkpoint, corpus=corpus, voice=path, out="run")
    assert not Path("merged").exists()


def test_speech_that_does_not_suit_is_refused(enrolled, toy, monkeypatch, tmp_path):
    checkpoint, path, _ = enrolled
    use_toy_judges(monkeypatch)
    assert "3 speakers" in refusal("enrol", checkpoint=checkpoint, source=toy / "corpus")
    assert "15 s or more" in refusal(
        "enrol", checkpoint=checkpoint, source=toy_corpus(tmp_path / "few", 9, speakers=[3])
    )
    assert "overwrite=true" in refusal("enrol", checkpoint=checkpoint, source=toy / "corpus", out=path)
    assert gepard_train.enrol(checkpoint, source=toy / "corpus", only_under_seconds=120).out is None


@given(st.data())
def test_a_damaged_file_is_refused_by_name(data):
    record = json.loads((STORED / "golden-v1.voice").read_text())
    key = data.draw(st.sampled_from(["format_version", "model", "slots", "prefix", "reference", "speech"]))
    record[key] = data.draw(st.sampled_from([None, 99, "?", [], {}]))
    whole = json.dumps(record).encode()
    with pytest.raises(gepard_train.GepardError, match=r"sent\.voice"):
        read_voice(whole[: data.draw(st.sampled_from([0, 40, None]))], "sent.voice")


def test_the_stored_file_and_a_store_that_holds_it_open():
    prefix = read_voice(STORED / "golden-v1.voice").prefix
    assert prefix[0, :3].tolist() == [0, 1 / 64, 2 / 64]
    shutil.copytree(STORED / "voice-store-2", "store")
    model = gepard_train.load(GOLDEN / "checkpoint", "cpu")
    (upload,) = VoiceStore(Path("store"), model.model.config.codec_id)
    assert np.array_equal(model.enrolled_prefix(upload.enrolled), prefix)
