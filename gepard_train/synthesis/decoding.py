"""The one decode loop. Requests join as others finish, and the host waits for the device once in several frames."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from gepard_train import fsq
from gepard_train.devices import autocast, to_device
from gepard_train.errors import require
from gepard_train.model.adapters import adapted
from gepard_train.model.gepard import Gepard, Logits
from gepard_train.model.sequence import continuation
from gepard_train.prompt import prompt_ids
from gepard_train.synthesis.cache import Cache, Places, Prefills, paged_attention
from gepard_train.synthesis.graphs import Graphs
from gepard_train.synthesis.next_frames import Choice, Limits, choices, choose, limits
from gepard_train.synthesis.request import Branch, Request

# A row that has stopped runs on until the host looks. A CPU has nothing to wait for, and so looks at every frame.
GPU_FRAMES_A_WAIT = 6
# At full size these take 235 MB. Within them the cache never moves, so no graph has to be captured again.
_LEAST_GPU_PAGES = 512
_LEAST_CPU_PAGES = 32


class DecodeLoop:
    def __init__(self, model: Gepard, batch_size: int, dtype: torch.dtype = torch.float32) -> None:
        self._model = model
        self._batch_size = batch_size
        self._dtype = dtype
        self._is_on_cpu = model.device.type == "cpu"
        self._cache = Cache(_LEAST_CPU_PAGES if self._is_on_cpu else _LEAST_GPU_PAGES)
        self._prefills = Prefills(model)
        self._graphs = Graphs(model.device)
        self._graphed_store = self._cache.store
        self._branches: list[Branch] = []  # In the order of the cache's rows.
        self._waiting: deque[Request] = deque()

    @property
    def _running(self) -> list[Request]:
        return [branch.request for branch in self._branches if branch.has_text]

    @property
    def has_newcomers(self) -> bool:
        return bool(self._waiting)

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
    def step(self, is_hurried: bool = False) -> list[Request]:
        """Gives every request some more frames, or its stop, and returns them all. The finished ones have left.

        In a hurry, and on a CPU, that is one frame. A request that joins also gets the one after its prompt.
        """
        if not len(self):
            return []
        device, staying = self._model.device, len(self._branches)
        # A graph would go on reading a cast that autocast had kept, after that was freed.
        with autocast(device, self._dtype, keeps_casts=not self._graphs.is_on):
            firsts = self._admit() if self._waiting else torch.zeros(0, fsq.CHANNELS + 1, device=device)
            later = self._advance(staying, firsts, 1 if is_hurried or self._is_on_cpu else GPU_FRAMES_A_WAIT)
        outcomes = torch.cat([firsts, *later]).cpu().numpy()
        require(
            np.isfinite(outcomes).all(),
            "The model's outputs are not numbers, so its weights are broken. Use an earlier checkpoint.",
        )
        _take(self._branches[staying:], outcomes[: len(firsts)])
        for outcome in np.split(outcomes[len(firsts) :], len(later)):
            _take(self._branches, outcome)
        stepped = self._running
        self._drop(lambda one: one.request.is_finished or not (one.has_text or one.request.wants_guidance))
        return stepped

    def _admit(self) -> Tensor:
        """Returns the first frames of the rows that join, as `choose` gives them."""
        joining = []
        while self._waiting:
            request = self._waiting.popleft()
            joining += [Branch(request, True)] + [Branch(request, False)] * request.wants_guidance
        textless = prompt_ids([], self._model.config.special_tokens)
        prompts = [branch.request.prompt if branch.has_text else textless for branch in joining]
        prefixes = [branch.request.prefix for branch in joining]
        adapters = [branch.request.adapter for branch in joining]
        pasts, codes, stops, _ = zip(*self._prefills(prompts, prefixes, adapters), strict=True)
        self._cache.add(pasts)
        self._branches += joining
        device, count = self._model.device, len(joining)
        (choice,) = choices(joining, count, [0] * count, 1, device)
        return choose(Logits(torch.stack(codes), torch.stack(stops)), choice, limits(joining, count, device))

    def _rounded(self, count: int) -> int:
        """Each new shape costs a GPU a graph, and a CPU in bf16 a set of compiled kernels."""
        if self._graphs.is_on:
            return 1 << (count - 1).bit_length()
        if self._is_on_cpu and self._dtype != torch.float32:
            return count + -count % (1 << max(count.bit_length() - 4, 0))
        return count

    def _advance(self, staying: int, firsts: Tensor, frames: int) -> list[Tensor]:
        """The first `staying` rows go on from their last frames, and the others from `firsts`."""
        branches, device = self._branches, self._model.device
        rows = self._rounded(len(branches))
        made = [max(len(branch.request.frames), 1) for branch in branches]
        frames = min(frames, max(1, *(one.request.max_frames - n for one, n in zip(branches, made, strict=True))))
        known = np.zeros((rows, fsq.CHANNELS), np.int64)
        for row, branch in enumerate(branches[:staying]):
            known[row] = branch.request.frames[-1]
        last = to_device(known, device)
        last[staying : len(branches)] = firsts[:, :-1]
        if limit := limits(branches, rows, device):
            limit.recent[:, -1] = last

        least = _LEAST_GPU_PAGES // 8 if self._graphs.is_on else 1
        places = self._cache.extend(frames, rows, lambda pages: self._rounded(max(pages, least)))
        if self._graphed_store is not self._cache.store:
            self._graphs.forget()
            self._graphed_store = self._cache.store
        adapters = [branch.request.adapter for branch in branches]
        outcomes = []
        with adapted(self._model, adapters, [1] * len(branches)):
            for place, choice in zip(places, choices(branches, rows, made, frames, device), strict=True):
                inputs = (last, place, choice, limit)
                # Which rows have which adapter changes from step to step, and a graph cannot follow that.
                outcome = self._frame(*inputs) if any(adapters) else self._graphs(self._frame, *inputs)
                outcomes.append(outcome[: len(branches)])
                last = outcome[:, :-1].long()
                limit = limit and limit.after(last)
        return outcomes

    def _frame(self, last: Tensor, places: Places, choice: Choice, limit: Limits | None) -> Tensor:
        """One frame for every row. Its shapes follow those of its arguments, and it never waits for the device."""
        attend = paged_attention(self._cache.store, places)
        return choose(self._model.decoder(continuation(last, places.positions), None, attend), choice, limit)

    def _drop(self, is_done: Callable[[Branch], bool]) -> None:
        kept = [row for row, branch in enumerate(self._branches) if not is_done(branch)]
        if len(kept) < len(self._branches):
            self._cache.keep(kept)
            self._branches = [self._branches[row] for row in kept]


def _take(branches: list[Branch], outcomes: np.ndarray) -> None:
    for (request, has_text), frame, stop in zip(
        branches, outcomes[:, :-1].astype(np.uint8), outcomes[:, -1], strict=True
    ):
        if has_text and not request.is_finished:
            if request.frames and stop > request.sampling.stop_logit:
                request.stopped = True
            else:
                request.frames.append(frame)
