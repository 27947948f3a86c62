"""The Q-Former, which turns a reference clip's codes into the speaker slots."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gepard_train import fsq
from gepard_train.model.config import CompressorConfig


def _sinusoids(length: int, width: int, device: torch.device) -> Tensor:
    rates = 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(length, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class _Norm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


class _Attention(nn.Module):
    def __init__(self, width: int, config: CompressorConfig) -> None:
        super().__init__()
        self.heads, self.dropout = config.num_heads, config.dropout
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, queries: Tensor) -> Tensor:
        query, key, value = (
            linear(queries).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, None, self.dropout if self.training else 0.0)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class _CrossAttention(_Attention):
    def forward(self, queries: Tensor, context: Tensor, hidden: Tensor) -> Tensor:  # type: ignore[override]
        """The key and value projections are applied on the side of the 8 queries, not of the hundreds of frames."""
        to_key, to_value = (linear.weight.unflatten(0, (self.heads, -1)) for linear in (self.k_proj, self.v_proj))
        query = self.q_proj(queries).unflatten(-1, (self.heads, -1)) * to_key.shape[1] ** -0.5
        scores = torch.einsum("bkhd,hdw->bkhw", query, to_key).flatten(1, 2) @ context.mT
        weights = F.dropout(scores.float().masked_fill(hidden, -torch.inf).softmax(-1), self.dropout, self.training)
        mixed = (weights.to(scores.dtype) @ context).unflatten(1, (-1, self.heads))
        return self.out_proj(torch.einsum("bkhw,hdw->bkhd", mixed, to_value).flatten(2))


class _SwiGLU(nn.Module):
    def __init__(self, width: int, config: CompressorConfig) -> None:
        super().__init__()
        inner = width * config.ffn_hidden_size_multiplier
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down_proj, self.dropout = nn.Linear(inner, width, bias=False), nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x)))


class _Block(nn.Module):
    def __init__(self, width: int, config: CompressorConfig) -> None:
        super().__init__()
        self.norm_self, self.self_attn = _Norm(width), _Attention(width, config)
        self.norm_cross, self.cross_attn = _Norm(width), _CrossAttention(width, config)
        self.norm_ffn, self.ffn = _Norm(width), _SwiGLU(width, config)

    def forward(self, x: Tensor, reference: Tensor, padding: Tensor) -> Tensor:
        x = x + self.self_attn(self.norm_self(x))
        x = x + self.cross_attn(self.norm_cross(x), reference, padding)
        return x + self.ffn(self.norm_ffn(x))


class Compressor(nn.Module):
    def __init__(self, width: int, config: CompressorConfig) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(config.num_queries, width) * 0.02)
        self.output_scale = nn.Parameter(torch.full((1,), width**-0.5))
        self.input_proj = nn.Linear(fsq.CHANNELS, width)
        self.blocks = nn.ModuleList(_Block(width, config) for _ in range(config.num_layers))
        self.final_norm = _Norm(width)

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Code values [B, T, 32], padded, to the normalised queries [B, K, width]."""
        batch, frames, _ = values.shape
        reference = self.input_proj(values)
        reference = reference + _sinusoids(frames, self.queries.shape[1], values.device).to(reference.dtype)
        padding = (torch.arange(frames, device=values.device) >= lengths[:, None])[:, None]
        x = self.queries.expand(batch, -1, -1)
        for block in self.blocks:
            x = block(x, reference, padding)
        return self.final_norm(x)
