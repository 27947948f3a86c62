"""Which device to compute on, and in what precision."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from gepard_train.errors import GepardError, require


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


def uses_bf16(device: torch.device, precision: Literal["auto", "bf16", "fp32"] = "auto") -> bool:
    """With `auto`, only where the hardware has it: emulated bf16 is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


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
