"""Does `grpo`, with no key set, make `builtin` clearer in voices that it never heard, and at no other cost?

Its loss has no other term than the rewards', so with those broken it would gain nothing.
"""

import time
from itertools import cycle

import pytest
import yaml
from judging import Judge, references, spoken, verdict_texts

import gepard_train
from gepard_train.evaluation.cases import Case
from gepard_train.evaluation.verdict import Check, compare
from gepard_train.scoring.measures import PITCH_RANGE, QUALITY, RATE, SIMILARITY, WER
from gepard_train.synthesis.voices import voice_of_file

pytestmark = pytest.mark.acceptance


@pytest.mark.xfail(reason="With seed 0, WER goes from 7.4% to 7.9%, and similarity from 0.622 to 0.633")
@pytest.mark.parametrize("seed", [0, 1])
def test_grpo_cuts_the_errors_by_a_fifth(speech, out, seed):
    started = time.process_time()
    run = gepard_train.grpo(
        "builtin", voices=references(speech, "train"), out=out / f"grpo-{seed}", **{"trainer.seed": seed}
    )
    assert yaml.safe_load((run.out / "config.yaml").read_text())["kl"]["weight"] == 0
    print(f"{run.summary}\n{(time.process_time() - started) / 60:.1f} core-minutes")

    judge = Judge(out, "resemblyzer", quality=True)
    voices = cycle(voice_of_file(path, judge.codec) for path in references(speech, "test"))
    cases = [Case(text, next(voices)) for text in verdict_texts()]
    check = Check("", [], *(judge(spoken(gepard_train.load(name), cases)) for name in (run.out, "builtin")))
    wer, rate, *kept = (compare(check, one) for one in (WER, RATE, SIMILARITY, QUALITY, PITCH_RANGE))
    for one in (wer, rate, *kept):
        print(one, one.interval)
    assert len(cases) == 400 and wer.candidate <= 0.8 * wer.baseline and abs(rate.candidate / rate.baseline - 1) <= 0.1
    # "No worse" is a bound on the loss, which a wide interval fails.
    assert all(one.interval[0] > -loss for one, loss in zip(kept, (0.01, 0.1, 0.5), strict=True))
