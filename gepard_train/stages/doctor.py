"""What this machine can do, and the fix for what it cannot."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from gepard_train import console, hub
from gepard_train.audio.codecs import NANOCODEC_ID
from gepard_train.cores import usable_cores
from gepard_train.errors import first_line, install_command
from gepard_train.scoring.config import Judges
from gepard_train.settings import Settings
from gepard_train.stages.result import Result

_EXTRAS = {
    "nemo": ("nemo", "NanoCodec, and so the published models"),
    "eval": ("speechmos", "DNSMOS and Resemblyzer"),
    "serve": ("fastapi", "the server"),
    "vllm": ("vllm", "serve engine=vllm"),
    "demo": ("piper", "the demo's recordings"),
    "studio": ("gradio", "the studio"),
    "tensorboard": ("tensorboard", "logging to TensorBoard"),
    "wandb": ("wandb", "Weights & Biases"),
}
_MODELS = [
    "nineninesix/gepard-1.0",
    NANOCODEC_ID,
    Judges().recogniser,
    "distil-whisper/distil-large-v3",
    str(Judges().speaker),
]
# A fine-tune's exports, and the default models.
_GIGABYTES_FOR_RUNS, _GIGABYTES_FOR_MODELS = 10, 6
_TIMEOUT_SECONDS = 10


class Config(Settings):
    out: Path = Path("runs")
    """Where runs will go. Nothing is written."""
    models: list[str] = Field(default_factory=lambda: list(_MODELS))
    """The Hub models to look for. Repeat the key for several."""


class Finding(NamedTuple):
    text: str
    fix: str | None = None


def _devices() -> Iterator[Finding]:
    import torch

    from gepard_train.devices import CPU, compute_dtype, described, gpus

    yield Finding(f"CPU: {usable_cores()} cores, {described(CPU, compute_dtype(CPU))}; torch {torch.__version__}")
    usable, fault = gpus()
    for device in usable:
        free, total = (size / 1e9 for size in torch.cuda.mem_get_info(device))
        text = f"GPU {device.index}: {described(device, compute_dtype(device))}, {free:.0f} of {total:.0f} GB free"
        yield Finding(text, None if free > 8 else "Free its memory, or lower trainer.frame_budget.")
    if fault:
        yield Finding("GPU: one cannot be used", fault)
    elif not usable:
        if os.environ.get("CUDA_VISIBLE_DEVICES") is not None:
            fix = "Check CUDA_VISIBLE_DEVICES, which may be hiding it."
        else:
            fix = "checkpoint=builtin needs none. For the full size, use a machine where `nvidia-smi` shows one."
        yield Finding("GPU: none", fix)


def _extras() -> Iterator[Finding]:
    for extra, (module, purpose) in _EXTRAS.items():
        yield Finding(f"{extra}: {purpose}", None if find_spec(module) else f"If you need it, {install_command(extra)}")


def _disk(folder: Path, purpose: str, needed: int, key: str) -> Finding:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(nearest).free / 1e9
    fix = None if free >= needed else f"About {needed} GB are needed. Free some, or set {key}."
    if not os.access(nearest, os.W_OK):
        fix = f"It cannot be written to. Change its permissions, or set {key}."
    return Finding(f"{folder}, for {purpose}: {free:,.0f} GB free", fix)


def _model(name: str) -> Finding:
    from huggingface_hub import HfApi, constants

    repo, revision = hub.split_revision(name)
    try:
        HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The client raises unrelated types for HTTP and transport faults.
        if any(Path(constants.HF_HUB_CACHE).glob(f"models--{repo.replace('/', '--')}/snapshots/*/*")):
            return Finding(f"{name}: not reachable, but in the cache")
        fix = "Check the network and HF_ENDPOINT, run `hf auth login` if it is private, or give a local copy's path."
        return Finding(f"{name}: not reachable ({first_line(error)[:80]})", fix)
    return Finding(f"{name}: reachable")


def run(config: Config) -> Result:
    from huggingface_hub import constants

    disks = [
        _disk(config.out, "runs", _GIGABYTES_FOR_RUNS, "out="),
        _disk(Path(constants.HF_HUB_CACHE), "downloaded models", _GIGABYTES_FOR_MODELS, "HF_HOME"),
    ]
    with ThreadPoolExecutor() as pool:
        sections = {
            "Devices": _devices(),
            "Extras": _extras(),
            "Disk": disks,
            "Models": pool.map(_model, config.models),
        }
        for title, findings in sections.items():
            console.result(title)
            for text, fix in findings:
                console.result(f"  {'ok' if fix is None else 'NO'}  {text}" + (f"\n      {fix}" if fix else ""))
    return Result(None)
