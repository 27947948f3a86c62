"""Each key of training and sampling changes the result, or is named in a warning where it cannot apply."""

import pytest
import torch
from helpers import cli, largest_difference, refusal, weights

import gepard_train
from gepard_train.pipeline import composing
from gepard_train.settings import CHANGE_NO_RESULT
from gepard_train.stages.finetune import Config
from gepard_train.synthesis.config import Sampling

BASE = {"trainer.epochs": 0.3, "trainer.batch_size": 8, "trainer.previews": 0, "trainer.precision": "fp32"}
BASE |= {"loss.regularisers_start": 0, "loss.diversity_ramp": 0, "loss.contrast_ramp": 0, "loss.diversity_margin": 50}
BASE |= {"data.reference_min_seconds": 0.2, "data.reference_max_seconds": 0.4, "trainer.warmup_steps": 0}
BASE |= {"repetition.enabled": True}
ANY_METHOD = {
    "trainer.steps": 2,
    "trainer.epochs": 0.2,
    "trainer.batch_size": 7,
    "trainer.optimiser": "muon",
    "trainer.learning_rate": 0.003,
    "trainer.rates.backbone": 0.5,
    "trainer.weight_decay": 0.5,
    "trainer.beta2": 0.5,
    "trainer.epsilon": 0.1,
    "trainer.clip_norm": 1e-7,
    "trainer.seed": 1,
    "trainer.precision": "bf16",
    "data.null_share": 0.9,
    "data.reference_min_seconds": 0.05,
    "data.reference_max_seconds": 0.2,
    "data.textless_share": 0.5,
    "data.code_jitter": 0.5,
    "loss.stop_weight": 20,
    "loss.stop_positive_weight": 1,
    "loss.temperature": 0.5,
    "loss.alignment_weight": 5,
    "repetition.enabled": False,
    "repetition.target_text_tokens": 5,
    "repetition.apply_below": 3,
    "repetition.max_repeats": 2,
    "repetition.mixed_keep_prob": 1,
}
LORA_ONLY = {"lora.rank": 3, "lora.alpha": 3, "lora.dropout": 0.5, "lora.targets": "q_proj", "lora.layers": "1"}
FULL_ONLY = {
    **{f"trainer.rates.{group}": 3 for group in ("text_table", "audio", "stop_head", "voice")},
    "loss.diversity_weight": 50,
    "loss.diversity_margin": 1e-6,
    "loss.diversity_ramp": 100,
    "loss.contrast_weight": 50,
    "loss.contrast_temperature": 1,
    "loss.contrast_ramp": 100,
    "loss.regularisers_start": 100,
}
# These have tests of their own, since they need a longer run, another corpus or judges.
ELSEWHERE = {
    *("corpus", "checkpoint", "method", "freeze", "voice", "repetition.fit_on", "data.favour_short"),
    *("trainer.min_steps", "trainer.warmup_steps", "trainer.validate_every", "trainer.validation_size"),
    *("trainer.max_skipped", "trainer.stop_on_divergence"),
}


@pytest.fixture(scope="module")
def plain(pretrained, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    shared = BASE | {"checkpoint": pretrained, "corpus": corpus}
    for method in ("lora", "full"):
        cli("finetune", shared, method=method, out=folder / method)
    return shared, folder


def test_no_key_is_forgotten():
    everything = {key for key, _ in composing.leaves(Config) if not key.startswith(("listen.", "distil.", "guidance."))}
    assert everything - CHANGE_NO_RESULT == {*ANY_METHOD, *LORA_ONLY, *FULL_ONLY, *ELSEWHERE}


@pytest.mark.full
@pytest.mark.parametrize(("key", "value"), (ANY_METHOD | LORA_ONLY | FULL_ONLY).items())
def test_a_training_key_changes_the_weights(plain, key, value):
    shared, folder = plain
    method = "full" if key in FULL_ONLY else "lora"
    cli("finetune", shared | {key: value}, method=method, out="run")
    assert largest_difference("run", folder / method) > 0


@pytest.mark.parametrize(("method", "unusable"), [("full", LORA_ONLY), ("lora", FULL_ONLY)])
def test_a_key_that_cannot_apply_is_named_and_does_nothing(plain, method, unusable, capsys):
    shared, folder = plain
    cli("finetune", shared | unusable, method=method, out="run")
    said = capsys.readouterr().err
    assert all(f"Warning: {key}=" in said for key in unusable) and largest_difference("run", folder / method) == 0


def test_muon_moves_adapters_and_layers_limits_them(plain, pretrained):
    shared, folder = plain
    cli("finetune", shared | {"trainer.optimiser": "muon"}, out="muon")
    assert largest_difference("muon", folder / "lora") > 1e-4
    cli("finetune", shared | {"lora.layers": 1}, out="top")
    before, after = weights(pretrained), weights("top")
    assert {name.split(".")[2] for name in before if not torch.equal(before[name], after[name])} == {"1"}
    assert "has 0 to 1" in refusal("finetune", shared | {"lora.layers": 2}, out="beyond")


def test_strength_scales_the_adapter(plain, pretrained):
    run = plain[1] / "lora"
    cli("merge", checkpoint=run, strength=0.25, out="quarter")
    base, whole, quarter = map(weights, (pretrained, run, "quarter"))
    for name in base:
        torch.testing.assert_close(quarter[name], base[name] + 0.25 * (whole[name] - base[name]))
    spoken = gepard_train.load("quarter").generate("yes", seed=0).codes
    assert torch.equal(spoken, gepard_train.load(run, strength=0.25).generate("yes", seed=0).codes)
    assert "has none" in refusal("speak", checkpoint=pretrained, strength=0.5, text="yes")
    assert "greater than or equal to 0" in refusal("merge", checkpoint=run, strength=-1, out="negative")
    assert "out of range" in refusal("speak", checkpoint=run, strength=-1, text="yes")


def test_each_sampling_key_changes_the_speech(pretrained):
    model, shared = gepard_train.load(pretrained), {"seed": 0, "temperature": 1.5, "cfg_scale": 2.0}
    changes = {"temperature": 0, "cfg_scale": 1, "cfg_frames": 1, "top_k": 1, "repetition_penalty": 3, "max_frames": 2}
    changes["stop_threshold"] = 1e-6
    plain = model.generate("yes please hold.", **shared).codes
    assert set(changes) == set(Sampling.model_fields)
    for key, value in changes.items():
        assert not torch.equal(plain, model.generate("yes please hold.", **shared | {key: value}).codes), key
    assert len(model.generate("yes please hold.", **shared, stop_threshold=0.999_999).codes) > len(plain)
