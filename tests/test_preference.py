import json
import math
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from helpers import (
    ACCELERATOR,
    GOLDEN,
    WORDS,
    cli,
    largest_difference,
    logits_of,
    metrics,
    need,
    random_codes,
    refusal,
    start,
    vowel,
    wait_for,
    weights,
)

import gepard_train
from gepard_train.evaluation.models import parent_of
from gepard_train.methods.dpo.config import DpoConfig, PairConfig, Reward, SampleConfig
from gepard_train.methods.dpo.objective import PairLikelihoods, dpo_losses, margins, pair_weight
from gepard_train.methods.dpo.pairs import pair_up, rewarded
from gepard_train.methods.dpo.rounds import held_out
from gepard_train.methods.dpo.sampling import plan_groups
from gepard_train.methods.dpo.workspace import Workspace
from gepard_train.methods.rollouts import PromptSet
from gepard_train.model.gepard import Logits
from gepard_train.model.likelihood import likelihood
from gepard_train.model.loading import load_adapted, load_model
from gepard_train.model.sequence import Row, pack
from gepard_train.model.sources import find_checkpoint
from gepard_train.pipeline import composing
from gepard_train.scoring.choice import Goal, Heard, best
from gepard_train.scoring.config import Duration
from gepard_train.scoring.listening import Listener
from gepard_train.scoring.panel import Score, Scored
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, Sample


def verdict(heard, seconds=1.5, stopped=True, similarity=None, guided=False, **custom):
    prompt = Prompt("Got it.", sampling=Sampling(cfg_scale=3 if guided else 1))
    score = Score(heard, seconds, similarity=similarity, custom=custom)
    return rewarded(
        0, Scored(Sample(prompt, np.zeros((1, 32)), stopped), score, Duration().expected("Got it.")), Reward(), 0.2
    )


@pytest.mark.parametrize(
    ("keys", "reward", "faults"),
    [
        ({"heard": "got it"}, 0, ()),
        ({"heard": "Got it!", "similarity": 0.6}, -0.2, ()),
        ({"heard": "Got him."}, -0.5, ("wrong words",)),
        ({"heard": "got it", "seconds": 5, "stopped": False}, -1, ("capped", "runaway")),
        ({"heard": "..."}, -3, ("nothing heard", "wrong words")),
        ({"heard": "", "seconds": 0.05}, -5, ("nothing heard", "cut short", "wrong words")),
        ({"heard": "Got"}, -0.5, ("cut short", "wrong words")),
        ({"heard": "got it", "brisk": 0.7}, 0.7, ()),
    ],
)
def test_reward(keys, reward, faults):
    assert verdict(**keys).reward == pytest.approx(reward, abs=0.02) and verdict(**keys).faults == faults


def test_stopping_at_once_scores_below_an_honest_attempt():
    assert verdict("", seconds=0.05).reward < verdict("Something else entirely.", similarity=0).reward


def test_pairs_pass_the_gates():
    good, worse_voice = verdict("got it", guided=True), verdict("got it", similarity=-0.5)
    near, bad, guided_bad = verdict("got it", stopped=False), verdict("no"), verdict("", guided=True)
    assert pair_up([good, worse_voice, near], PairConfig()) == pair_up([bad, guided_bad], PairConfig()) == []
    pairs = pair_up([guided_bad, near, bad, good, verdict("not at all")], PairConfig())
    assert [(pair.chosen is good.rollout, pair.rejected.guided, pair.gap) for pair in pairs] == [
        (True, False, 1.5),
        (True, False, 1),
    ]
    assert [pair_weight(gap) for gap in (3.5, 99)] == [2, 4]


def test_a_users_reward_pairs_clean_rollouts():
    group = [verdict("got it", brisk=value) for value in (0.0, 1.0, 0.9)]
    (pair,) = pair_up(group, PairConfig(), may_reject_clean=True)
    assert pair.chosen is group[1].rollout and pair.rejected is group[0].rollout and not pair_up(group, PairConfig())


def test_groups_and_caps():
    groups = plan_groups(list(map(str, range(900))), 50, SampleConfig())
    assert len(groups) == 5 * 900 and 0.13 < np.mean([group.voice is None for group in groups]) < 0.17
    assert [SampleConfig().cap(seconds) for seconds in (0.7, 2, 9)] == [80, 172, 300]


def test_the_loss_and_its_gradient_equal_trls():
    trainer = need("trl").DPOTrainer
    frames, generator = torch.tensor([[5, 9], [7, 2], [1, 8]]), torch.Generator().manual_seed(0)
    mask = (torch.arange(10) <= frames.T.reshape(-1, 1)).long() * (torch.arange(10) > 0)
    per_frame = (-3 * torch.rand(6, 9, generator=generator)).requires_grad_()
    terms, reference = per_frame * mask[:, 1:], -9 * torch.rand(3, 2, generator=generator)
    outputs = SimpleNamespace(log_probs=terms, is_top1=terms > 0, entropy=terms.detach(), mean_logits=terms.detach())
    stand_in = SimpleNamespace(
        model=SimpleNamespace(training=False),
        accelerator=SimpleNamespace(device="cpu", gather=lambda x: x, gather_for_metrics=lambda x: x),
        aux_loss_enabled=False,
        ld_alpha=None,
        precompute_ref_logps=True,
        f_divergence_type="reverse_kl",
        loss_types=["sigmoid_norm"],
        loss_weights=[1.0],
        beta=2.0,
        use_weighting=False,
        _total_train_tokens=0,
        _metrics=defaultdict(lambda: defaultdict(list)),
    )
    inputs = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}
    inputs |= {"ref_chosen_logps": reference[:, 0], "ref_rejected_logps": reference[:, 1]}
    theirs = trainer._compute_loss(stand_in, lambda **_: outputs, inputs, False)
    ours = dpo_losses(margins(terms.sum(1).view(2, 3).T, reference, frames), 2.0).mean()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, per_frame, retain_graph=True) for loss in (ours, theirs)))


def test_a_confidently_wrong_stop_head_gets_a_gradient():
    packed = pack([Row([1], random_codes(np.random.default_rng(0), 2))], 0, torch.device("cpu"))
    stop = torch.full((3,), -15.0, requires_grad=True)
    terms = likelihood(Logits(torch.zeros(3, 216), stop), packed)
    for stopped in (1, 0):
        (gradient,) = torch.autograd.grad(terms.trajectory(torch.tensor([stopped])).sum(), stop, retain_graph=True)
        assert gradient[-1].item() == pytest.approx(stopped)


class HalfDeaf:
    """Stands in for the recogniser, which the demo's test runs for real. It hears every other clip as "yes"."""

    heard: ClassVar[list] = []

    def __init__(self, name, language, device, precision):
        assert precision == "fp32"

    def transcribe(self, clips, _):
        self.heard += [len(clip) for clip in clips]
        return ["yes" if number % 2 else "" for number in range(len(clips))]


@pytest.fixture
def keys(pretrained, corpus, monkeypatch):
    monkeypatch.setattr("gepard_train.scoring.panel.Recogniser", HalfDeaf)
    monkeypatch.setattr("gepard_train.scoring.config.check_recogniser", lambda *_: None)
    monkeypatch.setattr("gepard_train.methods.dpo.workspace.GROUPS_PER_CHUNK", 2)
    HalfDeaf.heard.clear()
    Path("prompts.txt").write_bytes("yes.\r\n\r\nYes!\r\n".encode("utf-16"))
    sample = {"sample.rollouts": 4, "sample.voices_per_text": 3, "sample.max_voices": 4, "judges.speaker": "null"}
    trainer = {"trainer.steps": 6, "trainer.learning_rate": 1e-3, "trainer.previews": 0, "trainer.precision": "fp32"}
    return (
        sample | trainer | {"prompts": "prompts.txt", "voices": corpus, "reward.shortest": 0, "checkpoint": pretrained}
    )


def test_the_stages_one_by_one_equal_dpo_and_teach_the_preference(keys, pretrained):
    cli("dpo", keys, out="whole")
    cli("dpo-sample", keys, out="staged")
    for stage in ("dpo-score", "dpo-pairs", "dpo-train"):
        cli(stage, {key: value for key, value in keys.items() if key != "checkpoint"}, out="staged")
    assert largest_difference("whole", "staged") == 0
    lines = metrics(Path("whole"))
    assert (
        lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
        and lines[-1]["loss"] < 0.6
        and lines[-1]["accuracy"] > 0.7
    )
    before, after = weights(pretrained), weights("whole/final")
    moved = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"q_proj", "v_proj", "stop_head"}
    cli("merge", checkpoint="whole/adapter", out="merged")
    adapted = logits_of(load_adapted(find_checkpoint("whole/checkpoint-6")))
    torch.testing.assert_close(logits_of(gepard_train.load("merged", "cpu").model), adapted, atol=1e-4, rtol=0)

    workspace = Workspace(Path("whole"))
    assert [one.prompt.sampling.is_guided for one in workspace.samples(0)] == [True, True, False, False] * 2
    pairs, likelihoods = workspace.pairs(), PairLikelihoods(load_model(find_checkpoint(pretrained)), workspace)
    with torch.no_grad():
        torch.testing.assert_close(likelihoods(pairs[::-1]).flip(0), torch.cat([likelihoods([pair]) for pair in pairs]))
        capped = replace(pairs[0], chosen=replace(pairs[0].chosen, stopped=False))
        assert likelihoods([capped])[0, 0] > likelihoods(pairs[:1])[0, 0]


def test_chosen_weight_teaches_the_chosen_rollouts_at_their_temperature(keys, pretrained):
    keys |= {"lora.dropout": 0, "trainer.batch_size": 64, "trainer.learning_rate": 1e-4}
    cli("dpo", keys, out="plain")
    cli("dpo", keys | {"chosen_weight": 3}, out="anchored")
    pairs = Workspace(Path("anchored")).pairs()
    frames = torch.tensor([[len(pair.chosen.codes), len(pair.rejected.codes)] for pair in pairs])
    shares = torch.tensor([pair_weight(pair.gap) for pair in pairs])

    def chosen_loss(checkpoint):
        model = load_model(find_checkpoint(checkpoint))
        model.decoder.register_forward_hook(lambda _, __, logits: logits._replace(codes=logits.codes / 0.4))
        with torch.no_grad():
            losses = -PairLikelihoods(model, Workspace(Path("anchored")))(pairs)[:, 0] / frames[:, 0]
        return (losses @ shares / shares.sum()).item()

    first = metrics(Path("anchored"))[0]
    assert first["chosen_loss"] == pytest.approx(chosen_loss(pretrained), rel=1e-4)
    assert first["loss"] == pytest.approx(math.log(2) + 3 * first["chosen_loss"], rel=1e-4)
    assert chosen_loss("anchored/final") < min(chosen_loss("plain/final"), chosen_loss(pretrained))
    assert "chosen_weight was 3" in refusal("dpo", keys, out="anchored")


def test_stages_resume_and_refuse_leftovers(keys):
    for stage in ("dpo-sample", "dpo-score"):
        cli(stage, keys, out="run")
    lost, heard = Path("run/rollouts/chunk-00001.parquet"), len(HalfDeaf.heard)
    content = lost.read_bytes()
    lost.unlink()
    assert "unfinished" in refusal("dpo-score", keys, out="run")
    cli("dpo-sample", keys | {"batch_size": 3}, out="run")
    cli("dpo-score", keys, out="run")
    cli("dpo-pairs", keys | {"reward.overrun": 9}, out="run")
    assert lost.read_bytes() == content and (heard, len(HalfDeaf.heard)) == (24, 32)
    assert "gap under pairs.min_gap" in refusal("dpo-pairs", keys | {"pairs.min_gap": 99}, out="run")
    cli("dpo-pairs", keys, out="run")
    assert "reward.overrun was 0.5" in refusal("dpo-train", keys | {"reward.overrun": 9}, out="run")
    workspace = Workspace(Path("run"))
    workspace.write_scores(
        0, {n: Scored(one, Score("other words", 1), 1) for n, one in enumerate(workspace.samples(0))}
    )
    assert "scores' fingerprint" in refusal("dpo-train", keys, out="run")
    assert "not from" in refusal("dpo", keys | {"checkpoint": GOLDEN / "checkpoint"}, out="run")
    assert "sample.rollouts was 4" in refusal("dpo", keys | {"sample.rollouts": 6}, out="run")
    assert "other judges" in refusal("dpo-score", keys | {"judges.recogniser": "other/model"}, out="run")
    assert "Codec mismatch" in refusal("dpo", keys | {"checkpoint": GOLDEN / "checkpoint"}, out="new")


def test_the_speaker_judge_scores_cloned_rollouts(keys):
    from transformers import Wav2Vec2FeatureExtractor, WavLMConfig, WavLMForXVector

    from gepard_train.audio.similarity import SpeakerEncoder

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    WavLMForXVector(
        WavLMConfig(**sizes, conv_dim=[8] * 7, tdnn_dim=[8] * 5, num_conv_pos_embedding_groups=2)
    ).save_pretrained("wavlm")
    Wav2Vec2FeatureExtractor().save_pretrained("wavlm")
    assert np.linalg.norm(SpeakerEncoder("wavlm").embed(vowel(0, 0.2))) == pytest.approx(1, abs=1e-5)
    judge, passes = SpeakerEncoder("wavlm"), []
    judge._model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape[1] / 16_000))
    assert np.linalg.norm(judge.embed(np.tile(vowel(0, 1), 70))) == pytest.approx(1, abs=1e-5)
    assert max(passes) <= 30 and sum(passes) == pytest.approx(70, abs=0.5)
    for stage in ("dpo-sample", "dpo-score"):
        cli(stage, keys | {"judges.speaker": "wavlm", "sample.null_share": 0.4}, out="run")
    workspace = Workspace(Path("run"))
    scored = [(workspace.groups[g].voice, s.sample, s.score) for g, group in workspace.scored_groups() for s in group]
    assert all((score.similarity is None) == (voice is None or r.seconds < 0.2) for voice, r, score in scored)
    assert {score.similarity is None for _, _, score in scored} == {True, False}


def test_the_duration_model_is_fitted_on_a_corpus(keys, corpus):
    cli("dpo-sample", keys | {"sample.min_cap": 1}, fit_duration=corpus, out="run")
    workspace = Workspace(Path("run"))
    # A word there is three frames, and one more ends the clip. The base has a floor, which the words then give up.
    assert workspace.duration.base_seconds == 0.3 and workspace.duration.expected("a b c") == pytest.approx(
        0.5, abs=0.04
    )
    assert max(len(rollout.codes) for rollout in workspace.samples(0)) <= 4 * 0.38 * 21.6


def test_rounds_chain_hold_out_prompts_and_voices_and_keep_the_best(keys, monkeypatch):
    Path("prompts.txt").write_text("yes.\nYes, yes!\nhold.\nHold!\n")
    Path("validation.txt").write_text("hold\n")
    keys |= {"validation.prompts": "validation.txt", "validation.voice_share": 0.25, "trainer.steps": 2, "out": "run"}
    with monkeypatch.context() as patch:
        # Round 1 has the fewest failures. By WER, round 2 would win.
        hear, figures = Listener.hear, [(0.6, 0.3), (0.2, 0.3), (0.4, 0.1)]

        def scripted(self, model, step):
            return Heard(step, figures[step][1], failures=figures[step][0]), hear(self, model, step)[1]

        patch.setattr(Listener, "hear", scripted)
        cli("dpo", keys, rounds=2)
    record, (first, second) = (
        json.loads(Path("run/rounds.json").read_text()),
        (Workspace(Path(f"run/round-{n}")) for n in (1, 2)),
    )
    assert record["best"] == 1 and largest_difference("run/final", "run/round-1") == 0 < largest_difference(
        "run/final", "run/round-2"
    )
    assert second.source(None).folder == Path("run/round-1/final").resolve()
    assert {group.text for group in first.groups + second.groups} == {"yes.", "Yes, yes!"}
    assert len(record["held_out_voices"]) == 1 and len(first.voices) == 3
    assert parent_of(find_checkpoint("run/final")).fingerprint == first.source(None).fingerprint
    heard = len(HalfDeaf.heard)
    cli("dpo", keys, rounds=2)
    assert len(HalfDeaf.heard) == heard
    cli("dpo", keys, rounds=3)
    assert json.loads(Path("run/rounds.json").read_text())["rounds"][3]["failures"] == 1
    assert "listen.judges.recogniser was" in refusal("dpo", keys | {"listen.judges.recogniser": "other"}, rounds=2)
    assert "validation.repeats was 4" in refusal("dpo", keys | {"validation.repeats": 2}, rounds=2)
    config = composing.from_arguments(
        "dpo", DpoConfig, ["validation.prompts=validation.txt", "validation.hold_out=false"]
    )
    assert held_out(PromptSet(["yes.", "Hold!"], []), config)[0].texts == ["yes.", "Hold!"]
    assert "holds several rounds" in refusal("dpo", keys)
    assert "chains all four" in refusal("dpo-sample", keys, rounds=2)


def test_rounds_from_a_bf16_model_are_cast_once_at_the_end(keys, monkeypatch):
    cli("merge", checkpoint=keys["checkpoint"], dtype="bfloat16", out="half")
    Path("prompts.txt").write_text("yes.\nYes, yes!\nhold.\nHold!\n")
    Path("validation.txt").write_text("hold\n")
    keys |= {"checkpoint": "half", "validation.prompts": "validation.txt", "trainer.steps": 2, "out": "run"}
    monkeypatch.setattr("gepard_train.scoring.choice.best", lambda candidates, *_: candidates[-1])
    for _ in range(2):
        cli("dpo", keys, rounds=2)
    types = [find_checkpoint(f"run/{name}").config.dtype for name in ("round-1/final", "round-2/final", "final")]
    assert types == ["float32", "float32", "bfloat16"] and not list(Path("run").glob("final-earlier*"))
    cli("merge", checkpoint="run/round-2/final", dtype="bfloat16", out="cast")
    assert largest_difference("run/final", "cast") == 0


def test_a_round_that_loses_the_voice_is_passed_over():
    figures = [(0.3, 0.8), (0.2, 0.79), (0.1, 0.7)]
    start, *rounds = (Heard(n, 0, alike, failures=failures, reward=n) for n, (failures, alike) in enumerate(figures))
    assert [best(rounds, start, Goal(aims=aims)).step for aims in (["failures", "wer"], ["reward"])] == [1, 1]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Call 5550123456.", "Call five five five zero one two three four five six."),
        ("It costs $12.50.", "It costs twelve dollars and fifty cents."),
        ("1,000,000", "one million"),
    ],
)
def test_a_number_is_given_the_time_that_it_takes_to_say(written, said):
    assert Duration().expected(written) == Duration().expected(said)


@pytest.fixture
def one_thread(monkeypatch):
    """Here and in the shards. What a recogniser makes of noise hangs on rounding, and that on the threads."""
    before = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.acceptance
def test_sharded_stages_survive_kill_9_with_nothing_lost_or_doubled(pretrained, corpus, one_thread):
    Path("prompts.txt").write_text("\n".join(f"{first} {second}." for first in WORDS for second in WORDS[:6]))
    keys = {"checkpoint": pretrained, "prompts": "prompts.txt", "voices": corpus, "trainer.precision": "fp32"}
    keys |= {"sample.rollouts": 2, "sample.voices_per_text": 2, "sample.min_cap": 12, "sample.max_cap": 12}
    keys |= {"judges.recogniser": "facebook/wav2vec2-base-960h", "judges.speaker": "null", "batch_size": 2}
    for stage, kind in (("dpo-sample", "rollouts"), ("dpo-score", "scores")):
        cli(stage, keys, out="plain")
        running = start(stage, keys, out="killed", shards=2)
        wait_for(lambda: any(Path("killed", kind).glob("chunk-*")), running)  # noqa: B023
        shards = need("psutil").Process(running.pid).children()
        running.kill()
        running.communicate()  # It ends when the shards, which hold the same pipe, have gone too.
        kept = {path: path.stat().st_mtime_ns for path in Path("killed", kind).glob("chunk-*")}
        assert len(shards) >= 2 and 0 < len(kept) < 5
        cli(stage, keys, out="killed", shards=2 if kind == "rollouts" else 1)
        assert all(path.stat().st_mtime_ns == written for path, written in kept.items())
        plain, resumed = (
            {path.name: path.read_bytes() for path in Path(out, kind).iterdir()} for out in ("plain", "killed")
        )
        assert plain == resumed


@pytest.mark.full
def test_dpo_on_two_ranks_equals_one(keys):
    keys |= {"trainer.learning_rate": 1e-4, "trainer.batch_size": 3, "trainer.accelerator": ACCELERATOR}
    cli("dpo", keys, out="one")
    shutil.copytree("one", "two", ignore=shutil.ignore_patterns("checkpoint-*", "final", "adapter"))
    cli("dpo-train", keys | {"trainer.devices": 2, "trainer.frame_budget": 64}, out="two")
    assert largest_difference("one", "two") < 1e-5


def test_a_homophone_is_no_fault():
    def faults(heard):
        scored = Scored(Sample(Prompt("Four please."), np.zeros((1, 32)), True), Score(heard, 1.5), 1.5)
        return rewarded(0, scored, Reward(), 0.2).faults

    assert faults("For, please") == () and faults("far please") == ("wrong words",)
