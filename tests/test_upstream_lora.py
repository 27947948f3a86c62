"""Unmerged checkpoints of the model's own trainer, built here from the description of their format."""

import json
from pathlib import Path

import pytest
import torch
from editing import ABSENT, golden_copy, set_key, tensors_of
from helpers import GOLDEN, cli, logits_of, refusal, weights

import gepard_train
from gepard_train.model.config import read_config

PARENT, METADATA = GOLDEN / "checkpoint", Path("lora/training_metadata.json")
MODULES = ["model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.o_proj", "model.layers.1.mlp.up_proj"]


@pytest.fixture
def expected():
    """Writes lora/, and returns what merging it must give."""
    folder, merged = golden_copy("lora"), dict(weights(PARENT))
    for path in folder.glob("*.json"):
        path.unlink()
    torch.manual_seed(0)
    with tensors_of(folder) as tensors:
        merged["stop_head.bias"] = tensors["stop_head.bias"] = torch.tensor([-3.0])
        for module in MODULES:
            weight = tensors[f"{module}.base.weight"] = tensors.pop(f"{module}.weight")
            down, up = torch.randn(4, weight.shape[1]) / 10, torch.randn(len(weight), 4) / 10
            tensors |= {f"{module}.lora_A": down, f"{module}.lora_B": up}
            merged[f"{module}.weight"] = weight + 6 / 4 * up @ down
    config = {"finetune": {"lora": {"rank": 4, "alpha": 6}}, "text_layout": {"enabled": True, "apply_below": 5}}
    METADATA.write_text(json.dumps({"stage": "sft", "finetuned_from": str(PARENT), "config": config}))
    return merged


def test_it_merges_with_nothing_typed(expected):
    assert "[merged]" in refusal("verify", checkpoint="lora")
    cli("merge", checkpoint="lora", out="merged")
    torch.testing.assert_close(weights("merged"), {n: torch.atleast_1d(t) for n, t in expected.items()})
    assert read_config(Path("merged")).repetition.apply_below == 5
    assert str(GOLDEN) not in Path("merged/training_metadata.json").read_text()
    assert torch.equal(*(logits_of(gepard_train.load(name, "cpu").model) for name in ("lora", "merged")))


def test_a_moved_parent_is_named_with_base_and_another_is_refused(expected):
    set_key(METADATA, "finetuned_from", "/elsewhere/checkpoint-9")
    assert "base=" in refusal("merge", checkpoint="lora", out="merged")
    with tensors_of(golden_copy("other")) as tensors:
        tensors[f"{MODULES[1]}.weight"][0, 0] += 0.01
    assert "was not trained on other" in refusal("merge", checkpoint="lora", base="other", out="merged")
    cli("merge", checkpoint=PARENT, dtype="bfloat16", out="published")
    cli("merge", checkpoint="lora", base="published", dtype="float32", out="merged")
    torch.testing.assert_close(weights("merged")[f"{MODULES[0]}.weight"], expected[f"{MODULES[0]}.weight"])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("config.finetune.lora.alpha", ABSENT, "rank and alpha"),
        ("config.finetune.lora.alpha", "many", "'alpha'"),
        ("config.finetune.lora.rank", 16, "have rank 4"),
        ("config.finetune", None, "rank and alpha"),
        ("config.text_layout", ABSENT, "config.text_layout.enabled"),
    ],
)
def test_settings_are_never_guessed(expected, key, value, message):
    set_key(METADATA, key, value)
    assert message in refusal("merge", checkpoint="lora", out="merged")


def test_half_an_adapter_is_refused(expected):
    with tensors_of(Path("lora")) as tensors:
        del tensors[f"{MODULES[2]}.lora_B"]
    assert "lacks" in refusal("merge", checkpoint="lora", out="merged")
