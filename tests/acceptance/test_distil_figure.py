"""Does `distil` give `builtin` in one pass what guidance gives it in two? The voices are AN4's, which it never saw."""

import time
from itertools import cycle

import pytest
from judging import Judge, references, spoken, verdict_texts

import gepard_train
from gepard_train.methods.guidance import read_search
from gepard_train.scoring.measures import RATE, WER, total
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.voices import voice_of_file

pytestmark = pytest.mark.acceptance


def test_one_pass_gains_most_of_what_two_passes_gain(speech, out):
    started = time.process_time()
    result = gepard_train.distil("builtin", out=out / "distil")
    minutes = (time.process_time() - started) / 60
    judge = Judge(out)
    voices = [voice_of_file(path, judge.codec) for path in references(speech, "test")]
    cases = [Prompt(text, voice) for text, voice in zip(verdict_texts()[::2], cycle(voices))]
    base = gepard_train.load("builtin")
    guidance = read_search(result.out).chosen
    heard = [spoken(base, cases), spoken(base, cases, guidance.sampling), spoken(gepard_train.load(result.out), cases)]
    scored = list(map(judge, heard))
    one_pass, two_passes, distilled = (total(WER, one) for one in scored)
    print(
        f"WER {one_pass:.1%}; with {guidance} {two_passes:.1%}; distilled {distilled:.1%}, in {minutes:.1f} "
        f"core-minutes. Characters a second: {[round(total(RATE, one), 1) for one in scored]}"
    )
    assert one_pass - distilled >= 0.8 * (one_pass - two_passes) > 0
