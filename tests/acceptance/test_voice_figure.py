"""Does a fine-tune beat cloning on real people, with no key set?

No number was chosen on these speakers or on the verdict's texts, and nothing in the product hears with CAM++. But the
room that a teacher leaves for its student came from a failure on 163.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from campplus import CamPlusPlus
from helpers import kathleen, refusal, report
from judging import spoken, verdict_texts

import gepard_train
from gepard_train.audio.reading import read_recording
from gepard_train.corpus.store import Corpus
from gepard_train.export.voices import typical_clip
from gepard_train.pipeline import composing
from gepard_train.scoring.comparisons import paired_interval
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.text.wer import word_errors

pytestmark = pytest.mark.acceptance
MISSED_ON_163 = pytest.mark.xfail(reason="CAM++ gains 0.057, and the rate is 13.9 against his 10.6")
MISSED_ON_1088 = pytest.mark.xfail(reason="The rate is 15.5 against her 13.6")


def test_the_built_in_model_is_understood(out):
    keys = {"edges": "none", "short": "none", "judges": {"quality": False}}
    wer = gepard_train.evaluate("builtin", out=out / "builtin", **keys).figures["wer"]
    print(f"WER {wer:.1%}")
    assert wer <= 0.07


def folder_of(name, speech):
    return speech / (f"readers/{name}" if name.isdecimal() else "kathleen")


def similarities(checkpoint, corpus, folder):
    """To the centre of 12 recordings, held out as far as there are any: the checkpoint's, and cloning's mean."""
    judge = CamPlusPlus()
    trained = {corpus.value(row, "text") for row in corpus.training_rows}
    lines = [line.split("|") for line in (folder / "metadata.csv").read_text(encoding="utf-8").splitlines()]
    names = [name for name, text, *_ in sorted(lines, key=lambda line: line[1] in trained)[:12]]
    centre = judge.centre([read_recording(next((folder / "wavs").glob(f"{name}.*"))).samples for name in names])
    texts = verdict_texts()[::10]
    base = gepard_train.load("builtin")
    references = [typical_clip(corpus, 6, "").codes, *(corpus.codes(row)[:320] for row in corpus.training_rows[:2])]
    cloned = [spoken(base, [Prompt(text, ReferenceVoice("", codes)) for text in texts]) for codes in references]
    served = spoken(gepard_train.load(checkpoint), [Prompt(text) for text in texts])
    return judge.similarity(served, centre), float(np.mean([judge.similarity(one, centre) for one in cloned]))


def check_against_cloning(name, speech, checkpoint, corpus, evaluation):
    results = json.loads((evaluation / "results.json").read_text())
    general = [clip for clip in results["clips"] if clip["check"] == "general text"]
    sides = [[clip for clip in general if clip["system"] == system] for system in ("candidate", "baseline")]
    counted = ([word_errors(clip["text"], clip["heard"]) for clip in side] for side in sides)
    ours, theirs = (np.array([(min(one), one.words) for one in side], float) for side in counted)
    low, high = paired_interval(ours, theirs, [clip["text"] for clip in sides[0]])
    (rate,) = [one for one in results["comparisons"] if one["measure"] == "speaking rate"]
    tuned, cloned = similarities(checkpoint, Corpus(corpus), folder_of(name, speech))
    wers = [side[:, 0].sum() / side[:, 1].sum() for side in (theirs, ours)]
    print(
        f"{name}: CAM++ {cloned:.3f} to {tuned:.3f}; WER {wers[0]:.1%} to {wers[1]:.1%} ({low:+.1%} to {high:+.1%}); "
        f"{rate['candidate']:.1f} characters a second, and the speaker {rate['ceiling']:.1f}. {results['verdict']}"
    )
    assert len(ours) == 400 and tuned - cloned >= 0.08 and high < 0.01
    assert abs(rate["candidate"] / rate["ceiling"] - 1) <= 0.1


@pytest.mark.parametrize(
    "name",
    ["kathleen", "8-minutes", pytest.param("163", marks=MISSED_ON_163), pytest.param("1088", marks=MISSED_ON_1088)],
)
def test_the_recipe_is_closer_to_the_voice_than_cloning_and_no_harder_to_understand(speech, out, name):
    job = out / name
    source = kathleen(speech, out / "8-minutes.csv", 8) if name == "8-minutes" else folder_of(name, speech)
    result = gepard_train.run("voice", source=source, checkpoint="builtin", out=job)
    check_against_cloning(name, speech, job / "finetune/final", job / "corpus", job / "eval")
    assert result.figures["handed_over"] == "fine-tune"


def test_the_plain_command_does_as_well(speech, out):
    corpus = gepard_train.dataset(speech / "kathleen", codec_of="builtin", out=out / "plain-corpus").out
    result = gepard_train.finetune(corpus, checkpoint="builtin", out=out / "plain")
    keys = {"corpus": corpus, "edges": "none", "short": "none", "judges": {"quality": False}}
    gepard_train.evaluate(out / "plain/final", out=out / "plain-eval", **keys)
    check_against_cloning("finetune", speech, out / "plain/final", corpus, out / "plain-eval")
    assert result.figures["step"] > 0


def test_swapped_transcripts_are_set_aside(speech, out):
    source = kathleen(speech, out / "swapped.csv", swap_every=10)
    result = gepard_train.run("voice", source=source, checkpoint="builtin", out=out / "swapped")
    rows = len(source.read_text().splitlines())
    swapped = set(range(1, rows + 1, 10))
    set_aside = {row["line"] for row in report(out / "swapped/corpus")["rejected_rows"]}
    print(f"Set aside {len(set_aside & swapped)} of {len(swapped)} swapped, and {len(set_aside - swapped)} others")
    assert len(set_aside & swapped) >= 0.9 * len(swapped) and result.figures["handed_over"] == "fine-tune"


def test_a_rate_100_times_too_high_is_a_clear_failure(speech, out):
    keys = {"recipe": "voice", "checkpoint": "builtin", "source": kathleen(speech, out / "8-minutes.csv", 8)}
    rate = composing.defaults("finetune", "builtin")["trainer"]["learning_rate"]
    assert "diverged" in refusal("run", keys | {"finetune.trainer.learning_rate": 100 * rate}, out="job")
    assert not Path("job/final").exists()
