"""Does `recipe=voice` beat cloning on a real person, with no key set? No setting was chosen on the verdict's texts."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, kathleen, refusal, report

import gepard_train
from gepard_train.scoring.comparisons import paired_interval
from gepard_train.pipeline.recipes import planned_stages
from gepard_train.pipeline.registry import find_stage
from gepard_train.text.wer import word_errors

pytestmark = pytest.mark.acceptance


def test_the_built_in_model_is_understood(out):
    keys = {"edges": "none", "short": "none", "judges": {"quality": False}}
    wer = gepard_train.evaluate("builtin", out=out / "builtin", **keys).figures["wer"]
    print(f"WER {wer:.1%}")
    assert wer <= 0.2


@pytest.mark.parametrize(("minutes", "most_rise"), [(60, 0.03), (8, 0.06)])
def test_a_fine_tune_is_closer_to_her_voice_than_cloning_and_no_harder_to_understand(speech, out, minutes, most_rise):
    source = speech / "kathleen" if minutes == 60 else kathleen(speech, out / "8-minutes.csv", minutes)
    clips = {"candidate": [], "baseline": []}
    for seed in (0, 1):
        job = out / f"{minutes}-minutes-{seed}"
        result = gepard_train.run(
            "voice", source=source, checkpoint="builtin", out=job, finetune={"trainer.seed": seed}
        )
        assert result.figures["handed_over"] == "fine-tune"
        for clip in json.loads((job / "eval/results.json").read_text())["clips"]:
            if clip["check"] == "general text":
                clips[clip["system"]].append(clip)
    texts = [clip["text"] for clip in clips["candidate"]]
    counted = ([word_errors(clip["text"], clip["heard"]) for clip in own] for own in clips.values())
    ours, theirs = (np.array([(min(one), one.words) for one in own], float) for own in counted)
    low, high = paired_interval(ours, theirs, texts)
    similarities = [np.mean([clip["similarity"] or 0 for clip in own]) for own in clips.values()]
    wers = [side[:, 0].sum() / side[:, 1].sum() for side in (ours, theirs)]
    print(
        f"{minutes} minutes, fine-tune and cloning: similarity {similarities}, WER {wers} ({low:+.3f} to {high:+.3f})"
    )
    assert len(set(texts)) == 400 and similarities[0] - similarities[1] >= 0.05 and high < most_rise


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
    cli("run", keys, out="job", stop_after="corpus")
    stages = {one.name: one for one in planned_stages("voice", {"source": "in", "checkpoint": "builtin", "out": "job"})}
    rate = find_stage("finetune").resolve(stages["finetune"].config).trainer.learning_rate
    assert "diverged" in refusal("run", keys | {"finetune.trainer.learning_rate": 100 * rate}, out="job")
    assert not Path("job/final").exists()
