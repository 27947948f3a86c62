"""Attention for the stock backbone, over sequences that lie end to end in one row.

The backbone hands its keyword arguments down to the attention function. We pass `attend`, which knows where each
sequence begins. No mask is inferred from positions, which transformers gets silently wrong in several set-ups.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface

IMPLEMENTATION = "gepard_packed"
# (layer, query [1, heads, N, d], key and value [1, kv heads, N, d]) to [1, N, heads, d]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def within_sequences(lengths: Sequence[int]) -> Attend:
    """Causal attention inside each sequence. Its cost is the sum of their squares, not the square of their sum."""

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        parts = zip(*(tensor.split(list(lengths), 2) for tensor in (query, key, value)), strict=True)
        outputs = [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in parts]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    return attend


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query.to(value.dtype), key.to(value.dtype), value), None


# cuDNN's attention plans anew for each shape, and here nearly every call has a shape of its own.
torch.backends.cuda.enable_cudnn_sdp(False)
AttentionInterface.register(IMPLEMENTATION, _dispatch)
