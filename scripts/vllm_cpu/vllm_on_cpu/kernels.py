"""Plain torch in place of the five compiled operations that vLLM's CPU worker calls and its CUDA wheel lacks.

A cache is [blocks, kv heads, block size, head], and a batch is its requests' new positions, end to end.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _map_slots(starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int) -> None:
    for request, (start, end) in enumerate(pairwise(starts.tolist())):
        own = positions[start:end]
        slots[start:end] = block_table[request, own // block_size].long() * block_size + own % block_size


def _store(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    block_size = key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def _attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    block_table: Tensor,
    causal: bool,
    sliding_window: int,
    **_: Any,
) -> None:
    if not causal or sliding_window != -1:
        raise NotImplementedError("Only full causal attention has a stand-in.")
    block_size, starts = key_cache.shape[2], query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        blocks = block_table[request, : -(-length // block_size)].long()
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        own = query[start:end].transpose(0, 1)
        mixed = F.scaled_dot_product_attention(own, key, value, visible, scale=scale, enable_gqa=True)
        output[start:end] = mixed.transpose(0, 1)


def install() -> None:
    """vLLM calls this in each of its processes, as a plugin."""
    from vllm import _custom_ops as ops

    compiled: Any = torch.ops._C
    compiled.init_cpu_memory_env = lambda nodes: None
    compiled.compute_slot_mapping_kernel_impl = _map_slots
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
    compiled.silu_and_mul = None  # A constructor looks it up; with custom_ops=["none"], nothing calls it.
