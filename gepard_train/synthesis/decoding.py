"""The one decode loop. Requests join as others finish, and a guided one has a second row while guidance lasts."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gepard_train.devices import to_device
from gepard_train.errors import require
from gepard_train.model.adapters import Adapter, adapted
from gepard_train.model.frames import by_channel
from gepard_train.model.gepard import Gepard, Logits
from gepard_train.model.sequence import continuation
from gepard_train.prompt import prompt_ids
from gepard_train.synthesis.cache import Cache
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.prefills import Prefills
from gepard_train.synthesis.sampling import sample_frames


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    prefix: Tensor  # [K, width]
    sampling: Sampling
    max_frames: int
    rng: np.random.Generator
    frames: list[np.ndarray] = field(default_factory=list)
    stopped: bool = False  # False at the end means that it reached its cap.
    adapter: Adapter | None = None  # A fine-tune of the loop's model, for this request alone.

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
        self._cache, self._prefills = Cache(), Prefills(model)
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
        self._choose(codes.numpy(), stop.numpy())
        stepped = self._running
        self._drop(lambda one: one.request.is_finished or not (one.has_text or one.request.wants_guidance))
        return stepped

    def _advance(self) -> Logits:
        last = np.stack([branch.request.frames[-1] for branch in self._branches])
        positions, attend = self._cache.extend()
        packed = continuation(to_device(last, self._model.device).long(), positions)
        with adapted(self._model, [branch.request.adapter for branch in self._branches], packed.lengths):
            return self._model.decoder(packed, None, attend)

    def _admit(self) -> Logits:
        joining = []
        while self._waiting:
            request = self._waiting.popleft()
            joining += [_Branch(request, True)] + [_Branch(request, False)] * request.wants_guidance
        textless = prompt_ids([], self._model.config.special_tokens)
        prompts = [branch.request.prompt if branch.has_text else textless for branch in joining]
        prefixes = [branch.request.prefix for branch in joining]
        adapters = [branch.request.adapter for branch in joining]
        pasts, codes, stops, _ = zip(*self._prefills(prompts, prefixes, adapters), strict=True)
        self._cache.add(pasts)
        self._branches += joining
        return Logits(torch.stack(codes), torch.stack(stops))

    def _choose(self, logits: np.ndarray, stop_logits: np.ndarray) -> None:
        rows: dict[Request, int] = {}
        for row, branch in enumerate(self._branches):
            if branch.has_text and branch.request.frames and stop_logits[row] > branch.request.sampling.stop_logit:
                branch.request.stopped = True
            elif branch.has_text:
                rows[branch.request] = row
        textless = {b.request: row for row, b in enumerate(self._branches) if not b.has_text and b.request in rows}
        if textless:
            guided, plain = [rows[request] for request in textless], logits[list(textless.values())]
            scales = np.array([[request.sampling.cfg_scale] for request in textless], np.float32)
            logits[guided] = plain + scales * (logits[guided] - plain)
        if rows:
            scores = by_channel(torch.from_numpy(logits[list(rows.values())])).numpy()
            frames = sample_frames(scores, [(request.sampling, request.frames, request.rng) for request in rows])
            for request, frame in zip(rows, frames, strict=True):
                request.frames.append(frame)

    def _drop(self, is_done: Callable[[_Branch], bool]) -> None:
        for row in reversed(range(len(self._branches))):
            if is_done(self._branches[row]):
                self._cache.remove(row)
                self._branches[row] = self._branches[-1]
                self._branches.pop()
