"""GRPO, in the toy language."""

import os
import shutil
import signal
from collections import defaultdict
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ACCELERATOR, REPEATS_WITHIN, ROOT, WORDS, cli, largest_difference, metrics, need, refusal, weights
from hypothesis import given
from hypothesis import strategies as st
from toy_speech import ToyCodec, use_toy_judges

import gepard_train
from gepard_train import fsq
from gepard_train.corpus.store import text_key
from gepard_train.errors import Interrupted
from gepard_train.evaluation.models import texts_in_training
from gepard_train.methods import grpo
from gepard_train.methods.config import RewardWeights
from gepard_train.methods.grpo import advantages, policy_loss
from gepard_train.methods.rewards import group_rewards, reward_terms, starting_seconds
from gepard_train.methods.rollouts import kl_divergences
from gepard_train.model.gepard import Logits, by_channel
from gepard_train.model.sources import find_checkpoint
from gepard_train.scoring.panel import Score, Scored
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.synthesis.texts import read_prompts
from gepard_train.training.history import read_history

KEYS = {"sample.rollouts": 4, "sample.temperature": 2, "sample.max_frames": 12, "sample.max_voices": 3}
KEYS |= {"trainer.steps": 4, "trainer.batch_size": 3, "trainer.learning_rate": 1e-3, "trainer.previews": 0}
KEYS |= {"trainer.precision": "fp32", "trainer.accelerator": ACCELERATOR, "trainer.devices": 1}
KEYS |= {"reward.quality": 0, "kl.weight": 0.1, "listen.enabled": False}
PROMPTS = [f"{a} {b}." for a, b in permutations(WORDS[:4], 2)]


@pytest.fixture
def keys(toy, monkeypatch):
    use_toy_judges(monkeypatch)
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    return KEYS | {"checkpoint": toy / "run/final", "prompts": "prompts.txt", "voices": toy / "corpus"}


def trl_loss(ours, advantage, mask, reference=None):
    """Of one update on a step's own samples, averaged over all of the step's tokens."""
    trainer = SimpleNamespace(
        model=SimpleNamespace(training=False),
        args=SimpleNamespace(delta=None, use_bias_correction_kl=True, steps_per_generation=1),
        accelerator=SimpleNamespace(num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x),
        _get_per_token_logps_and_entropies=lambda *_, **__: (ours, ours.detach(), None),
        _metrics=defaultdict(lambda: defaultdict(list)),
        beta=float(reference is not None),
        loss_type="dapo",
        importance_sampling_level="token",
        top_entropy_quantile=1.0,
        epsilon_low=0.2,
        epsilon_high=0.2,
        off_policy_mask_threshold=None,
        use_vllm=False,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
    )
    inputs = {"prompt_ids": mask, "prompt_mask": mask, "completion_ids": mask, "completion_mask": mask}
    inputs |= {"advantages": advantage, "ref_per_token_logps": reference, "num_items_in_batch": mask.sum()}
    return need("trl").GRPOTrainer._compute_loss(trainer, None, inputs)


def assert_same_with_gradient(ours, theirs, leaf):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaf, retain_graph=True) for loss in (ours, theirs)))


def test_the_loss_and_its_gradient_equal_trls():
    frames, generator = torch.tensor([5, 9, 2, 7]), torch.Generator().manual_seed(0)
    mask = (torch.arange(9) < frames[:, None]).long()
    per_frame = (-3 * torch.rand(4, 9, generator=generator)).requires_grad_()
    advantage = torch.randn(4, generator=generator)
    ours = policy_loss((per_frame * mask).sum(1), advantage, frames) / frames.sum()
    assert_same_with_gradient(ours, trl_loss(per_frame, advantage, mask), per_frame)


def test_the_kl_and_its_gradient_are_what_trls_corrected_estimate_averages_to():
    generator, width = torch.Generator().manual_seed(0), sum(fsq.LEVELS)
    leaf = torch.randn(1, width + 1, generator=generator, dtype=torch.float64).requires_grad_()
    other = torch.randn(1, width + 1, generator=generator, dtype=torch.float64)
    policy, reference = (Logits(one[:, :-1], one[:, -1]) for one in (leaf, other))

    def every_outcome(logits):
        codes = by_channel(logits.codes).log_softmax(-1)
        return torch.cat(
            [codes[codes.isfinite()], torch.nn.functional.logsigmoid(torch.cat([logits.stop, -logits.stop]))]
        )

    one, none = torch.ones(1, 1, dtype=torch.long), torch.zeros(1, dtype=torch.float64)
    expected = sum(
        ours.detach().exp() * trl_loss(ours.view(1, 1), none, one, theirs.view(1, 1))
        for ours, theirs in zip(every_outcome(policy), every_outcome(reference), strict=True)
    )
    assert_same_with_gradient(kl_divergences(policy, reference).sum(), expected, leaf)


@given(st.lists(st.lists(st.floats(-9, 9), min_size=3, max_size=3), min_size=1, max_size=5), st.floats(-9, 9))
def test_advantages_are_centred_in_each_group_and_ignore_how_easy_it_is(rows, offset):
    rewards = np.array(rows)
    found, shifted = advantages(rewards), advantages(rewards + offset * np.arange(len(rows))[:, None])
    assert np.abs(found.sum(1)).max() < 1e-6 and np.abs(found - shifted).max() < 1e-6


def terms(heard, frames=43, stopped=True):
    sample = Sample(Prompt("Wait for me."), np.zeros((frames, 32)), stopped)
    return reward_terms(
        Scored(sample, Score(heard, sample.seconds, similarity=0.8, quality=4), 2), 2, RewardWeights(quality=0.1)
    )


def test_the_known_ways_to_cheat_do_not_pay():
    honest = terms("Wait for me.")
    assert honest == {"intelligibility": 1, "similarity": 0.8, "quality": 0.75, "pace": 1} == terms("weight four me")
    assert terms("shh")["similarity"] == terms("shh")["quality"] == 0
    assert terms("Wait for me.", frames=65)["pace"] < 0.6 > terms("Wait for me.", frames=20)["pace"]
    assert set(terms("Wait for me.", stopped=False).values()) == {0}
    capped_or_not = group_rewards([{"custom/mine": 0}, {"custom/mine": -2}], [False, True], RewardWeights())
    assert capped_or_not[0] <= capped_or_not[1]
    assert starting_seconds(Sample(Prompt("Yes."), np.zeros((500, 32)), False), 1.1) == 1.1


def test_the_shipped_prompts_are_in_no_test_set():
    prompts = set(map(text_key, read_prompts(ROOT / "data/grpo_prompts.txt", "prompts")))
    tested = {text_key(line) for path in (ROOT / "data/eval").glob("*.txt") for line in path.read_text().splitlines()}
    assert len(prompts) > 400 and len(tested) > 400 and not prompts & tested


@pytest.mark.draws
def test_it_learns_a_users_reward_and_leaves_the_stop_head_alone(keys):
    def third(sample):
        return float((ToyCodec().encode(sample.audio)[:, 0] == 2).mean())

    Path("heard.txt").write_text("one order.\ntwo please.")
    keys |= {"trainer.steps": 12, "trainer.learning_rate": 0.003, "kl.weight": 0, "reward.custom.third": 3}
    keys |= {"voices": "[]", "sample.temperature": 1, "sample.rollouts": 8}
    keys |= {"listen.enabled": True, "listen.texts": "heard.txt", "listen.margin": 1, "trainer.validate_every": 6}
    result = gepard_train.grpo(rewards=[third], out="run", **keys)
    rewards = [line["reward/custom/third"] for line in metrics(Path("run")) if "reward" in line]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2 and result.figures["step"] in (6, 12)
    assert [one.step for one in read_history(Path("run")).steps] == [0, 6, 12]
    assert "s terms" in Path("run/report.html").read_text() and "reward/pace" in metrics(Path("run"))[-1]
    assert torch.equal(weights("run")["stop_head.weight"], weights(keys["checkpoint"])["stop_head.weight"])
    assert texts_in_training([PROMPTS[0], "Zebras."], find_checkpoint("run"), None) == {PROMPTS[0]}
    cli("verify", checkpoint="run/final")


def test_it_resumes_to_the_same_weights(keys, monkeypatch):
    cli("grpo", keys | {"trainer.save_every": 2}, out="straight")
    assert largest_difference("straight", keys["checkpoint"]) > 1e-4
    # As a kill leaves it.
    shutil.copytree("straight", "killed", ignore=shutil.ignore_patterns("final", "adapter", "checkpoint-4"))
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="step 1"):
        patch.setattr(grpo, "advantages", lambda r: os.kill(os.getpid(), signal.SIGTERM) or advantages(r))
        cli("grpo", keys, out="stopped")
    for run in ("killed", "stopped"):
        cli("grpo", keys, out=run)
        assert largest_difference("straight", run) <= REPEATS_WITHIN
    Path("prompts.txt").write_text("one.")
    assert "prompts and voices" in refusal("grpo", keys | {"trainer.steps": 5}, out="stopped")


def test_mistakes_are_refused_before_any_work(keys):
    assert "names no function" in refusal("grpo", keys | {"reward.custom.brisk": 1}, out="run")
    assert "Give your own with prompts=" in refusal(
        "grpo", keys | {"prompts": "null", "judges.language": "es", "judges.recogniser": "a/b"}, out="run"
    )
    assert "none is left" in refusal("grpo", keys | {"listen.enabled": True, "listen.texts": "prompts.txt"}, out="run")
    assert not Path("run").exists()


@pytest.mark.full
def test_two_ranks_equal_one_with_a_real_judge(toy):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    keys = KEYS | {"checkpoint": toy / "run/final", "prompts": "prompts.txt", "voices": toy / "corpus"}
    keys |= {"judges.recogniser": "facebook/wav2vec2-base-960h", "judges.speaker": "resemblyzer", "trainer.steps": 2}
    keys |= {"reward.max_cer": 1, "trainer.epsilon": 1e-4}
    cli("grpo", keys, out="one")
    cli("grpo", keys | {"trainer.devices": 2, "trainer.frame_budget": 200}, out="two")
    assert largest_difference("one", "two") < 1e-5 < 1e-4 < largest_difference("one", keys["checkpoint"])
    for one, two in zip(metrics(Path("one")), metrics(Path("two")), strict=True):
        assert all(two[name] == pytest.approx(one[name], rel=1e-3) for name in ("reward", "kl", "gradient_norm"))
