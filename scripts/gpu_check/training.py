"""Resuming, memory, sharding, compiling and speed."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from bench.contest import contest
from safetensors.torch import load_file

import gepard_train
from gepard_train.devices import choose_device, gpus, release_memory
from gepard_train.model.lora import WEIGHTS_FILE
from gepard_train.training.dry_run import peak_gpu_memory
from gepard_train.training.metrics import read_metrics
from gpu_check.material import relative_error, workload
from gpu_check.runner import Setting, Skipped


def _finetune(setting: Setting, name: str, **keys: Any) -> Path:
    """Three steps of LoRA, with the defaults that a voice gets."""
    work = workload(setting)
    trainer = {"steps": 3, "save_every": 2, "log_every": 1, "previews": 0, "devices": 1, "min_steps": None}
    trainer |= {"batch_size": 2} if setting.is_small else {}
    out = setting.folder / name
    # Dropout draws other masks on another rank, and when compiled.
    adapter = {"dropout": 0} if keys.keys() & {"devices", "compile"} else {}
    gepard_train.finetune(
        work.folder / "corpus",
        checkpoint=work.checkpoint,
        out=out,
        lora=adapter,
        listen=False,
        trainer=trainer | {"validation_size": 4} | keys,
    )
    shutil.rmtree(out / "final")
    return out


def _learnt(run: Path) -> torch.Tensor:
    """The adapters' halves that start at zero."""
    tensors = load_file(run / "adapter" / WEIGHTS_FILE)
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if "lora_B" in name])


def _norms(run: Path) -> list[float]:
    return [record["gradient_norm"] for record in read_metrics(run)]


def _resumed(setting: Setting, precision: str) -> dict[str, Any]:
    device = choose_device()
    release_memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    straight = _finetune(setting, f"straight-{precision}", precision=precision)
    peak = peak_gpu_memory(device) / 1e9
    assert all(0 < norm < math.inf for norm in _norms(straight)), f"the gradient norms are {_norms(straight)}"
    name = f"resumed-{precision}"
    shutil.copytree(straight, setting.folder / name, ignore=shutil.ignore_patterns("adapter", "checkpoint-3"))
    error = relative_error(_learnt(_finetune(setting, name, precision=precision)), _learnt(straight))
    # A GPU's kernels do not repeat to the last bit.
    assert error <= (0.05 if device.type == "cuda" else 0), f"the resumed run's update differs by {error:.2g}"
    return {"error": error, "peak_gpu_memory_gb": peak}


def resuming(setting: Setting) -> dict[str, Any]:
    return _resumed(setting, "auto")


def resuming_in_fp16(setting: Setting) -> dict[str, Any]:
    return _resumed(setting, "fp16")


def _against_plain(setting: Setting, name: str, **keys: Any) -> dict[str, Any]:
    plain = setting.folder / "plain"
    if not (plain / "adapter").is_dir():
        _finetune(setting, plain.name, compile="false")
    pairs = zip(_norms(_finetune(setting, name, **keys)), _norms(plain), strict=True)
    error = max(abs(one / other - 1) for one, other in pairs)
    assert error < 0.05, f"gradient norms differ by {error:.2g}"
    return {"error": error}


def two_gpus(setting: Setting) -> dict[str, Any]:
    if len(gpus().usable) < 2:
        raise Skipped("it needs two GPUs")
    return _against_plain(setting, "sharded", devices=2)


def compiling(setting: Setting) -> dict[str, Any]:
    from torch._dynamo.utils import counters

    figures = _against_plain(setting, "compiled", compile="true")
    assert counters["stats"]["unique_graphs"] > 1, "torch.compile does not work here, and so training will not use it"
    return figures


def _benchmark(setting: Setting, task: str) -> dict[str, Any]:
    release_memory()
    found = contest(task, workload(setting), 1 if setting.is_small else 2)
    return {name: found[name] for name in ("ratio", "frames_per_second", "utilisation", "peak_memory_gb")}


def benchmark_lora(setting: Setting) -> dict[str, Any]:
    return _benchmark(setting, "lora")


def benchmark_pretraining(setting: Setting) -> dict[str, Any]:
    return _benchmark(setting, "pretrain")


def benchmark_rollouts(setting: Setting) -> dict[str, Any]:
    return _benchmark(setting, "rollouts")
