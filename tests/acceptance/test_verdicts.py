"""`eval` with real judges, on the demo's model and on damaged copies of it."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import altered, cli, make_corpus, tokenised_row, with_noise, without_stopping

from gepard_train.corpus.store import Corpus

pytestmark = pytest.mark.acceptance


def hurried(model, corpus, folder):
    """Fine-tuned on its own recordings with every third frame left out."""
    stored, rows = Corpus(corpus), []
    for row, (text, speaker) in enumerate(stored.columns("text", "speaker")):
        codes = stored.codes(row)
        rows.append(tokenised_row(text, codes[np.arange(len(codes)) % 3 != 2], speaker))
    trainer = {"steps": 150, "batch_size": 16, "learning_rate": 1e-3, "precision": "fp32", "previews": 0}
    keys = {f"trainer.{key}": value for key, value in trainer.items()} | {"data.code_jitter": 0.5}
    cli("finetune", keys, checkpoint=model, corpus=make_corpus(folder / "hurried", rows), out="fast")
    return "fast"


@pytest.mark.parametrize(
    ("damage", "measure"),
    [("none", None), ("stop head", "clips that never stop"), ("noise", "WER"), ("pace", "speaking rate")],
)
def test_the_verdict(demo_run, damage, measure, tmp_path):
    model, recordings = demo_run / "finetune/final", demo_run / "recordings"
    candidate = {
        "none": lambda: model,
        "stop head": lambda: altered(model, "candidate", without_stopping),
        "noise": lambda: altered(model, "candidate", with_noise(0.5)),
        "pace": lambda: hurried(model, demo_run / "recordings-corpus", tmp_path),
    }[damage]()
    keys = {"texts": recordings / "held-out.txt", "voices": recordings / "references", "limit": 20, "players": 0}
    keys |= {"general": "none", "edges": "none", "short": "none", "sampling.max_frames": 130, "judges.quality": False}
    keys |= {"judges.recogniser": "openai/whisper-tiny", "judges.speaker": "resemblyzer"}
    cli("eval", keys, checkpoint=candidate, baseline=model, out="eval")
    results = json.loads(Path("eval/results.json").read_text())
    worse = {one["measure"] for one in results["comparisons"] if one["outcome"] == "worse"}
    assert (
        (results["outcome"] == "worse" and measure in worse) if measure else results["outcome"] == "no clear difference"
    )
