"""What the reports say first, of models that got better, got worse and did not change."""

import base64
import re
from dataclasses import replace

import pytest
from test_trackers import written_run

from gepard_train import files
from gepard_train.evaluation.verdict import leading_check, verdict
from gepard_train.scoring.choice import Goal, Heard
from gepard_train.scoring.comparisons import Comparison
from gepard_train.scoring.measures import CER, FAILURES, RATE, SILENCE, SIMILARITY, WER, Measure
from gepard_train.training.history import read_history
from gepard_train.training.page import Aim, summary_of, write_page

TOO_FEW = "Not known, since the texts are too few to tell:"


def change(check, measure, before, after, within, count=100, **more):
    """`within` is half the interval's width. None stands for too few texts."""
    interval = within and (after - before - within, after - before + within)
    return Comparison(check, measure, count, after, before, interval=interval, detectable=within, **more)


CLOSER = change("against cloning", SIMILARITY, 0.72, 0.83, 0.01)
SAME_WORDS = change("general text", WER, 0.05, 0.05, 0.01)
WORSE_WORDS = change("general text", WER, 0.05, 0.15, 0.01)


@pytest.mark.parametrize(
    ("comparisons", "outcome", "words"),
    [
        (
            [change("voice and sound", SIMILARITY, 0.70, 0.85, 0.05, count=9), CLOSER, SAME_WORDS],
            "better",
            "Better: speaker similarity rose from 0.720 to 0.830 (against cloning). Nothing is clearly worse.",
        ),
        (
            [CLOSER, WORSE_WORDS],
            "worse",
            "Worse: WER rose from 5.0% to 15.0% (general text). Better: speaker similarity rose from 0.720 to 0.830 "
            "(against cloning).",
        ),
        (
            [SAME_WORDS, change("general text", CER, 0.01, 0.09, 0.01)],
            "no clear difference",
            "No clear difference: nothing is clearly better or worse.",
        ),
        (
            [CLOSER, change("general text", WER, 0.030, 0.049, 0.025)],
            "better",
            "Better: speaker similarity rose from 0.720 to 0.830 (against cloning). Nothing is clearly worse. "
            f"{TOO_FEW} whether WER really rose from 3.0% to 4.9% (general text).",
        ),
        (
            [
                change("held-out text", WER, 0.1, 0.1, None),
                change("voice and sound", SIMILARITY, 0.7, 0.8, None),
                change("voice and sound", SILENCE, 0.2, 0.1, None),
                CLOSER,
                change("against cloning", WER, 0.087, 0.077, 0.09),
            ],
            "better",
            "Better: speaker similarity rose from 0.720 to 0.830 (against cloning). Nothing is clearly worse. "
            f"{TOO_FEW} whether WER really fell from 8.7% to 7.7% (against cloning); whether WER changed (held-out "
            "text); whether leading silence changed (voice and sound).",
        ),
    ],
)
def test_an_evaluation_says_what_got_better_what_got_worse_and_what_is_not_known(comparisons, outcome, words):
    assert verdict(comparisons) == (outcome, words)


@pytest.mark.parametrize(
    ("after", "within", "outcome", "opening"),
    [
        (0.05, 0.1, "better", "Better at the job's goal (short phrases): failures fell from 30.0% to 5.0%. Better: sp"),
        (0.60, 0.1, "worse", "Worse at the job's goal (short phrases): failures rose from 30.0% to 60.0%. Better: sp"),
        (0.25, 0.1, "better", "No clear change at the job's goal (short phrases), since this may be chance: failures"),
        (0.05, None, "better", "Not known for the job's goal (short phrases), since the texts are too few to tell: f"),
    ],
)
def test_the_jobs_goal_comes_first_whatever_became_of_it(after, within, outcome, opening):
    comparisons = [CLOSER, SAME_WORDS, change("short phrases", FAILURES, 0.3, after, within)]
    found, words = verdict(comparisons, "short phrases")
    assert found == outcome == verdict(comparisons)[0] and words.startswith(opening) and words.count("failures") == 1
    assert leading_check(comparisons, "short phrases") == "short phrases"


def test_a_goal_that_was_reached_hides_no_harm_and_one_that_was_not_measured_says_so():
    outcome, words = verdict([WORSE_WORDS, CLOSER], "against cloning")
    assert outcome == "worse" and words.endswith("0.830. Worse: WER rose from 5.0% to 15.0% (general text).")
    assert verdict([CLOSER], "terms")[1].startswith("Not known: the job's goal (terms) was not measured. Better:")
    assert leading_check([CLOSER, WORSE_WORDS], "terms") == "general text" and leading_check([SAME_WORDS]) is None


def test_any_measure_is_worded_from_its_own_name_unit_and_mark():
    pitch = Measure("pitch range", "semitones", RATE.of, 0, 0.1)
    assert verdict([change("delivery", pitch, 3.0, 5.5, 0.5, ceiling=6.0)])[1].startswith(
        "Better: pitch range rose from 3.0 to 5.5 semitones, against the speaker's 6.0 (delivery)."
    )


def run_with(last, goal=None, records=()):
    start = Heard(0, 0.030, 0.80, failures=0.30)
    return summary_of(written_run("run", [], [start, last], goal or Goal(other_speakers=0.65)), list(records))


@pytest.mark.parametrize(
    ("last", "tone", "said", "unsaid"),
    [
        (Heard(9, 0.030, 0.90), "better", "speaker similarity went from 0.800 to 0.900", "Not known"),
        (Heard(9, 0.049, 0.90), "mixed", "Not known: WER went from 3.0% to 4.9%, which may be chance", "strangers"),
        (Heard(9, 0.030, 0.64), "worse", "no more like the speaker than strangers do (0.650)", "Not known"),
        (Heard(9, 0.030, 0.80), "", "not clearly different from the start", "Not known"),
    ],
)
def test_a_run_says_how_it_went_and_hides_no_loss(last, tone, said, unsaid):
    summary = run_with(last)
    assert summary.tone == tone and said in summary.sentence and unsaid not in summary.sentence


def test_a_finished_run_is_cautioned_on_the_model_that_it_handed_over():
    run = written_run("run", [], [Heard(0, 0.030, 0.80), Heard(9, 0.020, 0.90)])
    written_run("run/distil", [], [Heard(0, 0.030, 0.80), Heard(4, 0.045, 0.88)])
    files.write_json(run / "final/training_metadata.json", {"schema_version": 1, "global_step": 4})
    files.write_json(run / "guidance.json", {"one_pass": {"step": 0, "wer": 0.049, "similarity": 0.91}})
    for step, reached, wer in ((None, "0.880", "4.5%"), (9, "0.910", "4.9%")):
        stored = {"outcome": "better", "sentence": "It is better.", "similarity": float(reached), "step": step}
        replace(read_history(run), is_guided=True, verdict=stored).write(run)
        summary = summary_of(run, [])
        assert summary.aim.reached == reached and f"WER went from 3.0% to {wer}" in summary.sentence


def test_a_run_shows_its_own_goal_first_and_what_ran_on():
    last = Heard(9, 0.030, 0.80, run_on=0.04, failures=0.10)
    summary = run_with(last, Goal(aims=["failures", "wer"]), [{"step": 9, "preview_stop_rate": 0.75}])
    assert summary.aim == Aim("failures", "lower is better", "30.0%", "10.0%")
    assert summary.figures[9] == {"failures": "10.0%", "WER": "3.0%", "speaker similarity": "0.800"}
    assert summary.faults == {9: "4% of the judged clips ran on; 25% of the samples never stopped, and were cut off"}


def test_a_runs_legends_are_words():
    usual = {"epoch": 1.0, "frames_per_second": 9.0, "utilisation": 0.1, "skipped": 0, "step": 1}
    write_page(run := written_run("run", [usual | {"loss": 1.0, "validation_loss": 2.0, "wer": 0.1, "run_on": 0.0}]))
    drawn = re.findall(r"svg\+xml;base64,([^\"]+)", (run / "report.html").read_text())
    words = [word for svg in drawn for word in re.findall(r">([^<]+)</text>", base64.b64decode(svg).decode())]
    assert {"held-out clips", "clips that run on"} <= set(words) and not any("_" in word for word in words)
