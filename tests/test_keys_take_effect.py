"""Each key of training and sampling changes the result, or is named in a warning where it cannot apply."""

from itertools import permutations
from pathlib import Path

import pytest
import torch
from helpers import WORDS, cli, largest_difference, refusal, weights
from toy_speech import toy_corpus, use_toy_judges

import gepard_train
from gepard_train.pipeline import composing
from gepard_train.pipeline.registry import find_stage
from gepard_train.scoring.choice import Heard
from gepard_train.scoring.listening import Listener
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
    *("trainer.max_skipped", "trainer.stop_on_divergence", "cut_over_seconds", "terms", "tags", "pronunciations"),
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
def test_a_training_key_changes_the_weights(plain, key, value, monkeypatch):
    monkeypatch.setattr("gepard_train.training.page.write_page", lambda run: None)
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


# Every other training command, on the toy model: the keys that it runs with, and a change to each of its own.
ENGINE = {key: ANY_METHOD[key] for key in ANY_METHOD if key.startswith("trainer.") and "rates" not in key}
ENGINE |= {"trainer.steps": 4, "trainer.batch_size": 3} | {
    key: LORA_ONLY[key] for key in LORA_ONLY if "dropout" not in key
}
del ENGINE["trainer.epochs"]
SHORT = {"trainer.steps": 3, "trainer.batch_size": 2, "trainer.precision": "fp32", "trainer.learning_rate": 1e-3}
ON_POLICY = SHORT | {"trainer.previews": 0, "prompts": "prompts.txt", "listen.texts": "choosing.txt", "listen.times": 1}
ROLLOUTS = ON_POLICY | {"sample.rollouts": 4, "sample.temperature": 5, "sample.max_voices": 3, "listen": False}
PRACTICE = {"prompts": "other.txt", "voices": "[]"}
COMMANDS = {
    "distil": (ON_POLICY, ENGINE | PRACTICE | {"guidance.scales": 4, "guidance.frames": 1}),
    "grpo": (
        ROLLOUTS | {"sample.max_frames": 12},
        ENGINE | PRACTICE | {"sample.rollouts": 3, "sample.temperature": 4, "sample.null_share": 1}
        | {"sample.max_frames": 4}
        | {"sample.max_voices": 1, "reward.intelligibility": 9, "reward.similarity": 9, "reward.pace": 9}
        | {"reward.max_cer": 1, "kl.weight": 5, "duration.base_seconds": 9, "duration.seconds_per_word": 9},
    ),
    "dpo": (
        ROLLOUTS | {"sample.min_cap": 12, "sample.max_cap": 12, "reward.shortest": 0, "pairs.min_gap": 0.1},
        ENGINE | PRACTICE | {"lora.dropout": 0.5, "trainer.rates.backbone": 3, "trainer.rates.stop_head": 3, "beta": 9}
        | {"chosen_weight": 1, "pairs.max_wer": 0.6, "pairs.min_gap": 0.9, "pairs.per_group": 1, "reward.speaker": 9}
        | {"sample.limit": 5, "sample.voices_per_text": 1, "sample.rollouts": 3, "sample.guided_share": 1}
        | {"sample.null_share": 1, "sample.temperature": 6, "sample.cfg_scale": 2, "sample.cfg_frames": 5}
        | {"sample.max_voices": 2, "sample.seed": 1},
    ),
    "finetune": (
        {key: value for key, value in ON_POLICY.items() if key != "prompts"}
        | {"distil.steps": 2, "distil.prompts": "prompts.txt"},
        {"distil.enabled": False, "distil.steps": 3, "distil.batch_size": 3, "distil.learning_rate": 1e-4}
        | {"distil.prompts": "other.txt", "guidance.scales": 4, "guidance.weights": 3, "guidance.frames": 1},
    ),
    "enrol": (
        SHORT | {"listen.texts": "choosing.txt"},
        {"trainer.steps": 4, "trainer.batch_size": 3, "trainer.learning_rate": 0.1, "trainer.seed": 1}
        | {"trainer.precision": "bf16"},
    ),
}  # fmt: skip
# The starts of those that have tests of their own, since they need a longer run, real judges or another outcome.
OWN_TESTS = (
    "checkpoint",
    "listen.",
    "judges.",
    "rewards",
    "trainer.epochs",
    "trainer.warmup_steps",
    "trainer.max_skipped",
)
OWN_TESTS += ("trainer.validate_every",)
OWN_TESTS_OF = {
    "distil": ("base", "goal", "guidance.weights", "lora.dropout"),
    "grpo": ("reward.custom", "reward.quality", "sample.batch_size", "lora.dropout"),
    "dpo": ("rounds", "validation.", "duration.", "fit_duration", "batch_size", "reward.",
            "sample.min_cap", "sample.max_cap", "trainer.min_steps", "trainer.validation_size",
            "trainer.stop_on_divergence"),
    "finetune": (*ANY_METHOD, *LORA_ONLY, *FULL_ONLY, *ELSEWHERE),
    "enrol": ("source", "name", "language", "transcriber", "only_under_seconds"),
}  # fmt: skip


@pytest.mark.parametrize("command", COMMANDS)
def test_no_key_of_another_command_is_forgotten(command):
    keys = {key for key, _ in composing.leaves(find_stage(command).config_class)} - CHANGE_NO_RESULT
    assert {
        key for key in keys - COMMANDS[command][1].keys() if not key.startswith(OWN_TESTS + OWN_TESTS_OF[command])
    } == set()


@pytest.mark.full
@pytest.mark.parametrize("command", COMMANDS)
def test_each_key_of_another_command_changes_its_result(command, toy, monkeypatch, tmp_path):
    use_toy_judges(monkeypatch)
    monkeypatch.setattr("gepard_train.training.page.write_page", lambda run: None)

    def hear(_, __, step, how=Sampling(), **___):
        """The last step is the best, and so is the first teacher."""
        is_first = how.is_guided and not heard.setdefault(how, len(heard))
        return Heard(step, 0.4 - step / 100 if step else 0.1 if is_first else 0.5, 0.5 + step / 10), []

    monkeypatch.setattr(Listener, "hear", hear)
    for name, words in (("prompts", WORDS[:4]), ("other", WORDS[2:6]), ("choosing", WORDS[6:8])):
        Path(f"{name}.txt").write_text("\n".join(f"{a} {b}." for a, b in permutations(words, 2)))
    shared, changes = COMMANDS[command]
    speech = {"finetune": "corpus", "enrol": "source"}.get(command)
    inputs = {speech: toy_corpus(tmp_path / "theirs", 80, speakers=[5])} if speech else {"voices": toy / "corpus"}
    results = {}
    for key, change in {"plain": {}, **{key: {key: value} for key, value in changes.items()}}.items():
        heard = {}
        cli(command, shared | inputs | change, checkpoint=toy / "run/final", out=key)
        results[key] = Path(key if command == "enrol" else f"{key}/final/model.safetensors").read_bytes()
    assert [key for key in changes if results[key] == results["plain"]] == []


def test_each_sampling_key_changes_the_speech(pretrained):
    model, shared = gepard_train.load(pretrained), {"seed": 0, "temperature": 1.5, "cfg_scale": 2.0}
    changes = {"temperature": 0, "cfg_scale": 1, "cfg_frames": 1, "top_k": 1, "repetition_penalty": 3, "max_frames": 2}
    changes["stop_threshold"] = 1e-6
    plain = model.generate("yes please hold.", **shared).codes
    assert set(changes) == set(Sampling.model_fields)
    for key, value in changes.items():
        assert not torch.equal(plain, model.generate("yes please hold.", **shared | {key: value}).codes), key
    assert len(model.generate("yes please hold.", **shared, stop_threshold=0.999_999).codes) > len(plain)
