"""What a launcher's variables mean, and what is refused before a run starts."""

import os
import shutil
from pathlib import Path

import pytest
from editing import ABSENT, set_key
from helpers import refusal

from gepard_train.model.sources import find_checkpoint
from gepard_train.training import launch
from gepard_train.training.config import TrainerConfig

SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": "1"}
SRUN |= {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


def test_jobs_that_start_their_own_ranks_refuse_srun(environment):
    environment |= SRUN
    assert "starts its own ranks" in refusal("run", recipe="demo")
    del environment["RANK"]
    assert "Only dpo-train runs under a launcher" in refusal("dpo", checkpoint="builtin")


def test_a_shell_from_srun_waits_for_no_other_task(environment):
    environment |= SRUN | {"SLURM_PTY_PORT": "1"}
    assert not launch.is_under_launcher() and "RANK" not in environment


@pytest.mark.parametrize(("devices", "expected"), [(2, [2]), (None, ["here"])])
def test_a_world_of_one_does_not_overrule_the_devices_asked_for(environment, monkeypatch, devices, expected):
    environment |= {"RANK": "0", "WORLD_SIZE": "1"}
    started = []
    monkeypatch.setattr(launch, "_spawn", lambda work, count: started.append(count))
    launch.on_every_rank(TrainerConfig.model_construct(devices=devices), started.append, "here")
    assert started == expected


def test_a_rank_that_cannot_fit_is_refused_first():
    message = refusal("finetune", {"lora.rank": 100_000_000}, corpus="absent", checkpoint="absent")
    assert "lora.rank" in message and "4096" in message


def test_a_missing_rotary_factor_is_mentioned_once(pretrained, capsys):
    shutil.copytree(pretrained / "final", "old")
    assert find_checkpoint("old").config.backbone["partial_rotary_factor"] == 1 and not capsys.readouterr().err
    for key in ("partial_rotary_factor", "rope_parameters.partial_rotary_factor"):
        set_key(Path("old/config.json"), key, ABSENT)
    for key in ("partial_rotary_factor", "backbone_config"):  # With these, the two configs would disagree.
        set_key(Path("old/gepard_config.json"), key, ABSENT)
    assert {find_checkpoint("old").config.backbone["partial_rotary_factor"] for _ in range(2)} == {0.25}
    assert capsys.readouterr().err.count("has no partial_rotary_factor") == 1
