"""Real FSDP2 on gloo ranks. `make test-gpu` makes the same checks over NCCL."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    ACCELERATOR,
    COMMAND,
    MICRO,
    arguments,
    cli,
    largest_difference,
    make_corpus,
    metrics,
    missing,
    refusal,
    start,
    tokenised_rows,
    wait_for,
)
from safetensors.torch import load_file

# The published rate, and a budget that gives each number of ranks another number of passes.
KEYS = MICRO | {"trainer.steps": 6, "trainer.learning_rate": 9e-4, "trainer.save_every": 3, "trainer.frame_budget": 100}
FULL = pytest.mark.full


@pytest.fixture(autouse=True)
def _enough_gpus(request):
    needed = 4 if "four" in request.node.name or "torchrun" in request.node.name else 2
    if ACCELERATOR == "cuda" and (torch.cuda.device_count() < needed or "slurm" in request.node.name):
        pytest.skip(f"needs {needed} GPUs, or as many machines")


def assert_same_run(first, second):
    assert largest_difference(first, second) < 1e-5
    for one, other in zip(metrics(Path(first)), metrics(Path(second)), strict=True):
        for name in {
            "loss",
            "validation_loss",
            "contrast_loss",
            "gradient_norm",
            "gradient_norm/voice",
            "frames",
        } & set(one):
            assert other[name] == pytest.approx(one[name], rel=1e-4, abs=1e-7), name


def resumable_copy(run, to):
    return shutil.copytree(run, to, ignore=shutil.ignore_patterns("final", "adapter", "checkpoint-6"))


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone") / "run"
    cli("pretrain", KEYS | {"trainer.frame_budget": 8_192}, corpus=corpus, out=run)
    assert metrics(run)[-1]["contrast_loss"] > 0
    return run


def test_two_ranks_equal_one_and_each_holds_half(corpus, alone):
    cli("pretrain", KEYS | {"trainer.devices": 2, "trainer.previews": 1}, corpus=corpus, out="run")
    assert_same_run(alone, "run")
    for shard in (load_file(f"run/checkpoint-6/shard-0000{rank}.safetensors") for rank in (0, 1)):
        assert shard["weights/decoder.backbone.embed_tokens.weight"].shape == (192, 32)
        assert shard["exp_avg/voice.ref_compressor.input_proj.weight"].shape == (16, 32)
    assert Path("run/previews/step-6-0.wav").is_file()
    cli("pretrain", KEYS, corpus=corpus, out=resumable_copy("run", "on-one"))
    assert_same_run(alone, "on-one")


@FULL
def test_four_ranks_equal_one_and_resume_on_two_and_on_one(corpus, alone):
    cli("pretrain", KEYS | {"trainer.devices": 4, "trainer.activation_checkpointing": True}, corpus=corpus, out="run")
    assert_same_run(alone, "run")
    for devices in (2, 1):
        cli("pretrain", KEYS | {"trainer.devices": devices}, corpus=corpus, out=resumable_copy("run", f"on-{devices}"))
        assert_same_run(alone, f"on-{devices}")


def run_together(launches):
    """A launcher's store listens on every interface, so it runs in a network namespace that has only loopback."""
    isolated = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        missing("network namespaces are not available")
    script = Path(__file__).with_name("on_loopback.py")
    subprocess.run([*isolated, sys.executable, script, json.dumps(list(launches))], check=True)


@FULL
def test_two_torchrun_nodes_with_hybrid_sharding_equal_one_rank(corpus, alone):
    keys = arguments("pretrain", KEYS | {"trainer.shard_size": 2}, corpus=corpus, out="run")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--master-port=29500"]
    run_together(([*torchrun, *meeting, f"--node-rank={node}", "-m", "gepard_train", *keys], {}) for node in (0, 1))
    assert_same_run(alone, "run")
    assert len(list(Path("run/checkpoint-6").glob("shard-*"))) == 2


@FULL
def test_slurm_tasks_equal_one_rank(corpus, alone):
    job = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_LOCALID": "0",
        "OMP_NUM_THREADS": "1",
    }
    job |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}
    command = [*COMMAND, *arguments("pretrain", KEYS, corpus=corpus, out="run")]
    run_together((command, job | {"SLURM_PROCID": task, "SLURM_NODEID": task}) for task in "01")
    assert_same_run(alone, "run")


@FULL
def test_accelerate_launch_equals_one_rank(corpus, alone):
    # Its --multi_gpu launcher is the one that starts several processes without MPI, and it runs on CPUs too.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", "-m", "gepard_train"]
    run_together([([*launch, *arguments("pretrain", KEYS, corpus=corpus, out="run")], {})])
    assert_same_run(alone, "run")


@FULL
def test_seven_uneven_clips_on_two_ranks_with_lora(pretrained, tmp_path):
    corpus = make_corpus(tmp_path / "seven", tokenised_rows(7, speakers=2))
    keys = {
        "trainer.epochs": 2,
        "trainer.batch_size": 2,
        "lora.dropout": 0,
        "trainer.precision": "fp32",
        "trainer.accelerator": ACCELERATOR,
    }
    for devices in (1, 2):
        cli("finetune", keys | {"trainer.devices": devices}, checkpoint=pretrained, corpus=corpus, out=f"on-{devices}")
    assert_same_run("on-1", "on-2")
    frames = sum(row["encoded_len"] for row in tokenised_rows(7, speakers=2))
    assert sum(line["frames"] for line in metrics(Path("on-2"))) == 2 * frames


@FULL
def test_sharded_bf16_follows_fp32(corpus, alone):
    cli("pretrain", KEYS | {"trainer.devices": 2, "trainer.precision": "bf16"}, corpus=corpus, out="run")
    assert 0 < abs(metrics(Path("run"))[-1]["loss"] / metrics(alone)[-1]["loss"] - 1) < 0.01


@FULL
@pytest.mark.parametrize("event", ["a rank is killed", "the parent is killed", "SIGTERM"])
def test_ending_a_sharded_run(corpus, event):
    keys = KEYS | {
        "trainer.devices": 2,
        "trainer.steps": 100_000,
        "trainer.save_every": 100_000,
        "corpus": corpus,
        "out": "run",
    }
    running = start("pretrain", keys)
    try:
        wait_for(lambda: Path("run/metrics.jsonl").is_file() and Path("run/metrics.jsonl").stat().st_size, running)
        assert "Another process" in refusal("pretrain", keys)
        ranks = [child for child in psutil.Process(running.pid).children() if "spawn_main" in " ".join(child.cmdline())]
        victim = ranks[1] if event == "a rank is killed" else running
        victim.send_signal(signal.SIGTERM if event == "SIGTERM" else signal.SIGKILL)
        said = running.communicate(timeout=60)[1]  # The ranks hold its stderr, so this waits for them too.
    finally:
        running.kill()
    assert running.returncode != 0 and len(ranks) == 2
    if event == "SIGTERM":
        assert (
            "Stopped at step" in said and "Traceback" not in said and list(Path("run").glob("checkpoint-*/state.json"))
        )
    elif event == "a rank is killed":
        assert "Rank 1 ended with status -9" in said


@FULL
def test_muon_on_two_ranks_equals_one(corpus):
    for devices in (1, 2):
        cli(
            "pretrain",
            KEYS | {"trainer.optimiser": "muon", "trainer.devices": devices},
            corpus=corpus,
            out=f"on-{devices}",
        )
    assert_same_run("on-1", "on-2")
