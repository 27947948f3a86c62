"""Every stage on the stand-in device. test_devices.py runs this file in a process of its own."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import stand_in
import torch
from helpers import GOLDEN, MICRO, WORDS, cli, largest_difference, random_codes, vowel, write_audio
from servers import floats, serving
from stand_in import State
from test_nanocodec import archive  # noqa: F401
from test_synthesis import requests
from toy_speech import toy_corpus, use_toy_judges

import gepard_train
from gepard_train.audio.codecs import load_codec
from gepard_train.audio.recogniser import Recogniser
from gepard_train.model import gepard
from gepard_train.synthesis.graphs import Graphs
from gepard_train.training.loop import Training

DEVICE = stand_in.install()
ON_IT = {"trainer.accelerator": "auto", "trainer.precision": "fp32", "trainer.previews": 1, "trainer.steps": 3}
TEXTS = "\n".join(f"{a} {b}." for a, b in pairwise(WORDS[:5]))


@pytest.fixture(autouse=True)
def _uses_the_device():
    before = State.operations
    yield
    assert State.operations > before and not Graphs.has_failed


@pytest.fixture
def waits(monkeypatch):
    """In each training step."""
    counts, step = [], Training.step

    def counted(self, stop):
        before = State.waits
        record = step(self, stop)
        counts.append(State.waits - before)
        return record

    monkeypatch.setattr(Training, "step", counted)
    return counts


@pytest.fixture
def model(toy, monkeypatch):
    use_toy_judges(monkeypatch)
    Path("texts.txt").write_text(TEXTS)
    return toy / "run/final"


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
def test_pretrain(corpus, waits, optimiser):
    keys = MICRO | ON_IT | {"corpus": corpus, "trainer.optimiser": optimiser, "trainer.save_every": 2}
    keys |= {"loss.alignment_weight": 1, "model.compressor.dropout": 0}
    cli("pretrain", keys, out="run")
    assert waits == [1, 1, 1]
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("final", "checkpoint-3"))
    cli("pretrain", keys, out="resumed")
    cli("pretrain", keys | {"trainer.accelerator": "cpu"}, out="on-the-cpu")
    assert largest_difference("run", "resumed") == 0 and largest_difference("run", "on-the-cpu") < 1e-3


def test_finetune_and_eval(model, waits, tmp_path):
    corpus = toy_corpus(tmp_path / "theirs", 40, speakers=[5])
    listen = {"listen": True, "listen.texts": "texts.txt", "distil": False}
    cli("finetune", ON_IT | listen, checkpoint=model, corpus=corpus, out="run")
    assert waits == [1, 1, 1]
    sets = {"general": "none", "edges": "none", "short": "texts.txt", "repeats": 1, "judges.quality": False}
    cli("eval", sets, checkpoint="run/final", corpus=corpus, limit=2, out="eval")


def test_both_phases_and_distil(model, tmp_path, monkeypatch):
    monkeypatch.setattr("gepard_train.scoring.choice.best", lambda candidates, *_: candidates[-1])
    monkeypatch.setattr("gepard_train.scoring.choice.gains", lambda *_: [None])
    monkeypatch.setattr("gepard_train.scoring.choice.verdict", lambda *_: ("better", "better"))
    Path("prompts.txt").write_text("hold code.\nready thanks.")
    keys = ON_IT | {"listen.texts": "texts.txt", "listen.limit": 2, "listen.times": 1, "guidance.weights": 1}
    corpus = toy_corpus(tmp_path / "theirs", 40, speakers=[5])
    cli("finetune", keys | {"distil.steps": 2, "distil.batch_size": 2}, checkpoint=model, corpus=corpus, out="run")
    cli("distil", keys | {"trainer.batch_size": 2}, checkpoint="run/final", prompts="prompts.txt", out="again")
    assert Path("run/distil/checkpoint-2").is_dir() and largest_difference("run", "again") > 0


def test_dpo(model, toy, waits):
    keys = {"sample.rollouts": 4, "sample.temperature": 3, "sample.max_voices": 2, "sample.min_cap": 12}
    keys |= {"sample.max_cap": 12, "reward.shortest": 0, "pairs.min_gap": 0.1}
    cli("dpo", ON_IT | keys, checkpoint=model, prompts="texts.txt", voices=toy / "corpus", out="run")
    assert waits == [1, 1, 1]


def test_grpo(model, toy):
    keys = {"sample.rollouts": 2, "trainer.batch_size": 2, "reward.quality": 0, "kl.weight": 1}
    keys |= {"listen.enabled": False, "sample.max_voices": 2, "sample.max_frames": 12}
    cli("grpo", ON_IT | keys, checkpoint=model, prompts="texts.txt", voices=toy / "corpus", out="run")


def test_enrol_and_speak(model, waits, tmp_path):
    corpus = toy_corpus(tmp_path / "theirs", 80, speakers=[5])
    keys = {key: value for key, value in ON_IT.items() if key in ("trainer.steps", "trainer.precision")}
    keys |= {"listen.texts": "texts.txt", "listen.limit": 2}
    cli("enrol", keys, checkpoint=model, source=corpus, out="them.voice")
    assert waits == [1, 1, 1]
    cli("speak", checkpoint=model, text="one two.", reference="them.voice", out="said.wav")


def test_decoding_waits_once_in_several_frames_and_its_graphs_give_the_cpus_frames():
    found = []
    for device in ("cpu", "auto"):
        voice = gepard_train.load(GOLDEN / "checkpoint", device)
        with torch.no_grad():
            voice.model.decoder.stop_head.bias -= 0.8
        batch = requests(voice)
        batch[0].sampling = batch[0].sampling.model_copy(update={"top_k": 3, "repetition_penalty": 1.3})
        before = State.waits
        list(voice.decode_loop(4).run(batch))
        found.append([(one.codes.tolist(), one.stopped) for one in batch])
    longest = max(len(codes) for codes, _ in found[1])
    # Each capture waits once more, to compare the graph with the plain way.
    assert found[0] == found[1] and longest > 70 and State.replays > 50 and State.waits - before < longest / 3


def test_dataset_and_serve_with_nanocodec(archive, monkeypatch):  # noqa: F811
    for number in range(3):  # So that they are encoded in a batch.
        write_audio(Path(f"in/{number}.wav"), vowel(number, 0.3 + number / 10)).with_suffix(".txt").write_text("Clip.")
    cli("dataset", source="in", out="corpus", codec=archive)

    monkeypatch.setenv("GEPARD_CODEC_FILE", str(archive))
    with serving(GOLDEN / "checkpoint", "auto", trim_silence=False) as server:
        speech = server.service.synthesiser.generate("Yes.", seed=0, max_frames=4)
        heard = floats(server.speak(speech.text, seed=0, max_frames=4).content)
        before = State.waits
        assert np.abs(heard - speech.audio).max() < 1e-5 and State.waits == before + 1


def test_streams_that_are_decoded_together_sound_as_each_alone(archive):  # noqa: F811
    codec, rng = load_codec(str(archive), str(DEVICE)), np.random.default_rng(0)
    clips = [random_codes(rng, 3), random_codes(rng, 2)]
    streams = [codec.stream(), codec.stream()]
    parts = [[streams[0].push(clips[0][:1])], []]
    for frame in (-2, -1):
        chunks = [clip[[frame]] for clip in clips]
        before = State.waits
        streams[0].decode_ahead(streams, chunks)
        for own, stream, chunk in zip(parts, streams, chunks, strict=True):
            own.append(stream.push(chunk))
        assert State.waits == before + 1
    assert all(
        np.abs(np.concatenate(own) - codec.decode(clip)).max() < 1e-5 for own, clip in zip(parts, clips, strict=True)
    )


def test_the_real_recognisers():
    for name in ("facebook/wav2vec2-base-960h", "openai/whisper-tiny"):
        there, here = (Recogniser(name, "en", device, "fp32") for device in (DEVICE, "cpu"))
        assert there.transcribe([vowel(0)]) == here.transcribe([vowel(0)])


def test_a_planted_cpu_tensor_fails(corpus, monkeypatch):
    forward = gepard.FrameEmbedding.forward
    monkeypatch.setattr(gepard.FrameEmbedding, "forward", lambda self, codes: forward(self, codes) * torch.ones(1))
    with pytest.raises(RuntimeError, match="same device"):
        cli("pretrain", MICRO | ON_IT, corpus=corpus, out="run")
