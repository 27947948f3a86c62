"""Causal attention by plain products. On a CPU in bf16 it is over twice as fast as torch's kernel, at a clip's length.

Queries go in blocks, and each meets only the keys up to its end. That spares a long clip nearly half of its products.
The backward pass is written out, because autograd would fill a gradient of the whole length for every block.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

BLOCK = 128


def _blocks(lengths: Sequence[int], group: int) -> Iterator[tuple[slice, slice]]:
    """Each block's rows among the grouped queries, and the keys that it sees."""
    for end, length in zip(accumulate(lengths), lengths, strict=True):
        for first in range(end - length, end, BLOCK):
            last = min(first + BLOCK, end)
            yield slice(first * group, last * group), slice(end - length, last)


def _grouped(by_position: Tensor, kv_heads: int) -> Tensor:
    """[1, N, heads, d] to [kv heads, N x group, d], so that the heads which share a key head share a product."""
    return by_position[0].unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_position(grouped: Tensor, positions: int) -> Tensor:
    return grouped.unflatten(1, (positions, -1)).transpose(0, 1).flatten(1, 2)[None].contiguous()


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lengths: Sequence[int], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        group = queries.shape[1] // keys.shape[1]
        future = queries.new_full((BLOCK, BLOCK), -torch.inf).triu(1).repeat_interleave(group, 0)
        ctx.blocks = list(_blocks(lengths, group))
        mixed, all_weights = torch.empty_like(queries), []
        for rows, seen in ctx.blocks:
            scores = queries[:, rows] @ keys[:, seen].mT
            size = scores.shape[1] // group
            scores[:, :, -size:] += future[: size * group, :size]
            all_weights.append(scores.softmax(-1))
            mixed[:, rows] = all_weights[-1] @ values[:, seen]
        ctx.save_for_backward(queries, keys, values, *all_weights)
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        queries, keys, values, *all_weights = ctx.saved_tensors
        of_queries, of_keys, of_values = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        for (rows, seen), weights in zip(ctx.blocks, all_weights, strict=True):
            of_mixed = gradient[:, rows].contiguous()
            of_scores = torch._softmax_backward_data(of_mixed @ values[:, seen].mT, weights, -1, weights.dtype)
            of_queries[:, rows] = of_scores @ keys[:, seen]
            of_keys[:, seen] += of_scores.mT @ queries[:, rows]
            of_values[:, seen] += weights.mT @ of_mixed
        return None, of_queries, of_keys, of_values


def by_products(lengths: Sequence[int], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Its shapes are those of `attention.Attend`."""
    queries = _grouped(query.transpose(1, 2), key.shape[1]) * query.shape[3] ** -0.5
    mixed = _InBlocks.apply(lengths, queries, key[0].contiguous(), value[0].contiguous())
    return _by_position(mixed, query.shape[2])
