"""Keeps Python's sockets on this machine."""

import ipaddress
import socket
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# To learn its own address, this module of Omni connects to a public one, whatever VLLM_HOST_IP says.
_PROBING_MODULE = "vllm_omni.engine.stage_engine_core_client"


def _is_local(host: str | bytes | None) -> bool:
    name = host.decode() if isinstance(host, bytes) else host
    try:
        return name in (None, "localhost") or ipaddress.ip_address(str(name)).is_loopback
    except ValueError:
        return False


def refuse_others(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        handle, address = arguments
        host = address[0] if address and handle.family in (socket.AF_INET, socket.AF_INET6) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not _is_local(host):
        print(f"vllm_on_cpu refused {event} for {host!r}", file=sys.stderr)  # Callers may swallow the error.
        raise PermissionError(f"This environment stays on loopback, and {host!r} is not on it.")


class _WithoutProbe(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        client = module.StageEngineCoreClientBase
        assert hasattr(client, "_detect_local_ip")
        client._detect_local_ip = staticmethod(lambda: "127.0.0.1")


class _Finder:
    """Patches on import: importing Omni here would cost every process half a minute."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _PROBING_MODULE else None
        if spec:
            spec.loader = _WithoutProbe(name, str(spec.origin))
        return spec


def confine() -> None:
    sys.meta_path.insert(0, _Finder())
    sys.addaudithook(refuse_others)
