"""Distillation and its teacher, alone and as a fine-tune's second phase, in the toy language."""

import json
import os
import shutil
import signal
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import pytest
import test_resume
import torch
from helpers import (
    ACCELERATOR,
    REPEATS_WITHIN,
    WORDS,
    altered,
    cli,
    largest_difference,
    make_corpus,
    metrics,
    refusal,
    tokenised_row,
    with_noise,
)
from toy_speech import spoken, toy_corpus, use_toy_judges

import gepard_train
from gepard_train.errors import Interrupted
from gepard_train.methods.config import GuidanceConfig
from gepard_train.methods.distil import Distillation, _with_tags_of
from gepard_train.methods.guidance import Guidance, Search, Teachers, guided_logits, load_teachers, read_search
from gepard_train.model.gepard import by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.model.sources import find_checkpoint, saved_steps
from gepard_train.prompt import prompt_ids
from gepard_train.scoring.choice import Goal, Heard
from gepard_train.scoring.listening import Listener
from gepard_train.stages.distil import _base_of
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, generate
from gepard_train.training.config import TrainerConfig
from gepard_train.training.history import read_history
from gepard_train.training.ranks import Ranks

KEYS = {"trainer.steps": 16, "trainer.batch_size": 2, "trainer.previews": 0, "trainer.precision": "fp32"}
KEYS |= {"trainer.accelerator": ACCELERATOR, "trainer.devices": 1, "listen.texts": "choosing.txt", "listen.times": 1}


def stop_at(step, command, keys, **more):
    micro_batches = Distillation.micro_batches

    def signalling(self, number):
        if number + 1 == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return micro_batches(self, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match=f"step {step}"):
        patch.setattr(Distillation, "micro_batches", signalling)
        cli(command, keys, **more)


def scripted(monkeypatch, wer_of):
    """`wer_of` is given the step and the sampling."""
    monkeypatch.setattr(
        Listener, "hear", lambda _, __, step, how=Sampling(): (Heard(step, wer_of(step, how), by_text={"none": []}), [])
    )


@pytest.fixture
def keys(toy, monkeypatch):
    use_toy_judges(monkeypatch)
    Path("choosing.txt").write_text("\n".join(f"{a} {b}." for a, b in pairwise(WORDS[4:8])))
    Path("prompts.txt").write_text("\n".join(f"{a} {b}." for a, b in permutations(WORDS[:4], 2)))
    scripted(monkeypatch, lambda step, how: 0.1 if step or how.is_guided else 0.5)
    return KEYS | {"checkpoint": toy / "run/final", "prompts": "prompts.txt"}


@pytest.mark.parametrize("guidance", [Guidance(2.5, 0, 4000), Guidance(2.5, 1.5, 4000), Guidance(3, 1, 2)])
@torch.no_grad()
def test_the_teacher_that_is_heard_and_the_one_that_is_learnt_both_follow_the_formula(toy, guidance):
    base = gepard_train.load(toy / "run/final", "cpu")
    tuned = gepard_train.load(altered(toy / "run/final", "tuned", with_noise(0.7)), "cpu")
    reference = spoken(WORDS[:3], 1)
    teacher = Teachers(base.model, reference).of(tuned, guidance)
    greedy = guidance.sampling.model_copy(update={"temperature": 0, "max_frames": 9})
    samples = list(generate(teacher, [Prompt(text, sampling=greedy) for text in ("one two three.", "yes no.")]))
    rows = [Row(tuned.prompt(one.prompt.text), one.codes) for one in samples]
    learnt = guided_logits(teacher.model, guidance, rows, teacher.prefix(None).expand(2, -1, -1))

    def branches(model, row, voice):
        prompts = (row.prompt, prompt_ids([], model.model.config.special_tokens))
        packed = (pack([Row(one, row.codes)], model.model.config.slots, model.model.device) for one in prompts)
        return [model.model.decoder(one, model.prefix(voice)[None]) for one in packed]

    sizes = [len(row.codes) + 1 for row in rows]
    for row, codes, stops in zip(rows, learnt.codes.split(sizes), learnt.stop.split(sizes), strict=True):
        (tc, tu), (bc, bu) = branches(tuned, row, None), branches(base, row, reference)
        expected = tu.codes + guidance.scale * (tc.codes - tu.codes) + guidance.weight * (bc.codes - bu.codes)
        expected[guidance.frames :] = tc.codes[guidance.frames :]
        torch.testing.assert_close(codes, expected, atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(stops, bc.stop if guidance.weight else tc.stop, atol=1e-3, rtol=1e-4)
        assert np.array_equal(by_channel(expected[:-1]).argmax(-1), row.codes)


def test_the_student_comes_closer_to_its_teacher_and_resumes_to_the_same_weights(keys):
    keys |= {"trainer.steps": 30, "trainer.save_every": 7, "trainer.keep": 9, "trainer.batch_size": 4}
    result = gepard_train.distil(out="straight", **keys)
    losses = [line["kl"] for line in metrics(Path("straight")) if "kl" in line]
    assert result.figures["step"] == 30 and np.mean(losses[-12:]) < 0.7 * np.mean(losses[:6])
    cli("verify", checkpoint="straight/final")
    # As a kill leaves it, in the middle of a round, and with a later round's rollouts already written.
    later = shutil.ignore_patterns("final", "adapter", "checkpoint-2?", "checkpoint-30")
    shutil.copytree("straight", "killed", ignore=later)
    stop_at(5, "distil", keys, out="stopped")
    for run in ("killed", "stopped"):
        cli("distil", keys, out=run)
        assert largest_difference("straight", run) <= REPEATS_WITHIN
    assert "other guidance" in refusal("distil", keys | {"guidance.scales": 4}, out="stopped")


def test_the_search_takes_the_teacher_that_sounds_best(keys, monkeypatch):
    wers = {(2, 4000): 0.3, (3, 4000): 0.2, (4, 4000): 0.4, (3, 20): 0.1}
    scripted(monkeypatch, lambda step, how: wers[how.cfg_scale, how.cfg_frames] if how.is_guided else 0.5)
    cli("distil", keys | {"guidance.scales": "2,3,4", "trainer.steps": 1}, out="run")
    found = read_search(Path("run"))
    assert found.chosen == Guidance(3, 0, 20) and len(found.heard) == 4


def test_where_guidance_does_not_help_nothing_changes(keys, monkeypatch):
    scripted(monkeypatch, lambda *_: 0.1)
    for _ in range(2):
        assert "No guidance did clearly better than one pass" in gepard_train.distil(out="run", **keys).summary
    assert largest_difference("run/final", keys["checkpoint"]) == 0 and not list(Path("run").glob("checkpoint-*"))


@pytest.fixture
def tuning(keys, tmp_path):
    keys["distil.prompts"] = keys.pop("prompts")
    corpus = toy_corpus(tmp_path / "theirs", 40, speakers=[5])
    return keys | {"corpus": corpus, "trainer.steps": 4, "distil.steps": 6, "distil.batch_size": 2}


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_fine_tune_ends_with_distillation_and_resumes_within_it(tuning, method, monkeypatch, capsys):
    heard = []
    scripted(
        monkeypatch, lambda step, how: heard.append((step, how.is_guided)) or (0.1 if step or how.is_guided else 0.5)
    )
    cli("finetune", tuning, method=method, out="run")
    assert "The result is step 6 of the distillation" in capsys.readouterr().out
    # The start once, the first phase as it will become, its one pass, the teachers, and the student in one pass.
    assert heard[:3] == [(0, False), (4, True), (0, False)] and heard[-1] == (6, False) and heard.count((0, False)) == 2
    lineage = json.loads(Path("run/final/training_metadata.json").read_text())["lineage"]
    assert [stage["stage"] for stage in lineage] == ["pretrain", "sft", "distil"]
    cli("merge", checkpoint="run/checkpoint-4", out="first")
    assert largest_difference("run", "first") > 1e-4 and read_history(Path("run")).verdict["step"] is None
    stop_at(5, "finetune", tuning, method=method, out="stopped")
    cli("finetune", tuning, method=method, out="stopped")
    assert largest_difference("run", "stopped") <= REPEATS_WITHIN


def test_a_stop_in_the_first_phases_last_step_changes_nothing(tuning):
    cli("finetune", tuning, out="run")
    test_resume.stop_at(4, "finetune", tuning, out="stopped")
    cli("finetune", tuning, out="stopped")
    assert largest_difference("run", "stopped") <= REPEATS_WITHIN


def test_nothing_about_the_second_phase_fails_after_the_first(tuning):
    assert "typo.txt" in refusal("finetune", tuning | {"distil.prompts": "typo.txt"}, out="run")
    assert not Path("run").exists()
    cli("finetune", tuning, method="full", freeze="backbone,audio,stop_head", out="run")
    assert Path("run/final").is_dir() and not Path("run/distil").exists()


def test_a_run_does_not_resume_without_its_teachers_base(keys):
    base = keys["checkpoint"]
    keys |= {"checkpoint": altered(base, "tuned", with_noise(0.1)), "guidance.weights": 1}
    stop_at(2, "distil", keys, base=base, out="run")
    assert "base model that is not there" in refusal("distil", keys, base="none", out="run")


def test_the_distilled_result_is_one_adapter_on_the_starting_model(tuning):
    cli("finetune", tuning, out="run")
    cli("merge", checkpoint="run/adapter", out="merged")
    assert largest_difference("merged", "run/final") == 0
    assert find_checkpoint("run/adapter").base().fingerprint == find_checkpoint(tuning["checkpoint"]).fingerprint
    cli("finetune", tuning | {"trainer.steps": 5}, out="run")
    assert Path("run/distil-2/checkpoint-6").is_dir() and largest_difference("merged", "run/final") > 0


@pytest.mark.parametrize(
    ("one_pass", "wers", "chosen"),
    [
        (0.2, {1.25: 0.05, 0.6: 0.1, 0: 0.18}, 0.6),
        (0.9, {1.25: 0.1}, 1.25),  # A weaker one might match the start, but its student would not.
        (0.9, {1.25: 0.2, 2: 0.16}, 2),
    ],
)
def test_a_fine_tune_s_teacher_leaves_room_for_a_student_that_falls_short(tuning, monkeypatch, one_pass, wers, chosen):
    def hear(listener, model, step, how=Sampling()):
        weight = getattr(model.model.decoder, "_weight", 0)
        wer = wers[weight] if how.is_guided else one_pass if listener.start else 0.15
        return Heard(step, wer, similarity=0.9 - weight / 10 if listener.start else 0.5, by_text={"none": []}), []

    monkeypatch.setattr(Listener, "hear", hear)
    cli("finetune", tuning | {"distil.steps": 1, "guidance.scales": 2, "guidance.frames": 4000}, out="run")
    found = read_search(Path("run"))
    assert found.chosen.weight == chosen and [guidance.weight for guidance, _ in found.heard] == list(wers)


@pytest.mark.parametrize(
    ("tagged", "expected"),
    [
        ("<laugh> Yes.", "<laugh> a b c d"),
        ("Yes, no. [clears throat]", "a b c d [clears throat]"),
        ("Yes <laugh> no <sigh>", "a b <laugh> c d <sigh>"),
        ("<laugh> <sigh>", "<laugh> <sigh> a b c d"),
    ],
)
def test_a_tag_is_practised_where_the_corpus_has_it(tagged, expected):
    assert _with_tags_of(tagged, "a b c d") == expected


def test_the_second_phase_practises_tags_terms_and_a_default_voice_that_stays(tuning, monkeypatch):
    rows = [tokenised_row(f"{a} {b}.", spoken([a, b], 5), "s5") for a, b in permutations(WORDS[:4], 2)]
    rows += [tokenised_row(f"<laugh> {word} Zork.", spoken([word, "no"], 5), "s5") for word in WORDS[:4]]
    corpus = make_corpus(Path("tagged"), rows, **{"audio.min_seconds": 0})
    Path("terms.txt").write_text("Zork\n")
    monkeypatch.setattr("gepard_train.stages.finetune._goal", lambda *_: Goal())
    drawn = []
    monkeypatch.setattr("gepard_train.methods.distil.generate", lambda *both: drawn.extend(both[1]) or generate(*both))
    del tuning["distil.prompts"]
    changes = {"corpus": corpus, "voice": "none", "terms": "terms.txt", "distil.steps": 1, "distil.batch_size": 16}
    cli("finetune", tuning | changes | {"trainer.steps": 1}, out="run")
    assert np.mean([one.text.startswith("<laugh>") and "Zork" not in one.text for one in drawn]) > 0.1
    assert np.mean(["Zork" in one.text for one in drawn]) > 0.1
    assert 0.15 < np.mean([one.voice is None for one in drawn]) < 0.45


def test_the_base_guides_only_what_it_can_say(toy):
    Path("lexicon.txt").write_text("Zork = please")
    cli("merge", checkpoint=toy / "run/final", lexicon="lexicon.txt", out="respelt")
    with Ranks(TrainerConfig(epochs=1, batch_size=1, learning_rate=1e-3, warmup_steps=0, clip_norm=1)) as ranks:
        config = GuidanceConfig(scales=[2], weights=[1], frames=[20])
        teachers = load_teachers(find_checkpoint("respelt"), config, None, ranks, ["Zork", "Quux"])
    texts = ["yes.", "yes Zork.", "yes Quux.", "yes <laugh>", "Quux's turn.", "Two Quuxs.", "Quuxley."]
    assert [teachers.is_new(text, None) for text in texts] == [False, False, True, True, True, True, False]


def test_after_a_fine_tune_for_terms_the_base_guides_only_if_it_is_named(tuning):
    Path("terms.txt").write_text("yes\n")
    keys = tuning | {"trainer.steps": 1, "distil": False}
    for out, more in (("plain", {}), ("terms", {"terms": "terms.txt"})):
        cli("finetune", keys | more, out=out)
    plain, for_terms = (find_checkpoint(saved_steps(Path(run))[-1]) for run in ("plain", "terms"))
    assert _base_of(plain, None) and _base_of(for_terms, str(keys["checkpoint"])) and not _base_of(for_terms, None)


def test_a_fine_tune_that_guidance_harms_is_kept_in_one_pass(tuning, monkeypatch, capsys):
    scripted(monkeypatch, lambda step, how: 0.9 if how.is_guided else 0.1)
    cli("finetune", tuning, out="run")
    assert "The result is step 4, without distillation" in capsys.readouterr().out and not Path("run/distil").exists()


@pytest.mark.full
def test_two_ranks_equal_one(keys):
    """The ranks are other processes, with real judges. So they are given a teacher, and compared at their last step."""
    keys |= {"trainer.epsilon": 1e-4, "trainer.batch_size": 3, "trainer.steps": 14, "listen.judges.speaker": "null"}
    cli("distil", keys | {"trainer.steps": 1}, out="one")
    assert isinstance(read_search(Path("one")), Search)
    shutil.copytree("one", "two")
    cli("distil", keys, out="one")
    cli("distil", keys | {"trainer.devices": 2, "trainer.frame_budget": 64}, out="two")
    moved = largest_difference("one/checkpoint-14", "one/checkpoint-1")
    assert largest_difference("one/checkpoint-14", "two/checkpoint-14") < 1e-5 < 1e-3 < moved
