import json
import shutil
from pathlib import Path

import pytest
import torch
from editing import set_key
from helpers import (
    MICRO,
    cli,
    largest_difference,
    make_corpus,
    refusal,
    tokenised_rows,
    vowel,
    weights,
    write_audio,
)
from test_preference import keys  # noqa: F401

import gepard_train
from gepard_train.model.config import read_metadata
from gepard_train.model.default_voice import voice_of
from gepard_train.model.sources import find_checkpoint

BRIEF = {"trainer.steps": 2, "trainer.save_every": 1, "trainer.previews": 0, "trainer.batch_size": 4}


@pytest.fixture(scope="module")
def one_speaker(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("one-speaker") / "corpus", tokenised_rows(12, speakers=1))


def null_prefix(checkpoint):
    return weights(checkpoint)["null_prefix"]


def test_a_baked_voice_speaks_as_its_reference_did(pretrained):
    reference = write_audio(Path("my voice.wav"), vowel(1, 2))
    cli("merge", checkpoint=pretrained, voice=reference.absolute(), out="baked")
    before, baked = gepard_train.load(pretrained, "cpu"), gepard_train.load("baked", "cpu")
    assert torch.equal(null_prefix("baked"), before.prefix(before.reference_codes(reference)))
    assert torch.equal(baked.generate("yes.", seed=0).codes, before.generate("yes.", reference, seed=0).codes)
    assert read_metadata(Path("baked"))["voice"]["name"] == "my voice.wav"
    assert "already has a voice" in refusal("merge", checkpoint="baked", voice="none", out="x")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_one_speaker_becomes_the_default_voice_of_every_export(pretrained, one_speaker, capsys, method):
    cli("finetune", BRIEF, checkpoint=pretrained, corpus=one_speaker, method=method, out="run")
    assert "default voice will be 'speaker 0'" in capsys.readouterr().err
    codes = voice_of(find_checkpoint("run/checkpoint-1")).codes
    cli("merge", checkpoint="run/checkpoint-1", out="early")
    for name in ("run/final", "early", "run/checkpoint-2"):
        voice = gepard_train.load(name, "cpu")
        assert torch.equal(voice.prefix(None), voice.prefix(codes))
    cli("merge", checkpoint="run/checkpoint-2", voice="none", out="plain")
    assert (null_prefix("plain") - null_prefix("run/final")).abs().max() > 0.01


def test_the_adapter_carries_the_voice_and_a_later_command_may_change_it(pretrained, one_speaker):
    given = BRIEF | {"checkpoint": pretrained, "corpus": one_speaker, "out": "run"}
    cli("finetune", given)
    cli("finetune", given)
    cli("merge", checkpoint=shutil.copytree("run/adapter", "moved/adapter"), out="merged")
    assert largest_difference("merged", "run/final") == 0 and not list(Path("run").glob("final-*"))
    assert "another run" in refusal("finetune", given | {"lora.rank": 2, "voice": "none"})
    assert Path("run/voice.json").is_file()
    cli("finetune", given, voice="none")
    assert torch.equal(null_prefix("run/final"), null_prefix(pretrained))
    assert largest_difference("merged", "run/final-2") == 0
    set_key(Path("moved/adapter/voice.json"), "frames", ["9" * 32])
    assert "damaged" in refusal("merge", checkpoint="moved/adapter", out="x")


def test_dpo_keeps_the_voice_and_fine_tuning_on_others_warns(pretrained, corpus, keys, capsys):  # noqa: F811
    cli("merge", checkpoint=pretrained, voice=write_audio(Path("a.wav"), vowel(1, 2)), out="baked")
    cli("dpo", keys | {"checkpoint": "baked", "trainer.steps": 1}, out="dpo")
    assert torch.equal(null_prefix("dpo/final"), null_prefix("baked"))
    assert read_metadata(Path("dpo/final"))["voice"] == read_metadata(Path("baked"))["voice"]
    cli("finetune", BRIEF, checkpoint="baked", corpus=corpus, out="run")
    assert "one person's" in capsys.readouterr().err and read_metadata(Path("run/final"))["voice"] is None


def test_nothing_is_baked_where_training_used_no_single_reference(pretrained, corpus):
    unnamed = make_corpus(Path("unnamed"), [row | {"speaker": None} for row in tokenised_rows(8)])
    for name, source in (("several", corpus), ("nobody", unnamed)):
        cli("finetune", BRIEF, checkpoint=pretrained, corpus=source, out=name)
        assert torch.equal(null_prefix(name), null_prefix(pretrained))


def test_a_bad_voice_is_refused_before_training(pretrained, one_speaker):
    assert "does not exist" in refusal("finetune", checkpoint=pretrained, corpus=one_speaker, voice="a.wav", out="run")
    assert not Path("run").exists()
    cli("pretrain", MICRO | {"trainer.steps": 1, "model.compressor.num_queries": 0}, corpus=one_speaker, out="plain")
    assert "without cloning" in refusal("merge", checkpoint="plain", voice="a.wav", out="x")
    cli("finetune", BRIEF, checkpoint="plain", corpus=one_speaker, out="run")
    assert json.loads(Path("run/final/training_metadata.json").read_text())["voice"] is None
