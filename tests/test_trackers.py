"""What a run shows of itself: TensorBoard's files, and the summary and the curves on its page."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import MICRO, cli, metrics, need

from gepard_train.scoring.choice import Goal, Heard
from gepard_train.training.history import History, read_history
from gepard_train.training.page import summary_of, write_page

START = Heard(0, 0.10, 0.70)
POLISHING = Goal(aims=["wer"])


def test_tensorboard_gets_curves_and_audio_and_each_step_once_after_a_resume(corpus):
    events = need("tensorboard.backend.event_processing.event_accumulator")
    keys = MICRO | {"trainer.steps": 4, "trainer.save_every": 2, "trainer.previews": 1, "trainer.tensorboard": True}
    cli("pretrain", keys, corpus=corpus, out="run")
    for finished in ("final", "checkpoint-4"):
        shutil.rmtree(Path("run", finished))
    cli("pretrain", keys, corpus=corpus, out="run")
    logged = events.EventAccumulator("run/tensorboard").Reload()
    assert [one.step for one in logged.Scalars("loss")] == [1, 2, 3, 4]
    assert [one.value for one in logged.Scalars("loss")] == pytest.approx([one["loss"] for one in metrics(Path("run"))])
    audio = logged.Audio("preview/0")[-1]
    assert (audio.step, audio.sample_rate) == (4, 22_050) and audio.length_frames >= 1_024


def test_a_fine_tune_that_does_not_listen_has_a_sample_of_its_start(pretrained, corpus):
    keys = {"trainer.steps": 1, "trainer.previews": 1, "trainer.precision": "fp32"}
    cli("finetune", keys, checkpoint=pretrained / "final", corpus=corpus, out="run")
    assert sorted(path.name for path in Path("run/previews").glob("*.wav")) == ["step-0-0.wav", "step-1-0.wav"]


def written_run(name, records, heard=(), goal=None):
    run = Path(name)
    for one in heard[1:]:
        (run / f"checkpoint-{one.step}").mkdir(parents=True)
        (run / f"checkpoint-{one.step}/state.json").write_text("{}")
    History(["Yes."], goal=goal or Goal(), steps=list(heard)).write(run)
    (run / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return run


@pytest.mark.parametrize(
    ("last", "goal", "tone", "words"),
    [
        (Heard(9, 0.10, 0.80), None, "better", "similarity went from 0.700 to 0.800"),
        (Heard(9, 0.10, 0.70), None, "", "not clearly different"),
        (Heard(9, 0.30, 0.80), None, "worse", "WER went from 10.0% to 30.0%"),
        (Heard(9, 0.10, 0.50), None, "worse", "similarity went from 0.700 to 0.500"),
        (Heard(9, 0.05, 0.70), POLISHING, "better", "WER went from 10.0% to 5.0%"),
        (Heard(9, 0.05, 0.60), POLISHING, "worse", "similarity went from 0.700 to 0.600"),
    ],
)
def test_the_summary_says_how_it_went(last, goal, tone, words):
    summary = summary_of(written_run("run", [], [START, last], goal), [])
    assert (summary.tone, summary.best) == (tone, 9) and words in summary.sentence
    assert [summary.standing(step) for step in (0, 5, 9)] == ["before training", "not kept", "the best, kept"]


def test_a_run_that_has_its_result_describes_that_and_has_no_time_left():
    records = [{"step": 9, "seconds_left": 60}]
    history = read_history(run := written_run("run", records, [START, Heard(9, 0.5, 0.9)]))
    history.verdict = {"outcome": "worse", "sentence": "The result is the start.", "similarity": 0.7, "step": 0}
    history.write(run)
    summary = summary_of(run, records)
    assert summary.sentence == "The result is the start." and summary.similarities[-1] == ("The result", 0.7)
    assert summary.standing(9) == "kept" and not summary.seconds_left


def test_the_page_of_a_rewarded_run_draws_its_metrics_and_needs_no_validation_loss():
    usual = {"epoch": 1.0, "frames_per_second": 9.0, "utilisation": 0.1, "seconds_left": 0, "skipped": 0, "loss": 0.0}
    own = {"reward/intelligibility": 0.5, "reward/mine": 0.2, "kl": 0.01, "capped": 0.0}
    write_page(run := written_run("run", [usual | own | {"step": step, "reward": step / 10} for step in (1, 2)]))
    page = (run / "report.html").read_text()
    titles = re.findall(r'alt="(.*?)"', page)
    assert [title.split()[-1] for title in titles[:4]] == ["Reward", "terms", "start", "stopped"]
    assert "from 0.100 to 0.200" in page and "validation loss" not in page
