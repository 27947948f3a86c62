"""The product as a user installs it: from a wheel or a git URL, into a new environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import ROOT, metrics, need, succeed

SHORTENED = [
    "corpus.limit=300", "pretrain.trainer.steps=30", "recordings.clips=6", "recordings.prompts=6",
    "finetune.trainer.steps=3", "dpo.sample.voices_per_text=1", "dpo.trainer.steps=2", "samples.limit=2",
    "eval.limit=1", "eval.repeats=1", "eval.sampling.max_frames=20", "eval.judges.recogniser=openai/whisper-tiny",
    # So short a run says no words, and a pair can only come from gates that are set by length.
    "dpo.pairs.max_wer=99", "dpo.reward.nothing_heard=0", "dpo.pairs.min_gap=0",
]  # fmt: skip


def wheel():
    need("build")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT], check=True)
    return next(Path("dist").glob("*.whl")).resolve().as_uri()


def git_url():
    """Of the working tree as it is, committed or not."""
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), os.fsdecode(listed).split("\0")):
        Path("repo", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("repo", name))
    for step in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm copy"):
        subprocess.run(["git", *step.split()], cwd="repo", check=True)
    return f"git+file://localhost{Path('repo').resolve()}"


def install(origin, borrow):
    """With `borrow`, the dependencies come from this environment, which saves minutes and gigabytes."""
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    pip = ["env/bin/python", "-m", "pip", "install", "--quiet", f"gepard-train[demo] @ {origin}"]
    if borrow:
        (site,) = Path("env/lib").glob("*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [
            *pip,
            *(
                ["--no-deps", "--no-build-isolation", "--ignore-installed"]
                if borrow
                else ["-c", ROOT / "constraints.txt"]
            ),
        ],
        check=True,
    )
    script = "import gepard_train.errors as e; print(e.__file__); print(e.missing_extra('nemo', 'why'))"
    where, advice = succeed("env/bin/python", "-c", script).splitlines()
    assert Path(where).resolve().is_relative_to(Path("env").resolve()) and f'"gepard-train[nemo] @ {origin}' in advice
    return Path("env/bin/gepard-train")


@pytest.mark.parametrize(
    "borrow", [pytest.param(True, marks=pytest.mark.full), pytest.param(False, marks=pytest.mark.acceptance)]
)
@pytest.mark.parametrize("origin", [wheel, git_url])
def test_a_shortened_demo_runs_from_an_installed_copy(origin, borrow):
    need("piper")
    output, demo = succeed(install(origin(), borrow), "run", "recipe=demo", *SHORTENED), Path("runs/demo")
    assert "WER" in output and output.endswith(f"{demo / 'eval/report.html'}.\n") and len(metrics(demo / "dpo")) == 2
    assert (demo / "samples/reference.wav").is_file() and (demo / "samples/001.txt").is_file()
    lineage = json.loads((demo / "final/training_metadata.json").read_text())["lineage"]
    assert [entry["stage"] for entry in lineage] == ["pretrain", "sft", "dpo"]
