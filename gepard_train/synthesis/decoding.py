"""The one decode loop. Requests join as others finish, and a guided one has a second row while guidance lasts."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gepard_train.errors import require
from gepard_train.model.frames import by_channel
from gepard_train.model.gepard import Gepard, Logits
from gepard_train.model.sequence import Row, continuation, pack
from gepard_train.prompt import prompt_ids
from gepard_train.synthesis.cache import Cache
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.sampling import sample_frame


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    prefix: Tensor  # [K, width]
    sampling: Sampling
    max_frames: int
    rng: np.random.Generator
    frames: list[np.ndarray] = field(default_factory=list)
    stopped: bool = False  # False at the end means that it reached its cap.

    @property
    def is_finished(self) -> bool:
        return self.stopped or len(self.frames) >= self.max_frames

    @property
    def wants_guidance(self) -> bool:
        return self.sampling.is_guided and len(self.frames) < self.sampling.cfg_frames

    @property
    def codes(self) -> np.ndarray:
        return np.stack(self.frames)


@dataclass(frozen=True)
class _Branch:
    request: Request
    has_text: bool


class DecodeLoop:
    def __init__(self, model: Gepard, batch_size: int, bf16: bool = False) -> None:
        self._model, self._batch_size, self._bf16 = model, batch_size, bf16
        self._cache = Cache()
        self._branches: list[_Branch] = []  # In the order of the cache's rows.
        self._waiting: deque[Request] = deque()

    @property
    def _running(self) -> list[Request]:
        return [branch.request for branch in self._branches if branch.has_text]

    def __len__(self) -> int:
        """Requests that are running, or will join at the next step."""
        return len(self._running) + len(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Frees its rows at once. A request that has already left is ignored."""
        if request in self._waiting:
            self._waiting.remove(request)
        self._drop(lambda branch: branch.request is request)

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request as it finishes, and reads `requests` only as room comes free."""
        upcoming = iter(requests)
        while True:
            while len(self) < self._batch_size and (request := next(upcoming, None)):
                self.add(request)
            if not len(self):
                return
            yield from (request for request in self.step() if request.is_finished)

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Gives every request one more frame, or its stop, and returns them all. The finished ones have left."""
        if not len(self):
            return []
        with torch.autocast(self._model.device.type, torch.bfloat16, enabled=self._bf16):
            parts = ([self._advance()] if self._branches else []) + ([self._admit()] if self._waiting else [])
        codes, stop = (torch.cat(tensors).cpu() for tensors in zip(*parts, strict=True))
        require(
            codes.isfinite().all() and stop.isfinite().all(),
            "The model's outputs are not numbers, so its weights are broken. Use an earlier checkpoint.",
        )
        self._choose(by_channel(codes).numpy(), stop.numpy())
        stepped = self._running
        self._drop(lambda one: one.request.is_finished or not (one.has_text or one.request.wants_guidance))
        return stepped

    def _advance(self) -> Logits:
        device = self._model.device
        last = np.stack([branch.request.frames[-1] for branch in self._branches])
        positions, attend = self._cache.extend(device)
        return self._model.decoder(continuation(torch.from_numpy(last).to(device).long(), positions), None, attend)

    def _admit(self) -> Logits:
        config, joining = self._model.config, []
        while self._waiting:
            request = self._waiting.popleft()
            joining += [_Branch(request, True)] + [_Branch(request, False)] * request.wants_guidance
        textless = prompt_ids([], config.special_tokens)
        rows = [Row(branch.request.prompt if branch.has_text else textless) for branch in joining]
        packed = pack(rows, config.slots, self._model.device)
        prefixes = torch.stack([branch.request.prefix for branch in joining])
        self._branches += joining
        return self._model.decoder(packed, prefixes, self._cache.prefill(packed.lengths, self._model.device))

    def _choose(self, logits: np.ndarray, stop_logits: np.ndarray) -> None:
        textless = {branch.request: row for row, branch in enumerate(self._branches) if not branch.has_text}
        for row, branch in enumerate(self._branches):
            request = branch.request
            if not branch.has_text:
                continue
            if request.frames and stop_logits[row] > 0:
                request.stopped = True
                continue
            scores = logits[row]
            if request in textless:
                exists = np.isfinite(scores)
                plain = np.where(exists, logits[textless[request]], 0)
                guided = plain + np.float32(request.sampling.cfg_scale) * (np.where(exists, scores, 0) - plain)
                scores = np.where(exists, guided, -np.inf)
            request.frames.append(sample_frame(scores, request.sampling, request.frames, request.rng))

    def _drop(self, is_done: Callable[[_Branch], bool]) -> None:
        for row in reversed(range(len(self._branches))):
            if is_done(self._branches[row]):
                self._cache.remove(row)
                self._branches[row] = self._branches[-1]
                self._branches.pop()
