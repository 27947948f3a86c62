"""A key and value cache whose rows have different lengths, and come and go."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gepard_train.devices import to_device
from gepard_train.model.attention import Attend, within_sequences

_SPARE_POSITIONS = 128


class Recorder:
    """Attention for a prefill of packed prompts, which keeps their keys and values."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths, self._attend = list(lengths), within_sequences(lengths)
        self._layers: list[Tensor] = []

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._layers.append(torch.cat([key, value]))
        return self._attend(layer, query, key, value)

    def pasts(self) -> list[Tensor]:
        """For each prompt, [layers, 2, kv heads, positions, d]."""
        return [past.clone() for past in torch.stack(self._layers).split(self._lengths, 3)]


class Cache:
    """One block, allocated ahead. Rows in use are always the first, so a step reads a slice and gathers nothing."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._store = torch.zeros(0, 0, 0, 0, 0, 0)  # [layers, 2, rows, kv heads, positions, d]

    def _make_room(self, like: Tensor, rows: int, positions: int) -> None:
        old, (layers, _, heads, _, width) = self._store, like.shape
        if rows > old.shape[2] or positions > old.shape[4]:
            rows = old.shape[2] if rows <= old.shape[2] else max(rows, old.shape[2] * 5 // 4)
            positions = old.shape[4] if positions <= old.shape[4] else positions + max(_SPARE_POSITIONS, positions // 4)
            self._store = like.new_zeros(layers, 2, rows, heads, positions, width)
            if old.numel():
                self._store[:, :, : old.shape[2], :, : old.shape[4]] = old

    def add(self, pasts: Sequence[Tensor]) -> None:
        """A row for each, as `Recorder` gives them."""
        self._make_room(pasts[0], len(self.lengths) + len(pasts), max(past.shape[3] for past in pasts))
        for past in pasts:
            self._store[:, :, len(self.lengths), :, : past.shape[3]] = past
            self.lengths.append(past.shape[3])

    def extend(self) -> tuple[Tensor, Attend]:
        """Adds one position to every row. Returns those positions, and the attention for them."""
        count, longest, device = len(self.lengths), max(self.lengths) + 1, self._store.device
        self._make_room(self._store[:, :, 0], count, longest)
        rows, positions = torch.arange(count, device=device), to_device(np.array(self.lengths), device)
        visible = (torch.arange(longest, device=device) <= positions[:, None])[:, None, None]
        self.lengths = [length + 1 for length in self.lengths]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            store = self._store[layer]
            store[:, rows, :, positions] = torch.cat([key, value]).permute(2, 0, 1, 3)
            # The heads that share a key head stand where a sequence of queries would, so keys are read once.
            grouped = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
            keys, values = store[:, :count, :, :longest]
            return F.scaled_dot_product_attention(grouped, keys, values, visible).flatten(1, 2)[None]

        return positions, attend

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        last, length = len(self.lengths) - 1, self.lengths.pop()
        if row != last:
            self.lengths[row] = length
            self._store[:, :, row, :, :length] = self._store[:, :, last, :, :length]
