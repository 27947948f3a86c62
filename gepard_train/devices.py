"""Which device to compute on, and in what precision."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from gepard_train.errors import GepardError, require
from gepard_train.settings import Precision


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise GepardError(f"device={name} is not a device. Use auto, cpu, cuda or cuda:N.") from None
    present = device.type == "cpu" or (device.type == "cuda" and (device.index or 0) < torch.cuda.device_count())
    require(present, f"device={name} was asked for, but torch sees no such GPU. Use device=cpu.")
    return device


def uses_bf16(device: torch.device, precision: Precision = "auto") -> bool:
    """With `auto`, only where the hardware has it: emulated bf16 is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def halve_frozen_matrices(module: nn.Module) -> None:
    """Holds them in bf16. Under autocast that changes no result, and saves their cast in every pass."""
    for linear in module.modules():
        if isinstance(linear, nn.Linear) and not linear.weight.requires_grad:
            linear.to(torch.bfloat16)


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A blocking copy would wait for all the work that the GPU has queued."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and a CPU's next pass then faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mapped_blocks = -1, -4
        ctypes.CDLL(None).mallopt(most_mapped_blocks, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


@contextmanager
def memory_errors(fix: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise GepardError(f"The device ran out of memory. {fix}, and give the command again: it resumes.") from error


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
