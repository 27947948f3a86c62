"""What release 0.1 wrote still opens, resumes and gives the same numbers."""

import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from helpers import cli, column, largest_difference, metrics

import gepard_train
from gepard_train.preference.workspace import Workspace


@pytest.fixture(autouse=True)
def _unpacked(_in_a_scratch_folder):
    with tarfile.open(Path(__file__).with_name("stored") / "0.1.tar.xz") as archive:
        archive.extractall(filter="data")


def test_the_corpus_and_the_checkpoint_open():
    assert column("corpus", "text")[:2] == ["Clip 0.", "Clip 1."]
    assert len(gepard_train.load("pretrain/final").generate("Clip 1.", max_frames=3).audio) >= 1_024


@pytest.mark.parametrize(("command", "run"), [("pretrain", "pretrain"), ("finetune", "finetune"), ("dpo-train", "dpo")])
def test_a_run_resumes_to_the_same_result(command, run):
    stored = shutil.copytree(run, "stored")
    for finished in ("final", "checkpoint-2"):
        shutil.rmtree(Path(run, finished))
    cli(command, config=f"{run}/config.yaml")
    assert metrics(Path(run))[-1]["loss"] == pytest.approx(metrics(Path(stored))[-1]["loss"], rel=1e-4)
    assert largest_difference(f"{run}/final", "stored/final") < 1e-4
    assert yaml.safe_load(Path(run, "config.yaml").read_text())["out"] == run


@pytest.mark.parametrize("run", ["finetune", "dpo"])
def test_an_adapter_merges_to_the_same_weights(run):
    cli("merge", checkpoint=f"{run}/adapter", out="merged")
    assert largest_difference("merged", f"{run}/final") < 1e-6


def test_rollouts_and_scores_give_the_same_pairs():
    stored = Workspace(Path("dpo")).pairs()
    for step in Path("dpo").glob("checkpoint-*"):
        shutil.rmtree(step)
    cli("dpo-pairs", config="dpo/config.yaml")
    again = Workspace(Path("dpo")).pairs()
    assert stored and [pair.chosen_reference for pair in again] == pytest.approx(
        [p.chosen_reference for p in stored], rel=1e-4
    )
