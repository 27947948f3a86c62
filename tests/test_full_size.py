"""The 555.7M-parameter model, with random weights and a stand-in tokenizer."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ACCELERATOR,
    COMMAND,
    GOLDEN,
    arguments,
    cli,
    make_corpus,
    metrics,
    peak_memory,
    random_codes,
    tokenised_row,
)
from safetensors.torch import load_file, save_file
from test_nanocodec import archive  # noqa: F401

from gepard_train.model.enrolled_voice import read_voice

SHAPES = json.loads((GOLDEN / "full-size-tensors.json").read_text())
SIZES = {
    "num_hidden_layers": 14,
    "hidden_size": 1_024,
    "num_attention_heads": 8,
    "head_dim": 256,
    "intermediate_size": 3_584,
}
SIZES |= {"vocab_size": 248_320, "layer_types": ["full_attention"] * 14}
IDS = {"start_of_speech": 248_070, "end_of_speech": 248_071, "start_of_text": 248_073, "end_of_text": 248_074}
IDS |= {"tts_pad": 248_076, "tokeniser_length": 248_077}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-size")
    checkpoint = shutil.copytree(GOLDEN / "checkpoint", folder / "checkpoint")
    backbone = json.loads((checkpoint / "config.json").read_text()) | SIZES
    gepard = json.loads((checkpoint / "gepard_config.json").read_text())
    gepard |= {"backbone_config": backbone, "special_tokens": IDS, "model_dtype": "bfloat16"}
    gepard["voice_cloning"]["compressor"] |= {"num_heads": 8, "d_model": 1_024}
    (checkpoint / "config.json").write_text(json.dumps(backbone))
    (checkpoint / "gepard_config.json").write_text(json.dumps(gepard))
    torch.manual_seed(0)
    tensors = {name: torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03) for name, shape in SHAPES.items()}
    save_file(tensors, checkpoint / "model.safetensors")
    rng = np.random.default_rng(0)
    make_corpus(
        folder / "corpus", [tokenised_row("Your order.", random_codes(rng, 66), "a") for _ in range(4)], "nanocodec"
    )
    yield folder
    shutil.rmtree(folder)


def assert_has_the_published_tensors(checkpoint):
    tensors = load_file(checkpoint / "model.safetensors")
    assert {name: list(tensor.shape) for name, tensor in tensors.items()} == SHAPES and len(SHAPES) == 296
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    return tensors


@pytest.mark.full
def test_it_takes_lora_steps_merges_and_generates_in_8_gb(folder):
    keys = {"trainer.steps": 2, "trainer.batch_size": 2, "trainer.previews": 0, "trainer.learning_rate": 1e-3}
    generate = (
        "import sys, gepard_train; print(gepard_train.load(sys.argv[1]).generate('Yes.', max_frames=4).codes.shape[1])"
    )
    outputs, peaks = zip(
        peak_memory(
            [
                *COMMAND,
                *arguments(
                    "finetune", keys, checkpoint=folder / "checkpoint", corpus=folder / "corpus", out=folder / "run"
                ),
            ]
        ),
        peak_memory([*COMMAND, *arguments("merge", checkpoint=folder / "run/adapter", out=folder / "merged")]),
        peak_memory([sys.executable, "-c", generate, folder / "merged"]),
        strict=True,
    )
    print(f"Peak GB of finetune, merge and generate: {peaks}")
    merged, name = assert_has_the_published_tensors(folder / "merged"), "model.layers.13.self_attn.o_proj.weight"
    assert not torch.equal(merged[name], load_file(folder / "checkpoint/model.safetensors")[name])
    assert outputs[2].strip() == "32" and max(peaks) < 8 and peaks[1] < 5


@pytest.mark.acceptance
def test_it_takes_sharded_pretraining_steps_on_two_ranks(folder):
    backbone = shutil.copytree(
        folder / "checkpoint", folder / "backbone", ignore=shutil.ignore_patterns("*.safetensors")
    )
    tensors = load_file(folder / "checkpoint/model.safetensors")
    save_file(
        {name: tensor for name, tensor in tensors.items() if name.startswith("model.")}, backbone / "model.safetensors"
    )
    keys = {"model.backbone": backbone, "trainer.devices": 2, "trainer.accelerator": ACCELERATOR, "trainer.steps": 2}
    keys |= {"trainer.batch_size": 4, "trainer.previews": 0, "trainer.activation_checkpointing": True}
    _, peak = peak_memory([*COMMAND, *arguments("pretrain", keys, corpus=folder / "corpus", out=folder / "pretrain")])
    print(f"Peak GB of a rank: {peak}")
    assert_has_the_published_tensors(folder / "pretrain/final")
    assert [line["skipped"] for line in metrics(Path(folder, "pretrain"))] == [0, 0]
    shard = load_file(folder / "pretrain/checkpoint-2/shard-00001.safetensors")
    assert shard["weights/decoder.backbone.embed_tokens.weight"].shape == (124_160, 1_024)


@pytest.mark.acceptance
def test_grpo_and_enrolment_take_a_step_with_the_full_size_defaults(folder, archive, monkeypatch):  # noqa: F811
    """The judges are small ones, and the clips short and few, so that a CPU can do it."""
    monkeypatch.setenv("GEPARD_CODEC_FILE", str(archive))
    checkpoint = shutil.copytree(folder / "checkpoint", folder / "talkative")
    tensors = load_file(folder / "checkpoint/model.safetensors")
    tensors["stop_head.weight"] *= 0
    save_file(tensors | {"stop_head.bias": torch.ones(1, dtype=torch.bfloat16)}, checkpoint / "model.safetensors")
    Path("mine.py").write_text("def loud(sample):\n    return float(abs(sample.audio).mean())")
    Path("texts.txt").write_text("Yes.")
    judges = {"judges.recogniser": "openai/whisper-tiny", "judges.speaker": "resemblyzer"}
    keys = {f"listen.{key}": value for key, value in judges.items()} | {"listen.texts": "texts.txt"}
    keys |= {"checkpoint": checkpoint, "trainer.steps": 1, "trainer.previews": 0}
    cli("grpo", keys | judges | {"trainer.batch_size": 1, "rewards": "mine.py:loud"}, out=folder / "grpo")
    assert_has_the_published_tensors(folder / "grpo/final")
    assert metrics(folder / "grpo")[-1]["gradient_norm"] > 0

    rng = np.random.default_rng(0)
    rows = [tokenised_row("Your order.", random_codes(rng, 66), "a") for _ in range(6)]
    cli("enrol", keys, source=make_corpus(folder / "theirs", rows, "nanocodec", validation_share=0), out="a.voice")
    assert read_voice(Path("a.voice")).prefix.shape == (8, 1_024) and Path("a.voice").stat().st_size < 200_000
