"""For tests only. A .pth file runs `prepare` in every process of the environment, vLLM's own children included."""

import os
import sys
from functools import cache
from types import ModuleType

from vllm_on_cpu import loopback

_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


@cache  # A virtual environment reads its .pth files twice.
def prepare() -> None:
    if sys.orig_argv[1:3] == ["-m", "pip"]:  # `python -m pip` may still reach its index.
        return
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # It registers torchvision's compiled operators, which do not load beside a CPU build of torch.
    sys.modules["torchvision._meta_registrations"] = ModuleType("_meta_registrations")
    loopback.confine()


def omni_platform_name() -> str:
    return "vllm_on_cpu.omni_platform.CpuOmniPlatform"
