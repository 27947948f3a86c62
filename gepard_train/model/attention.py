"""Attention for the stock backbone, over sequences that lie end to end in one row.

The backbone hands its keyword arguments down to the attention function. We pass `attend`, which knows where each
sequence begins. No mask is inferred from positions, which transformers gets silently wrong in several set-ups.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from transformers import AttentionInterface

from gepard_train import console
from gepard_train.devices import to_device
from gepard_train.errors import first_line

# Queries go in blocks, and each meets only the keys up to its end. That spares a long clip nearly half of its products.
# The backward pass is written out, because autograd would fill a gradient of the whole length for every block.
BLOCK = 128
IMPLEMENTATION = "gepard_packed"
# Narrower heads are too little work to repay the bf16 kernel that a CPU compiles for each length.
_WIDE_HEAD = 128
# (layer, query [1, heads, N, d], key and value [1, kv heads, N, d]) to [1, N, heads, d]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# Is shown each layer's number, query and key, for a loss on the attention itself.
Observe = Callable[[int, Tensor, Tensor], None]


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


def _by_kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.is_cpu:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    # A GPU comes here when it has no flash attention, as a T4 or fp32 has not. Its other fused kernel cannot share
    # keys among heads, so `enable_gqa` would select the plain one, which holds every score.
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def one_by_one(lengths: Sequence[int], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16:
        if query.shape[3] >= _WIDE_HEAD:
            return by_products(lengths, query, key, value)
        with torch.autocast("cpu", enabled=False):
            return one_by_one(lengths, query.float(), key.float(), value.float()).bfloat16()
    # Split as positions by heads, the order in memory, so that the backward pass joins the gradients without a shuffle.
    parts = zip(*(tensor.transpose(1, 2).split(list(lengths), 1) for tensor in (query, key, value)), strict=True)
    return torch.cat([_by_kernel(*(one.transpose(1, 2) for one in part)).transpose(1, 2) for part in parts], 1)


@cache
def _parameters_of(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)


def all_at_once(lengths: Sequence[int], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Variable-length flash attention: one kernel where the other way launches one for each clip."""
    edges, longest = to_device(np.cumsum([0, *lengths], dtype=np.int32), query.device), max(lengths)
    query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    from torch.nn.attention.varlen import varlen_attn  # torch 2.9 lacks it.

    known = _parameters_of(varlen_attn)
    options: dict[str, Any] = {"window_size": (-1, 0)} if "window_size" in known else {"is_causal": True}
    if "enable_gqa" in known:
        options["enable_gqa"] = True
    else:  # Before torch 2.12, each head needs keys and values of its own.
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    return cast(Tensor, varlen_attn(query, key, value, edges, edges, longest, longest, **options))[None]


@cache
def flash_agrees(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, width: int) -> bool:
    """Kernels differ by card and release, so this one is used only after it has matched the plain way here."""
    lengths, generator = [70, 1, 137], torch.Generator().manual_seed(0)
    # Inside a checkpointed layer, this must not add to the tensors that the layer is seen to save.
    with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(lambda t: t, lambda t: t):
        *inputs, weights = (
            torch.randn(1, count, sum(lengths), width, generator=generator).to(device, dtype).requires_grad_()
            for count in (heads, kv_heads, kv_heads, heads)
        )
        try:
            outputs = [way(lengths, *inputs) for way in (one_by_one, all_at_once)]
            plain, fast = ((one, *torch.autograd.grad(one, inputs, weights.transpose(1, 2))) for one in outputs)
            agrees = all((a - b).float().norm() <= 0.02 * a.float().norm() for a, b in zip(plain, fast, strict=True))
            fault = None if agrees else "its results differ from the plain kernel's"
        except (ImportError, RuntimeError, TypeError, ValueError) as error:
            fault = first_line(error)
    if fault:
        console.say(f"Flash attention is not used on {device} ({fault}). The plain kernel is as right, but slower.")
    return fault is None


def within_sequences(lengths: Sequence[int], observe: Observe | None = None) -> Attend:
    """Causal attention inside each sequence. Its cost is the sum of their squares, not the square of their sum."""

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if observe:
            observe(layer, query, key)
        may_flash = query.is_cuda and query.dtype != torch.float32
        if may_flash and flash_agrees(query.device, query.dtype, query.shape[1], key.shape[1], query.shape[3]):
            return all_at_once(lengths, query, key, value)
        return one_by_one(lengths, query, key, value)

    return attend


@torch.compiler.disable
def _attended(module: Any, query: Tensor, key: Tensor, value: Tensor, attend: Attend) -> Tensor:
    """A compiled layer leaves this out: the lengths are new in every pass."""
    return attend(module.layer_idx, query, key, value)


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    return _attended(module, query.to(value.dtype), key.to(value.dtype), value, attend), None


# cuDNN's attention plans anew for each shape, and here nearly every call has a shape of its own.
torch.backends.cuda.enable_cudnn_sdp(False)
AttentionInterface.register(IMPLEMENTATION, _dispatch)
