"""What a run shows of itself: TensorBoard's files, and the account and the curves on its page."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import MICRO, cli, metrics, need

from gepard_train.training.account import account_of
from gepard_train.training.history import History, StepFigures
from gepard_train.training.page import write_page

START = StepFigures(0, 0.10, 0.70)
MARKS = {"step": 0, "similarity_of_other_speakers": 0.5}
POLISHING = {"wer": 1.0, "similarity": 0.0}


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


def written_run(name, records, heard=(), worth=None, **config):
    run = Path(name)
    for one in heard[1:]:
        (run / f"checkpoint-{one.step}").mkdir(parents=True)
        (run / f"checkpoint-{one.step}/state.json").write_text("{}")
    History(["Yes."], margin=0.02, steps=list(heard), worth=worth).write(run)
    (run / "run.json").write_text(json.dumps({"config": config}))
    (run / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return run


@pytest.mark.parametrize(
    ("last", "worth", "tone", "words"),
    [
        (StepFigures(9, 0.10, 0.80), None, "better", "the voice came closer"),
        (StepFigures(9, 0.10, 0.70), None, "", "no gain in the voice"),
        (StepFigures(9, 0.30, 0.80), None, "mixed", "harder to understand"),
        (StepFigures(9, 0.30, 0.70), None, "worse", "did not go well"),
        (StepFigures(9, 0.05, 0.70), POLISHING, "better", "fewer words were misheard"),
        (StepFigures(9, 0.05, 0.60), POLISHING, "worse", "lost its voice"),
    ],
)
def test_the_account_says_how_it_went(last, worth, tone, words):
    account = account_of(written_run("run", [], [START, last], worth), [])
    assert (account.tone, account.best) == (tone, 9) and words in account.sentence
    assert [account.standing(step) for step in (0, 5, 9)] == ["before training", "not kept", "the best, kept"]


def test_a_run_that_gave_up_has_no_time_left():
    records = [{"step": 9, "seconds_left": 60}]
    run = written_run("run", records, [START, StepFigures(9, 0.5, 0.7)], listen={"patience": 1})
    account = account_of(run, records)
    assert account.sentence.startswith("It stopped early, at step 9.") and not account.seconds_left


@pytest.mark.parametrize(("strangers", "own"), [(0.5, 0.9), (0.6, None)])
def test_a_polish_takes_its_upper_mark_from_a_fine_tune_with_the_same_judge_and_reference(strangers, own):
    written_run("finetune", [MARKS | {"similarity_of_own_recordings": 0.9}])
    records = [MARKS | {"similarity_of_other_speakers": strangers}]
    account = account_of(written_run("polish", records, [START], checkpoint="finetune/final"), records)
    assert (account.other_speakers, account.own_recordings) == (strangers, own)


def test_the_page_of_a_rewarded_run_draws_its_metrics_and_needs_no_validation_loss():
    usual = {"epoch": 1.0, "frames_per_second": 9.0, "utilisation": 0.1, "seconds_left": 0, "skipped": 0, "loss": 0.0}
    own = {"reward/intelligibility": 0.5, "reward/mine": 0.2, "kl": 0.01, "capped": 0.0}
    write_page(run := written_run("run", [usual | own | {"step": step, "reward": step / 10} for step in (1, 2)]))
    page = (run / "report.html").read_text()
    titles = re.findall(r'alt="(.*?)"', page)
    assert [title.split()[-1] for title in titles[:4]] == ["Reward", "terms", "start", "stopped"]
    assert "from 0.100 to 0.200" in page and "validation loss" not in page
