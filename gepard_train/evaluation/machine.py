"""What this machine can do, and the fix for what it cannot. It imports torch only to look at the devices."""

import os
import platform
import shutil
import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import gepard_train
from gepard_train import hub
from gepard_train.cores import usable_cores
from gepard_train.errors import GepardError, first_line, import_extra, install_command

# The modules that jobs import. Finding a package does not show that it imports beside the others that are installed.
EXTRAS = {
    "nemo": (("nemo.collections.tts.models",), "NanoCodec, and so the published models"),
    "eval": (("speechmos.dnsmos", "librosa.filters"), "DNSMOS and Resemblyzer"),
    "serve": (("fastapi", "uvicorn"), "the server"),
    "vllm": (("vllm",), "serve engine=vllm"),
    "demo": (("piper",), "the demo's recordings"),
    "studio": (("gradio",), "the studio"),
    "tensorboard": (("tensorboard",), "logging to TensorBoard"),
    "wandb": (("wandb",), "Weights & Biases"),
}
_PACKAGES = ("torch", "transformers", "tokenizers", "peft", "lightning", "nemo_toolkit", "numpy", "numba", "numba-cuda")
_TIMEOUT_SECONDS = 10


class Finding(NamedTuple):
    text: str
    fix: str | None = None  # Only a fault has one.
    figures: Mapping[str, Any] = MappingProxyType({})
    is_checked: bool = True

    @property
    def outcome(self) -> str:
        return "failed" if self.fix else "passed" if self.is_checked else "not checked"

    def __str__(self) -> str:
        mark = "NO" if self.fix else "ok" if self.is_checked else "--"
        return f"  {mark}  {self.text}" + (f"\n      {self.fix}" if self.fix else "")


def devices() -> Iterator[Finding]:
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


def _import_fault(extra: str, modules: tuple[str, ...]) -> str | None:
    for module in modules:
        if not find_spec(module.partition(".")[0]):
            return f"If you need it, {install_command(extra)}"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                import_extra(module, extra)
        except GepardError as error:
            return str(error)
    return None


def extras() -> Iterator[Finding]:
    for extra, (modules, purpose) in EXTRAS.items():
        yield Finding(f"{extra}: {purpose}", _import_fault(extra, modules))


def disk(folder: Path, purpose: str, needed: int, key: str) -> Finding:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(nearest).free / 1e9
    fix = None if free >= needed else f"About {needed} GB are needed. Free some, or set {key}."
    if not os.access(nearest, os.W_OK):
        fix = f"It cannot be written to. Change its permissions, or set {key}."
    return Finding(f"{folder}, for {purpose}: {free:,.0f} GB free", fix)


def hub_model(name: str) -> Finding:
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


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def description() -> dict[str, Any]:
    """For a report that leaves the machine, so it names neither the host nor its user."""
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {"gepard-train": gepard_train.__version__} | {name: _version(name) for name in _PACKAGES},
        "devices": [finding.text for finding in devices()],
    }
