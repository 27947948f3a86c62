"""A key and value cache in pages. Its size and its cost follow the positions in use, and not the longest row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gepard_train.devices import to_device
from gepard_train.model.adapters import Adapter, adapted
from gepard_train.model.attention import Attend, within_sequences
from gepard_train.model.gepard import Gepard
from gepard_train.model.sequence import Row, pack

PAGE = 16
# Further than any position, so that a page which starts there is hidden.
_NEVER = 2**30
# About 120 MB at full size.
_KEPT_POSITIONS = 4_096


class Recorder:
    """Attention for a prefill of packed prompts, which keeps their keys and values."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = list(lengths)
        self._attend = within_sequences(lengths)
        self._layers: list[Tensor] = []

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._layers.append(torch.cat([key, value]))
        return self._attend(layer, query, key, value)

    def pasts(self) -> list[Tensor]:
        """For each prompt, [layers, 2, kv heads, positions, d]."""
        return [past.clone() for past in torch.stack(self._layers).split(self._lengths, 3)]


class Places(NamedTuple):
    """Where the rows are in the cache, for one frame."""

    positions: Tensor  # [rows]: of the new frame
    pages: Tensor  # [rows]: the page that it goes into
    owners: Tensor  # [pages]: each page's row
    starts: Tensor  # [pages]: the position that it begins at


def paged_attention(store: Tensor, places: Places) -> Attend:
    """Each page meets its row's query where it lies. The pages' parts of a softmax are then summed by row."""
    positions, pages, owners, starts = places
    device = store.device
    offsets = positions % PAGE
    is_hidden = starts[:, None] + torch.arange(PAGE, device=device) > positions.index_select(0, owners)[:, None]
    is_own = owners == torch.arange(len(positions), device=device)[:, None]
    # A product with this sums in a fixed order, which a GPU's scatter would not.
    by_row = is_own.float()

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store[layer][:, pages, :, offsets] = torch.cat([key, value]).permute(2, 0, 1, 3)
        keys, values = store[layer, :, : len(owners)]
        # The heads that share a key head stand where a sequence of queries would, so keys are read once.
        grouped = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)) * query.shape[3] ** -0.5
        with torch.autocast(device.type, enabled=False):
            scores = (grouped.index_select(0, owners) @ keys.mT).float()
            scores = scores.masked_fill(is_hidden[:, None, None], -torch.inf)
            of_pages = scores.amax(-1).flatten(1)
            peaks = of_pages.new_full((len(positions), of_pages.shape[1]), -torch.inf)
            peaks = peaks.scatter_reduce(0, owners[:, None].expand_as(of_pages), of_pages, "amax")
            weights = (scores - peaks.index_select(0, owners).view(*scores.shape[:3], 1)).exp()
            totals = (by_row @ weights.sum(-1).flatten(1)).index_select(0, owners)
            parts = (weights / totals.view(*scores.shape[:3], 1)).to(values.dtype) @ values
            mixed = by_row.to(parts.dtype) @ parts.flatten(1)
        return mixed.view(1, len(positions), query.shape[1], -1)

    return attend


class Cache:
    """The pages in use are always the first, so a step reads a slice and gathers nothing."""

    def __init__(self, least_pages: int) -> None:
        self.lengths: list[int] = []
        self.store = torch.zeros(0, 0, 0, 0, 0, 0)  # [layers, 2, pages, kv heads, PAGE, d]
        self._least_pages = least_pages
        self._tables: list[list[int]] = []  # Each row's pages, in order.
        self._used = 1  # Rows that only fill a batch up write into page 0, and nothing reads it.

    def _resize(self, like: Tensor, pages: int) -> None:
        """To a power of two, and down only when three quarters are free, since each change moves every page."""
        old = self.store
        size = max(1 << (pages - 1).bit_length(), self._least_pages)
        if size > old.shape[2] or 4 * size <= old.shape[2]:
            self.store = like.new_zeros(like.shape[0], 2, size, like.shape[-3], PAGE, like.shape[-1])
            if kept := min(size, old.shape[2]):
                self.store[:, :, :kept] = old[:, :, :kept]

    def _reserve(self, row: int, length: int) -> None:
        missing = -(-length // PAGE) - len(self._tables[row])
        self._tables[row] += range(self._used, self._used + missing)
        self._used += max(missing, 0)

    def add(self, pasts: Sequence[Tensor]) -> None:
        """A row for each, as `Recorder` gives them."""
        first = self._used
        for past in pasts:
            self.lengths.append(past.shape[3])
            self._tables.append([])
            self._reserve(-1, past.shape[3])
        self._resize(pasts[0], self._used)
        filled = torch.cat([F.pad(past, (0, 0, 0, -past.shape[3] % PAGE)) for past in pasts], 3)
        self.store[:, :, first : self._used] = filled.unflatten(3, (-1, PAGE)).transpose(2, 3)

    def extend(self, frames: int, rows: int, rounded: Callable[[int], int]) -> list[Places]:
        """Makes room for some frames in every row. `rows` may be more than it has."""
        for row, length in enumerate(self.lengths):
            self._reserve(row, length + frames)
        self._resize(self.store, self._used)
        owners, starts = np.tile([[0], [_NEVER]], min(rounded(self._used), self.store.shape[2]))
        positions, pages = np.zeros((2, frames, rows), np.int64)
        for row, (table, length) in enumerate(zip(self._tables, self.lengths, strict=True)):
            owners[table] = row
            starts[table] = range(0, PAGE * len(table), PAGE)
            positions[:, row] = range(length, length + frames)
            pages[:, row] = [table[position // PAGE] for position in range(length, length + frames)]
        self.lengths = [length + frames for length in self.lengths]
        by_frame, by_page = (
            to_device(np.stack(two), self.store.device) for two in ((positions, pages), (owners, starts))
        )
        return [Places(*by_frame[:, frame], *by_page) for frame in range(frames)]

    def keep(self, rows: Sequence[int]) -> None:
        """Frees the other rows. The last pages move into the holes that those leave."""
        self.lengths = [self.lengths[row] for row in rows]
        tables = [self._tables[row] for row in rows]
        held = {page for table in tables for page in table}
        self._used = len(held) + 1
        holes = [page for page in range(1, self._used) if page not in held]
        moves = dict(zip(sorted(page for page in held if page >= self._used), holes, strict=True))
        self._tables = [[moves.get(page, page) for page in table] for table in tables]
        if moves:
            old, new = to_device(np.array([list(moves), holes]), self.store.device)
            self.store.index_copy_(2, new, self.store.index_select(2, old))
        self._resize(self.store, self._used)


class Prefill(NamedTuple):
    past: Tensor
    code_logits: Tensor
    stop_logit: Tensor
    prefix: Tensor  # Held, so that its id stays its own.


class _Key(NamedTuple):
    prompt: tuple[int, ...]
    prefix_id: int
    adapter: Adapter | None


class Prefills:
    def __init__(self, model: Gepard) -> None:
        self._model = model
        self._kept: dict[_Key, Prefill] = {}  # The one longest unused comes first.

    def __call__(
        self, prompts: Sequence[Sequence[int]], prefixes: Sequence[Tensor], adapters: Sequence[Adapter | None]
    ) -> list[Prefill]:
        """A prefix is recognised as the same object. What is not kept from earlier goes through in one packed pass."""
        keys = list(map(_Key, map(tuple, prompts), map(id, prefixes), adapters))
        if new := {key: prefix for key, prefix in zip(keys, prefixes, strict=True) if key not in self._kept}:
            packed = pack([Row(key.prompt) for key in new], self._model.config.slots, self._model.device)
            recorder = Recorder(packed.lengths)
            with adapted(self._model, [key.adapter for key in new], packed.lengths):
                logits = self._model.decoder(packed, torch.stack(list(new.values())), recorder)
            self._kept |= zip(new, map(Prefill, recorder.pasts(), logits.codes, logits.stop, new.values()), strict=True)
        for key in keys:
            self._kept[key] = self._kept.pop(key)
        found, positions = [self._kept[key] for key in keys], sum(one.past.shape[3] for one in self._kept.values())
        while positions > _KEPT_POSITIONS:
            positions -= self._kept.pop(next(iter(self._kept))).past.shape[3]
        return found
