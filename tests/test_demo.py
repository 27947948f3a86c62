import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, metrics, need
from pyarrow import parquet

from gepard_train.commands.recipes import planned_stages
from gepard_train.demo import phrases
from gepard_train.demo.recordings import dpo_prompts, texts_to_record

SHORTENED = [
    "corpus.limit=300", "pretrain.trainer.steps=30", "recordings.clips=6", "recordings.prompts=10",
    "finetune.trainer.steps=3", "dpo.sample.voices_per_text=1", "dpo.trainer.steps=2", "samples.limit=2",
    "eval.limit=1", "eval.repeats=1", "eval.sampling.max_frames=20", "eval.judges.recogniser=openai/whisper-tiny",
    # So short a run says no words, and a pair can only come from gates that are set by length.
    "dpo.pairs.max_wer=99", "dpo.reward.nothing_heard=0", "dpo.pairs.min_gap=0",
]  # fmt: skip


def test_held_out_sentences_are_in_nothing_that_the_demo_trains_on():
    shipped = ROOT / "data/demo/pretrain.parquet"
    table = parquet.read_table(shipped, columns=["text", "speaker"])
    trained = set(table["text"].to_pylist()).union(dpo_prompts(400), *(texts_to_record(400, voice) for voice in (0, 1)))
    test, development = set(phrases.held_out_test()), set(phrases.held_out_development())
    fragments = {text.lower() for part in ("test", "development") for text in phrases.fragments(part)}
    assert len(fragments) == 80 and not fragments & {text.lower() for text in trained}
    assert len(test) == len(development) == 80 and not test & development and not (test | development) & trained
    assert shipped.stat().st_size < 5e6 and len(set(table["speaker"].to_pylist())) == 2


def test_the_demos_figure_does_not_come_from_dpos_judge():
    stages = {stage.name: stage.config for stage in planned_stages("demo", {})}
    assert stages["samples"].recogniser == "openai/whisper-base" != stages["dpo"].judges.recogniser
    assert (stages["samples"].sentences, stages["samples"].limit) == ("test", None)


@pytest.mark.full
def test_a_shortened_demo_runs_from_the_built_wheel(tmp_path):
    need("piper"), need("build")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--target",
            "site",
            *tmp_path.glob("*.whl"),
        ],
        check=True,
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = subprocess.check_output(
        [sys.executable, "-c", "import gepard_train; print(gepard_train.__file__)"], env=environment, text=True
    )
    assert where.startswith(str(tmp_path))
    done = subprocess.run(
        ["site/bin/gepard-train", "run", "recipe=demo", *SHORTENED], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "WER" in done.stdout and "Warning" not in done.stderr, done.stderr
    demo = Path("runs/demo")
    assert (
        len(metrics(demo / "dpo")) == 2
        and (demo / "samples/reference.wav").is_file()
        and (demo / "samples/001.txt").is_file()
        and done.stdout.endswith(f"{demo / 'eval/report.html'}.\n")
    )
    lineage = json.loads((demo / "final/training_metadata.json").read_text())["lineage"]
    assert [entry["stage"] for entry in lineage] == ["pretrain", "sft", "dpo"]
