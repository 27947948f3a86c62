"""What a user's GPU would meet, as far as it can be shown without one."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    MICRO,
    ROOT,
    altered,
    cli,
    largest_difference,
    metrics,
    missing,
    refusal,
    tokenised_rows,
    write_parquet,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import gepard_train
from gepard_train import console, cores, devices
from gepard_train.methods import supervised
from gepard_train.model import attention
from gepard_train.model.loading import load_to_speak
from gepard_train.model.sources import find_checkpoint
from gepard_train.synthesis import graphs
from gepard_train.synthesis.cache import PAGE, Cache
from gepard_train.training import launch
from gepard_train.training.config import TrainerConfig
from gepard_train.training.optimiser import LossScaling

KEYS = MICRO | {"trainer.steps": 4, "trainer.save_every": 2, "model.compressor.dropout": 0}


@pytest.fixture
def machine(monkeypatch):
    """Makes torch report cards of these capabilities."""

    monkeypatch.setattr(devices, "_nvidia_smi", lambda *_: "")

    def install(*capabilities, starts=True):
        def is_available():
            if not starts:
                warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
            return starts

        monkeypatch.setattr("torch.backends.cuda.is_built", lambda: True)
        monkeypatch.setattr("torch.cuda.device_count", lambda: len(capabilities))
        monkeypatch.setattr("torch.cuda.is_available", is_available)
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda one: capabilities[getattr(one, "index", one)])
        monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "card")
        monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_90"])
        devices.gpus.cache_clear()
        console.say_once.cache_clear()

    yield install
    devices.gpus.cache_clear()


@pytest.mark.parametrize(("card", "starts", "said"), [((9, 0), False, "too old"), ((6, 1), True, "no kernels")])
def test_a_gpu_that_cannot_be_used_is_named_with_its_fix(machine, card, starts, said, capsys):
    machine(card, starts=starts)
    assert devices.choose_device() == devices.CPU and said in capsys.readouterr().err
    with pytest.raises(gepard_train.GepardError, match=said):
        devices.choose_device("cuda")
    with pytest.raises(gepard_train.GepardError, match="Apple"):
        devices.choose_device("mps")


def test_a_large_model_does_not_train_on_the_cpu_unasked_beside_an_unusable_gpu(machine, corpus, monkeypatch):
    machine((9, 0), starts=False)
    monkeypatch.setattr("gepard_train.devices._MOST_PARAMETERS_FOR_A_CPU", 1)
    said = refusal("pretrain", MICRO | {"trainer.steps": 1, "trainer.accelerator": "auto"}, corpus=corpus, out="run")
    assert "pip install" in said and "trainer.accelerator=cpu" in said


@pytest.mark.parametrize(("command", "keys"), [("speak", {"text": "Yes."}), ("doctor", {}), ("serve", {"port": 0})])
def test_nor_does_it_speak_there(machine, monkeypatch, command, keys):
    machine((9, 0), starts=False)
    monkeypatch.setattr("gepard_train.devices._MOST_PARAMETERS_FOR_A_CPU", 1)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    said = refusal(command, keys, checkpoint="builtin")
    assert "pip install" in said and "add device=cpu" in said


@pytest.mark.parametrize(
    ("driver", "card", "advice"),
    [
        ("11.8", "7.5", "Update NVIDIA's driver"),
        ("12.2", "7.5", "whl/cu126"),
        ("12.8", "12.0", "whl/cu128"),
        ("13.0", "9.0", "restart the machine"),
    ],
)
def test_the_install_command_fits_the_driver_and_the_card(machine, monkeypatch, driver, card, advice):
    banner = f"| NVIDIA-SMI 535.104.05    Driver Version: 535.104.05    CUDA Version: {driver}     |"
    monkeypatch.setattr(devices, "_nvidia_smi", lambda *arguments: f"{card}\n" if arguments else banner)
    monkeypatch.setattr("torch.version.cuda", "13.2")
    machine((9, 0), starts=False)
    assert advice in devices.gpus().fault and ("pip install" in devices.gpus().fault) == ("whl" in advice)


def test_a_gpu_without_flash_attention_gets_keys_for_every_head(monkeypatch):
    class OnAGpu(torch.Tensor):
        is_cpu = False

    def kernel(query, key, value, **options):
        assert not options.get("enable_gqa") and key.shape == value.shape == query.shape
        return plain(query, key, value, **options)

    plain, inputs = torch.nn.functional.scaled_dot_product_attention, [torch.randn(1, n, 9, 4) for n in (8, 2, 2)]
    expected = attention.one_by_one([4, 5], *inputs)
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", kernel)
    found = attention.one_by_one([4, 5], *(tensor.as_subclass(OnAGpu) for tensor in inputs))
    torch.testing.assert_close(found.as_subclass(torch.Tensor), expected)


def test_graphs_are_captured_on_one_stream_and_a_failure_leaves_it(monkeypatch):
    """torch's own `graph` runs here, over stand-ins for the streams."""
    current, captured_on = ["main"], []

    class Switch:
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.earlier, current[0] = current[0], self.stream

        def __exit__(self, *_):
            current[0] = self.earlier

    class Graph:
        def capture_begin(self, *_, **__):
            captured_on.append(current[0])

        def capture_end(self):
            if len(captured_on) == 3:
                raise RuntimeError("operation failed due to a previous error during capture")

    stand_ins = {"Stream": lambda *_: object(), "stream": Switch, "current_stream": lambda _: current[0]}
    stand_ins |= {"CUDAGraph": Graph, "device": nullcontext, "synchronize": lambda: None, "empty_cache": lambda: None}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(graphs, "_capture_stream", cache(graphs._capture_stream.__wrapped__))
    for _ in range(2):
        graphs.capture(lambda: torch.zeros(1), torch.device("cuda", 0), None)
    with pytest.raises(RuntimeError, match="during capture"):
        graphs.capture(lambda: torch.zeros(1), torch.device("cuda", 0), None)
    assert len(set(captured_on)) == 1 and "main" not in captured_on and current == ["main"]


def test_each_card_gets_the_precision_that_it_has(machine):
    machine((6, 1), (7, 5), (9, 0))
    assert devices.choose_device() == torch.device("cuda", 1)
    assert [devices.compute_dtype(one) for one in devices.gpus().usable] == [torch.float16, torch.bfloat16]


@pytest.mark.parametrize(
    ("environment", "given", "is_small", "ranks"),
    [
        ({}, None, False, 4),
        ({}, None, True, 1),
        ({}, 2, True, 2),
        ({"RANK": "0", "WORLD_SIZE": "1"}, 2, False, 2),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}, None, False, 4),
    ],
)
def test_how_many_ranks_start(machine, monkeypatch, environment, given, is_small, ranks):
    machine(*[(9, 0)] * 4)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    started = []
    monkeypatch.setattr(launch, "_spawn", lambda _, count: started.append(count))
    assert not launch.is_under_launcher()
    launch.on_every_rank(TrainerConfig.model_construct(devices=given), started.append, 1, is_small=is_small)
    assert started == [ranks]


@pytest.mark.parametrize(
    ("files", "usable"),
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_threads_follow_a_containers_quota(files, usable, monkeypatch):
    Path("cpu").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUP", Path())
    monkeypatch.setattr(cores, "_visible_cores", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    cores.set_thread_defaults()
    assert int(os.environ.get("OMP_NUM_THREADS", 64)) == usable


@pytest.mark.parametrize(("name", "brief"), [("GOMP_SPINCOUNT", 3000), ("OPENBLAS_THREAD_TIMEOUT", 16)])
def test_threads_spin_briefly_unless_the_user_says_otherwise(name, brief, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    cores.set_thread_defaults()
    assert int(os.environ[name]) == brief
    os.environ[name] = "29"
    cores.set_thread_defaults()
    assert os.environ[name] == "29"


def test_fp16_follows_fp32_survives_an_overflow_and_resumes_exactly(corpus, monkeypatch):
    monkeypatch.setattr(LossScaling.__init__, "__defaults__", (2.0**22, 0))
    monkeypatch.setattr("gepard_train.training.optimiser._STEPS_TO_DOUBLE", 2)
    keys = KEYS | {"corpus": corpus, "trainer.precision": "fp16"}
    cli("pretrain", keys, out="half")
    cli("pretrain", KEYS, corpus=corpus, out="whole")
    for half, whole in zip(metrics(Path("half")), metrics(Path("whole")), strict=True):
        assert half["gradient_norm"] == pytest.approx(whole["gradient_norm"], rel=0.02)
        assert 1 < half["loss_scale"] < 2**22 and not half["skipped"]
    shutil.copytree("half", "resumed", ignore=shutil.ignore_patterns("final", "checkpoint-4"))
    cli("pretrain", keys, out="resumed")
    assert largest_difference("half", "resumed") == 0
    assert metrics(Path("half"))[-1]["loss_scale"] == metrics(Path("resumed"))[-1]["loss_scale"]


def test_running_out_of_memory_lowers_the_pass_with_the_same_result(corpus, monkeypatch, capsys):
    keys = KEYS | {"corpus": corpus, "trainer.steps": 2, "trainer.batch_size": 48}
    cli("pretrain", keys, out="roomy")
    original, room = supervised.Supervised.micro_batches, [300]

    def within_room(self, step):
        for part in original(self, step):
            yield part  # Its gradients are in the model by now, and must not be counted twice.
            if part.frames > room[0]:
                raise torch.OutOfMemoryError

    monkeypatch.setattr(supervised.Supervised, "micro_batches", within_room)
    cli("pretrain", keys, out="tight")
    assert (
        "goes on with trainer.frame_budget=" in capsys.readouterr().err and largest_difference("roomy", "tight") < 1e-5
    )
    room[0] = 0
    assert "trainer.batch_size" in refusal("pretrain", keys, out="hopeless")


def test_sizes_that_make_no_sense_are_named(pretrained, corpus, capsys):
    keys = {"checkpoint": pretrained, "corpus": corpus, "trainer.steps": 1, "trainer.previews": 0}
    assert "lora.rank" in refusal("finetune", keys | {"lora.rank": 100_000_000}, out="huge")
    cli("finetune", keys | {"trainer.batch_size": 999}, out="run")
    said = capsys.readouterr().err
    assert "every step takes them all" in said and "0.0 GB" not in said


def test_a_dry_run_counts_the_real_steps_and_keeps_nothing(pretrained, corpus):
    keys = {"checkpoint": pretrained, "trainer": {"steps": 10_000, "previews": 0, "batch_size": 1}, "dry_run": True}
    result = gepard_train.finetune(corpus, out="runs/tuned", listen=False, **keys)
    figures = result.figures
    assert figures["steps"] == 10_000 and figures["seconds"] > 9_900 * figures["seconds_a_step"] > 0
    assert figures["memory_bytes"] > 1e8 and figures["disk_bytes"] > 0 and not list(Path().iterdir())
    assert all(f"  {name}:" in result.summary for name in ("Time", "Disk", "Memory", "Downloads"))


def test_a_recipes_dry_run_keeps_only_the_corpus():
    Path("mine.yaml").write_text(
        "stages:\n"
        "  corpus: {command: dataset, source: rows.parquet, codec: builtin, out: job/corpus}\n"
        "  pretrain: {command: pretrain, corpus: job/corpus, out: job/pretrain}\n"
        "  export: {command: merge, checkpoint: job/pretrain/final, out: job/final}\n"
    )
    write_parquet(Path("rows.parquet"), tokenised_rows(12))
    result = gepard_train.run("mine.yaml", dry_run=True, pretrain=KEYS)
    assert "Training (pretrain) would take" in result.summary and "Not timed: export" in result.summary
    assert [path.name for path in Path("job").iterdir() if path.is_dir()] == ["corpus"]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 300), st.integers(0, 5)), min_size=1, max_size=12))
def test_the_cache_keeps_each_rows_keys_in_room_that_follows_the_positions_in_use(turns):
    cache, marks = Cache(1), []
    for mark, (length, frames, leaving) in enumerate(turns, 1):
        cache.add([torch.full((1, 2, 1, length, 1), float(mark))])
        marks.append(mark)
        cache.extend(frames, len(marks), lambda pages: pages)
        staying = [row for row in range(len(marks)) if row != leaving] or [0]
        cache.keep(staying)
        marks = [marks[row] for row in staying]
        place, *_ = cache.extend(1, len(marks), lambda pages: pages)
        firsts = place.starts == 0
        assert cache.store[0, 0, : len(firsts)][firsts][:, 0, 0, 0].tolist() == [marks[n] for n in place.owners[firsts]]
        assert cache.store.shape[2] < 4 * (1 + np.ceil(np.array(cache.lengths) / PAGE).sum())


@pytest.mark.full
def test_every_stage_runs_on_a_stand_in_for_a_gpu():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", Path("inner").resolve()]
    done = subprocess.run([*command, ROOT / "tests/stand_in_checks.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout[-8_000:]


def gpu_check(python, *more):
    done = subprocess.run([python, *more[:1], ROOT / "scripts/gpu_check", *more[1:]], capture_output=True, text=True)
    return done, json.loads(Path("runs/gpu-check.json").read_text())["checks"]


def test_gpu_check_names_the_packages_that_it_lacks():
    done, checks = gpu_check(sys.executable, "-S", "--only", "device", "golden")
    assert done.returncode == 1 and [one["reason"] for one in checks.values()] == ["it needs the package tqdm"] * 2


@pytest.mark.full
def test_gpu_check_runs_shrunk_on_the_oldest_versions_that_we_allow():
    python = ROOT / ".venv-lowest/bin/python"
    if not python.is_file():
        missing(f"{python} is not there; make test-full builds it")
    # The others take minutes, and test_fast_paths.py covers what they call.
    names = "device golden attention half_precision decoding resuming resuming_in_fp16 nanocodec first_audio two_gpus"
    done, checks = gpu_check(python, "-u", "--small", "--seconds", "1500", "--only", *names.split(), "benchmark_lora")
    skipped = {name for name, one in checks.items() if one["outcome"] == "skipped"}
    assert done.returncode == 0 and skipped <= {"attention", "nanocodec", "two_gpus"}, done.stdout
    assert checks["device"]["figures"]["torch"].startswith("2.9.0")


@pytest.mark.full
def test_gpu_check_carries_on_past_a_failure(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done, checks = gpu_check(sys.executable, "-u", "--only", "device", "decoding", "nanocodec")
    assert done.returncode == 1 and [one["outcome"] for one in checks.values()] == ["failed", "skipped", "passed"]


def test_a_run_in_fp16_speaks_in_fp32(pretrained, corpus):
    """A T4 trains in fp16, in which this model's outputs overflow though its weights are sound."""

    def louder(tensors):
        tensors["stop_head.weight"] *= 1e6

    loud, fp16 = find_checkpoint(altered(pretrained, "loud", louder)), torch.float16
    voice = gepard_train.Synthesiser(load_to_speak(loud, devices.CPU, fp16), dtype=fp16)
    plain = gepard_train.load(loud.folder, "cpu")
    assert torch.equal(*(one.generate("one two.", seed=0, max_frames=8).codes for one in (voice, plain)))
    keys = {"trainer.steps": 1, "trainer.precision": "fp16", "trainer.previews": 1}
    cli("finetune", keys, checkpoint=pretrained, corpus=corpus, out="run")


def test_an_adapter_is_not_rounded_away_when_it_speaks_on_a_gpu(pretrained, corpus, monkeypatch):
    cli("finetune", {"trainer.steps": 1, "trainer.previews": 0}, checkpoint=pretrained, corpus=corpus, out="run")
    monkeypatch.setattr("gepard_train.synthesis.api.speaking_dtype", lambda *_: torch.bfloat16)
    assert gepard_train.load("run/adapter", "cpu").dtype == torch.float32
    assert gepard_train.load("run/final", "cpu").dtype == torch.bfloat16
