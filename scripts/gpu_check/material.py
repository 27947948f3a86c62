"""The random model and the corpus that the checks share. They are the benchmark's."""

import shutil

import torch
from bench.workload import Workload

from gepard_train.devices import choose_device, compute_dtype, gpus
from gpu_check.runner import Setting, Skipped

_SMALL = {"width": 32, "heads": 2, "kv_heads": 1, "head_dim": 16, "mlp_width": 64}


def workload(setting: Setting) -> Workload:
    folder = setting.folder / "workload"
    device = choose_device().type
    if setting.is_small:
        model_keys = {f"model.{key}": value for key, value in _SMALL.items()}
        work = Workload(folder, device, 2, 4, 1, clips=60, text_ids=500, model_keys=model_keys)
    elif gpus().usable:
        work = Workload(folder, device, 14, 128, 8, clips=4_000)
    else:
        raise Skipped("there is no usable GPU; --small runs it on a CPU")
    if not (folder / "whole").exists():
        shutil.rmtree(folder, ignore_errors=True)
        work.create()
        (folder / "whole").touch()
    return work


def half_dtype() -> torch.dtype:
    """The one that training takes here, or bf16 where it takes none."""
    dtype = compute_dtype(choose_device())
    return torch.bfloat16 if dtype == torch.float32 else dtype


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found.float().cpu() - expected.float().cpu()).norm() / expected.float().norm().cpu()).item()
