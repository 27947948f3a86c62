"""A key and value cache whose rows have different lengths, and come and go."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gepard_train.model.attention import Attend, within_sequences

_LENGTH_STEP = 64


class Cache:
    """Rows in use are always the first ones, so that a decode step reads a slice and gathers nothing."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._layers: dict[int, Tensor] = {}  # Each [2, rows, kv heads, positions, d]: keys, then values.

    def _room(self, layer: int, like: Tensor, longest: int) -> Tensor:
        old = self._layers.get(layer)
        rows, positions = (0, 0) if old is None else (old.shape[1], old.shape[3])
        if rows < len(self.lengths) or positions < longest:
            if positions < longest:
                positions = max(longest + _LENGTH_STEP, positions * 3 // 2)
            grown = like.new_zeros(2, max(rows, len(self.lengths)), like.shape[1], positions, like.shape[3])
            if old is not None:
                grown[:, :rows, :, : old.shape[3]] = old
            self._layers[layer] = grown
        return self._layers[layer]

    def prefill(self, lengths: Sequence[int], device: torch.device) -> Attend:
        """Adds a row for each of the packed sequences."""
        first, attend_within = len(self.lengths), within_sequences(lengths)
        self.lengths += lengths
        rows = torch.repeat_interleave(torch.arange(first, len(self.lengths)), torch.tensor(lengths)).to(device)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            store = self._room(layer, key, max(lengths))
            store[:, rows, :, positions] = torch.cat([key, value]).permute(2, 0, 1, 3)
            return attend_within(layer, query, key, value)

        return attend

    def extend(self, device: torch.device) -> tuple[Tensor, Attend]:
        """Adds one position to every row. Returns those positions, and the attention for them."""
        count, longest = len(self.lengths), max(self.lengths) + 1
        rows, positions = torch.arange(count, device=device), torch.tensor(self.lengths, device=device)
        visible = (torch.arange(longest, device=device) <= positions[:, None])[:, None, None]
        self.lengths = [length + 1 for length in self.lengths]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            store = self._room(layer, key, longest)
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
            for store in self._layers.values():
                store[:, row, :, :length] = store[:, last, :, :length]
