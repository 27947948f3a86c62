"""Attention for Whisper on a CPU in bf16, where torch's kernel takes over half of all the time."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "gepard_blocks"
# Queries at a time, so that their scores stay in the cache. The decoder never has so many.
_BLOCK, _LONGEST_TEXT = 250, 448


def in_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Unmasked. [batch, heads, positions, d] to [batch, positions, heads, d]."""
    heads = zip((query * scale).flatten(0, 1), key.flatten(0, 1).mT.contiguous(), value.flatten(0, 1), strict=True)
    mixed = [(block @ keys).softmax(-1) @ values for queries, keys, values in heads for block in queries.split(_BLOCK)]
    return torch.cat(mixed).view(query.shape).transpose(1, 2).contiguous()


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **named: Any) -> tuple[Tensor, Any]:
    if mask is not None or query.shape[2] <= _LONGEST_TEXT:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **named)
    return in_blocks(query, key, value, named.get("scaling") or query.shape[3] ** -0.5), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
