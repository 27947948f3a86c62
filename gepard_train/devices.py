"""Which device to compute on, and in what precision."""

import ctypes
import gc
import platform
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gepard_train import console
from gepard_train.errors import GepardError, first_line, require
from gepard_train.settings import Precision

CPU = torch.device("cpu")
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The first cards whose tensor cores multiply in each.
_FP16_CAPABILITY = (7, 0)
_BF16_CAPABILITY = (8, 0)
# The first cards that torch's builds for CUDA 12.6 have no kernels for, and that those for CUDA 13 have some for.
_PAST_CUDA_12_6, _FIRST_OF_CUDA_13 = (10, 0), (7, 5)
_MOST_PARAMETERS_FOR_A_CPU = 100_000_000


class Gpus(NamedTuple):
    usable: list[torch.device]
    # Why a GPU that the machine has is not among them, and what to do about it.
    fault: str | None = None


def _nvidia_smi(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False).stdout


def _versions(pattern: str, text: str) -> list[tuple[int, int]]:
    return [(int(major), int(minor)) for major, minor in re.findall(pattern + r"(\d+)\.(\d+)", text)]


def _drivers_cuda() -> tuple[int, int] | None:
    return max(_versions(r"CUDA[\w ]* Version: *", _nvidia_smi()), default=None)


def _how_to_get_a_fitting_torch() -> str:
    """A build runs on any driver of its own major release of CUDA, or a later one, and only on some cards."""
    driver = _drivers_cuda() or (12, 0)
    if driver < (12, 0):
        return f"No torch that we support runs on CUDA {driver[0]}. Update NVIDIA's driver to release 525 or later."
    cards = _versions("", _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")) or [_FIRST_OF_CUDA_13]
    if driver >= (13, 0) and min(cards) >= _FIRST_OF_CUDA_13:
        build = "cu130"
    else:
        build = "cu128" if max(cards) >= _PAST_CUDA_12_6 else "cu126"
    # Forcing the installation instead would also replace torch's dependencies, some of which we pin.
    index = f"https://download.pytorch.org/whl/{build}"
    return f'For one that fits, run `pip uninstall -y torch && pip install "torch>=2.9" --index-url {index}`.'


def _why_cuda_does_not_start() -> str:
    driver, needed = _drivers_cuda(), torch.version.cuda or "0"
    if driver and driver[0] >= int(needed.partition(".")[0]):
        return "The driver is new enough for this torch, so restart the machine, or give the container its GPU."
    offered = f", and the driver has {driver[0]}.{driver[1]}" if driver else ""
    return f"This torch needs CUDA {needed}{offered}. {_how_to_get_a_fitting_torch()}"


def _lacks_kernels(number: int) -> bool:
    """A build of torch runs on no card older than the oldest that it was compiled for."""
    major, minor = torch.cuda.get_device_capability(number)
    built_for = [int("".join(filter(str.isdigit, name))) for name in torch.cuda.get_arch_list()]
    return torch.version.hip is None and 10 * major + minor < min(built_for, default=0)


@cache
def gpus() -> Gpus:
    """The one place that decides which devices are usable. Apple's MPS is not used."""
    return _find_gpus()


def _find_gpus() -> Gpus:
    if not torch.backends.cuda.is_built():
        has_a_card = "GPU " in _nvidia_smi("-L")
        return Gpus([], f"This torch is built for CPUs. {_how_to_get_a_fitting_torch()}" if has_a_card else None)
    # The count comes from the driver's own tool, which lists a card also when CUDA cannot start on it.
    if not (count := torch.cuda.device_count()):
        return Gpus([])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            reason = first_line(Warning(said[0].message)) if said else "no reason was given"
            return Gpus([], f"CUDA does not start ({reason}). {_why_cuda_does_not_start()}")
        old = [number for number in range(count) if _lacks_kernels(number)]
    usable = [torch.device("cuda", number) for number in range(count) if number not in old]
    if not old:
        return Gpus(usable)
    name = torch.cuda.get_device_name(old[0])
    return Gpus(usable, f"This torch has no kernels for the {name}. {_how_to_get_a_fitting_torch()}")


def choose_device(name: str = "auto", key: str = "device") -> torch.device:
    """`auto` is the first usable GPU. A machine with none gets the CPU, with a warning if its GPU is only unusable."""
    if name == "cpu":
        return CPU
    usable, fault = gpus()
    if name == "auto":
        if fault and not usable:
            console.say_once(f"Warning: this machine's GPU cannot be used, so the CPU is, far more slowly. {fault}")
        return usable[0] if usable else CPU
    try:
        device = torch.device(name)
    except RuntimeError:
        raise GepardError(f"{key}={name} is not a device. Use auto, cpu, cuda or cuda:N.") from None
    require(device.type != "mps", f"{key}={name}: Apple's GPUs are not supported. Use {key}=cpu.")
    found = [one for one in usable if one.type == device.type and device.index in (None, one.index)]
    require(found or device.type == "cpu", f"{key}={name}, but {fault or 'torch sees no such GPU.'} Or use {key}=cpu.")
    return found[0] if found else CPU


def check_fast_enough(name: str, parameters: int, way_past: str) -> None:
    """A large model does not fall back on the CPU by itself, on a machine whose GPU needs only mending."""
    if name == "auto" and parameters > _MOST_PARAMETERS_FOR_A_CPU:
        usable, fault = gpus()
        require(
            usable or not fault,
            f"This machine's GPU cannot be used, and a CPU is too slow for this model. {fault} To use the CPU anyway, "
            f"add {way_past}.",
        )


def compute_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    """With `auto`, a half precision only where the hardware has it: emulated, it is slower than fp32."""
    if precision != "auto":
        return PRECISIONS[precision]
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        if capability >= _BF16_CAPABILITY:
            return torch.bfloat16
        return torch.float16 if capability >= _FP16_CAPABILITY else torch.float32
    return torch.bfloat16 if device.type == "cpu" and _cpu_has_bf16() else torch.float32


def _cpu_has_bf16() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # Before torch 2.11.
        return bool(torch.cpu._is_avx512_bf16_supported())  # type: ignore[attr-defined,unused-ignore]
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def uses_bf16(device: torch.device, precision: Precision = "auto") -> bool:
    return compute_dtype(device, precision) == torch.bfloat16


def without_fp16(dtype: torch.dtype) -> torch.dtype:
    """For speaking. Training takes a step again after an overflow in fp16, but an utterance would be lost."""
    return torch.float32 if dtype == torch.float16 else dtype


def autocast(device: torch.device, dtype: torch.dtype, keeps_casts: bool = True) -> torch.autocast:
    is_half = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_half else torch.bfloat16, is_half, keeps_casts)


def described(device: torch.device, dtype: torch.dtype) -> str:
    name = f"{device.type} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
    return f"{name} in {next(label for label, one in PRECISIONS.items() if one == dtype)}"


def announce(what: str, device: torch.device, dtype: torch.dtype) -> None:
    console.say_once(f"{what} runs on {described(device, dtype)}.")


def halve_frozen_matrices(module: nn.Module, dtype: torch.dtype = torch.bfloat16) -> None:
    """Under autocast to `dtype` that changes no result, and saves their cast in every pass."""
    for linear in module.modules():
        if isinstance(linear, nn.Linear) and not linear.weight.requires_grad:
            linear.to(dtype)


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A blocking copy would wait for all the work that the GPU has queued, and so may one from unpinned memory."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and a CPU's next pass then faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mapped_blocks = -1, -4
        ctypes.CDLL(None).mallopt(most_mapped_blocks, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS and the CPU's allocator say so in a plain RuntimeError."""
    signs = ("allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def memory_errors(fix: str, resumes: bool = True) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        ending = ": it resumes." if resumes else "."
        raise GepardError(f"The device ran out of memory. {fix}, and give the command again{ending}") from error


def release_memory() -> None:
    """Models hold cycles, and after `keep_freed_memory` what they leave would stay with this process."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
