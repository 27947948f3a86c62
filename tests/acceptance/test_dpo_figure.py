"""DPO, GRPO and distillation at equal cost, on a model whose short phrases fail. No setting was chosen on these."""

import shutil
import time
from functools import cache

import pytest
from judging import Judge, plain_fine_tune, spoken, verdict_texts

import gepard_train
from gepard_train import files
from gepard_train.evaluation.cases import Case
from gepard_train.evaluation.verdict import Check, compare
from gepard_train.files import shipped
from gepard_train.scoring.measures import FAILURES, WER, is_short
from gepard_train.synthesis.texts import read_prompts

pytestmark = pytest.mark.acceptance
METHODS = ["dpo", "grpo", "distil"]
ALIKE_WITHIN = 0.15
MISSED_BY_GRPO = pytest.mark.xfail(reason="WER goes from 20.9% to 24.9%, and may have risen by 8.4 points")


def train(method, start, out, **keys):
    """All three practise the same prompts: the short ones that ship, and a few of the others."""
    prompts = read_prompts(shipped("data", "dpo_prompts.txt"), "prompts")
    (out / "practised.txt").write_text(
        "\n".join(text for n, text in enumerate(prompts) if is_short(text) or n % 4 == 0)
    )
    own = {"dpo": {"sample.limit": 200}, "distil": {"goal": "short-phrases"}}.get(method, {})
    return getattr(gepard_train, method)(
        start, prompts=out / "practised.txt", out=out / f"equal-{method}", **own, **keys
    )


def timed(method, start, out, **keys):
    shutil.rmtree(out / f"equal-{method}", ignore_errors=True)  # A run that resumed would seem cheap.
    started = time.process_time()
    train(method, start, out, **keys)
    return (time.process_time() - started) / 60


def at_cost(wanted, method, start, out):
    """A dry run says how many steps fit. It times only a few, so a run that is far off is made once more."""
    trial = train(method, start, out, dry_run=True).figures
    steps = round(trial["steps"] + (60 * wanted - trial["seconds"]) / trial["seconds_a_step"])
    minutes = timed(method, start, out, **{"trainer.steps": steps})
    if minutes == pytest.approx(wanted, rel=ALIKE_WITHIN):
        return minutes
    return timed(method, start, out, **{"trainer.steps": round(steps * wanted / minutes)})


def core_minutes(method, start, out):
    """A round of DPO sets the cost."""
    if not (record := out / f"equal-{method}.json").is_file():
        is_first = method == "dpo"
        minutes = (
            timed(method, start, out) if is_first else at_cost(core_minutes("dpo", start, out), method, start, out)
        )
        files.write_json(record, {"core_minutes": minutes})
    return files.read_json(record)["core_minutes"]


@cache
def changes(method, speech, out):
    """In the failures of short phrases, and in the WER of sentences."""
    start, judge = plain_fine_tune(speech, out), Judge(out)
    print(f"{method}: {core_minutes(method, start, out):.0f} core-minutes")
    models = [gepard_train.load(path) for path in (out / f"equal-{method}", start)]
    found = []
    for texts, measure in (
        (read_prompts(shipped("data", "eval", "short.txt"), "short") * 8, FAILURES),
        (verdict_texts()[::4], WER),
    ):
        sides = (judge(spoken(model, [Case(text) for text in texts])) for model in models)
        found.append(compare(Check(method, [], *sides), measure))
        print(found[-1], found[-1].interval, flush=True)
    return found


def test_their_costs_are_alike(speech, out):
    minutes = [core_minutes(method, plain_fine_tune(speech, out), out) for method in METHODS]
    assert minutes == pytest.approx(minutes[:1] * 3, rel=ALIKE_WITHIN)


@pytest.mark.xfail(reason="From 41.2%, distillation leaves 21.7%, DPO 34.6% and GRPO 44.6%")
def test_at_equal_cost_one_of_them_halves_the_failures(speech, out):
    failures = [changes(method, speech, out)[0] for method in METHODS]
    assert any(one.candidate <= one.baseline / 2 for one in failures)


@pytest.mark.parametrize("method", ["dpo", pytest.param("grpo", marks=MISSED_BY_GRPO), "distil"])
def test_sentences_are_no_worse(speech, out, method):
    # "No worse" is an upper bound on the change, which a wide interval fails.
    assert changes(method, speech, out)[1].interval[1] < 0.05
