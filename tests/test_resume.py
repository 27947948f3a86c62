"""Stopping, damage and bad steps, in one process. Real kills are in test_ranks.py and the acceptance tests."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import MICRO, REPEATS_WITHIN, cli, largest_difference, make_corpus, metrics, refusal, tokenised_rows

from gepard_train.errors import Interrupted
from gepard_train.methods import supervised
from gepard_train.model.sources import saved_steps, step_of
from gepard_train.training import checkpoints
from gepard_train.training.job import MicroBatch

KEYS = MICRO | {"trainer.steps": 14, "trainer.save_every": 4, "model.compressor.dropout": 0.1}


def during(monkeypatch, steps, action):
    """Calls `action` on each pass of those steps, counted from 1."""
    original = supervised.Supervised.micro_batches

    def micro_batches(self, step):
        for share in original(self, step):
            yield (action(share) or share) if step is not None and step + 1 in steps else share

    monkeypatch.setattr(supervised.Supervised, "micro_batches", micro_batches)


def stop_at(step, command, keys, number=signal.SIGTERM, **more):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match=f"step {step}"):
        during(patch, [step], lambda share: None if share.frames == 0 else os.kill(os.getpid(), number))
        cli(command, keys, **more)


def steps_saved(run):
    return [step_of(folder) for folder in saved_steps(Path(run))]


def poisoned(share):
    return MicroBatch(share.loss * torch.nan, share.metrics)


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_a_signal_saves_and_resuming_is_exact(corpus, pretrained, command):
    keys = (
        KEYS
        if command == "pretrain"
        else {k: v for k, v in KEYS.items() if k.startswith("trainer")} | {"checkpoint": pretrained}
    )
    cli(command, keys, corpus=corpus, out="straight")
    stop_at(5, command, keys, corpus=corpus, out="stopped")
    assert steps_saved("stopped")[-1] == 5
    stop_at(11, command, keys, signal.SIGINT, corpus=corpus, out="stopped")
    cli(command, keys, corpus=corpus, out="stopped")
    assert largest_difference("straight", "stopped") <= REPEATS_WITHIN and metrics(Path("stopped"))[-1]["epoch"] > 1
    assert [line["loss"] for line in metrics(Path("stopped"))] == pytest.approx(
        [line["loss"] for line in metrics(Path("straight"))], rel=REPEATS_WITHIN, abs=0
    )


def test_a_cut_off_checkpoint_falls_back_and_says_so(corpus, capsys):
    cli("pretrain", KEYS, corpus=corpus, out="straight")
    stop_at(9, "pretrain", KEYS, corpus=corpus, out="run")
    os.truncate("run/checkpoint-9/shard-00000.safetensors", 5_000)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 10, "lo')
    assert "cut off" in refusal("merge", checkpoint="run/checkpoint-9", out="x")
    cli("pretrain", KEYS, corpus=corpus, out="run")
    assert "Falling back to checkpoint-8" in capsys.readouterr().err and Path("run/damaged-checkpoint-9").is_dir()
    assert largest_difference("straight", "run") <= REPEATS_WITHIN and [
        m["step"] for m in metrics(Path("run"))
    ] == list(range(1, 15))


def test_a_full_disk_keeps_the_last_good_checkpoint(corpus, monkeypatch):
    stop_at(5, "pretrain", KEYS | {"trainer.keep": 1}, corpus=corpus, out="run")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_tensors", lambda tensors, path: Path("/dev/full").write_bytes(b"x"))
        assert "No space left" in refusal("pretrain", KEYS | {"trainer.keep": 1}, corpus=corpus, out="run")
    assert checkpoints.newest_sound(Path("run")).name == "checkpoint-5" and not list(Path("run").glob(".*"))


def test_too_little_disk_is_found_before_the_first_step(corpus, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 10**9, 1_000))
    assert "is free" in refusal("pretrain", KEYS, corpus=corpus, out="run") and not Path("run/metrics.jsonl").exists()


def test_rotation_keeps_the_best_and_the_newest(tmp_path):
    for step, loss in enumerate([5, 1, 3, None, 4], 1):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/state.json").write_text(
            json.dumps({"format_version": 1, "validation_loss": loss})
        )
    checkpoints.rotate(tmp_path, 2)
    assert steps_saved(tmp_path) == [2, 4, 5]


def test_a_bad_step_is_skipped_and_logged_with_its_clips(corpus, monkeypatch):
    during(monkeypatch, [3], poisoned)
    cli("pretrain", KEYS, corpus=corpus, out="run")
    lines = metrics(Path("run"))
    assert lines[2]["loss"] is None and lines[2]["skipped_clips"][0].startswith("corpus:")
    assert lines[-1]["skipped"] == 1 and lines[-1]["loss"] < lines[0]["loss"]


def test_a_run_of_bad_steps_stops_and_costs_no_checkpoint(corpus, monkeypatch):
    during(monkeypatch, range(6, 99), poisoned)
    assert "8 steps in a row" in refusal(
        "pretrain", KEYS | {"trainer.max_skipped": 8, "trainer.keep": 1}, corpus=corpus, out="run"
    )
    assert steps_saved("run") == [4]


def test_out_of_memory_names_the_key(corpus, monkeypatch):
    during(monkeypatch, [2], lambda share: torch.empty(2**60, dtype=torch.uint8))
    assert "trainer.frame_budget" in refusal("pretrain", KEYS, corpus=corpus, out="run")


def test_what_resuming_refuses_and_what_it_honours(corpus, tmp_path, capsys):
    cli("pretrain", KEYS, corpus=corpus, out="run")
    other = make_corpus(tmp_path / "other", tokenised_rows(30, seed=1))
    assert "corpus was 96 clips" in refusal("pretrain", KEYS, corpus=other, out="run")
    assert "model.layers was 2 and is now 3" in refusal(
        "pretrain", KEYS | {"model.layers": 3}, corpus=corpus, out="run"
    )
    assert "trainer.seed" in refusal("pretrain", KEYS | {"trainer.seed": 1}, corpus=corpus, out="run")
    assert "past the 5" in refusal("pretrain", KEYS | {"trainer.steps": 5}, corpus=corpus, out="run")
    finished = Path("run/final/model.safetensors").stat().st_mtime_ns
    cli("pretrain", KEYS, corpus=corpus, out="run")
    assert Path("run/final/model.safetensors").stat().st_mtime_ns == finished
    cli("pretrain", KEYS | {"trainer.steps": 20, "trainer.learning_rate": 1}, corpus=corpus, out="run")
    said, lines = capsys.readouterr().err, metrics(Path("run"))
    assert "trainer.steps was 14 and is now 20" in said and "trainer.learning_rate was 0.003 and is now 1" in said
    assert lines[-1]["step"] == 20 and lines[14]["learning_rate"] > 0.1 and Path("run/final-14").is_dir()


def test_a_bad_step_postpones_its_save_and_does_not_cancel_it(corpus, monkeypatch):
    during(monkeypatch, [4], poisoned)
    cli("pretrain", KEYS | {"trainer.keep": 9}, corpus=corpus, out="run")
    assert steps_saved("run") == [5, 8, 12, 14]


def test_a_failing_preview_does_not_end_the_run(corpus, monkeypatch, capsys):
    monkeypatch.setattr("gepard_train.training.validation.generate", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    cli("pretrain", KEYS | {"trainer.previews": 1}, corpus=corpus, out="run")
    assert "No previews at step 14" in capsys.readouterr().err and Path("run/final").is_dir()
