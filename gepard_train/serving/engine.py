"""What the server asks of an engine, and the one that is our own decode loop."""

from typing import Protocol

import torch

from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.request import Request


class Engine(Protocol):
    """Turns requests into frames. Only `check` may be called from another thread than the scheduler's."""

    def __len__(self) -> int:
        """The requests that it holds."""

    def check(self, sampling: Sampling) -> None:
        """Raises GepardError for settings that it cannot honour."""

    def has_room(self, request: Request) -> bool: ...

    def add(self, request: Request) -> None: ...

    def cancel(self, request: Request) -> None:
        """Frees all that it holds for the request. One that has left is ignored."""

    def step(self) -> list[Request]:
        """Appends to requests' `frames`, or sets `stopped`, and returns those requests. Finished ones leave."""

    def reset(self) -> None:
        """Drops every request, after a fault. Raises if it cannot go on."""

    def close(self) -> None:
        """Ends any processes of its own."""


class TorchEngine:
    def __init__(self, voice: Synthesiser) -> None:
        self._voice = voice
        self.reset()

    def __len__(self) -> int:
        return len(self._loop)

    def check(self, sampling: Sampling) -> None:
        """The decode loop honours them all."""

    def has_room(self, request: Request) -> bool:
        return True

    def add(self, request: Request) -> None:
        self._loop.add(request)

    @torch.inference_mode()
    def cancel(self, request: Request) -> None:
        self._loop.cancel(request)

    @torch.inference_mode()  # It takes a tenth off a small model's step.
    def step(self) -> list[Request]:
        return self._loop.step(is_hurried=self._loop.has_newcomers)  # Their first audio must not wait for more frames.

    def reset(self) -> None:
        self._loop = self._voice.decode_loop()

    def close(self) -> None:
        """It has none."""
