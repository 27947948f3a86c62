"""A frame into the model and out of it. The 32 tables are one tensor, and so are the 32 heads."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gepard_train import fsq

WIDEST = max(fsq.LEVELS)


class FrameEmbedding(nn.Module):
    offsets: Tensor
    scale: Tensor

    def __init__(self, table_width: int, width: int) -> None:
        super().__init__()
        self.tables = nn.Embedding(fsq.TOTAL_LEVELS, table_width)
        first, second = nn.Linear(fsq.CHANNELS * table_width, width), nn.Linear(width, width)
        for linear in (first, second):
            nn.init.normal_(linear.weight, std=linear.in_features**-0.5)
            nn.init.zeros_(linear.bias)
        self.projection = nn.Sequential(first, nn.GELU(), second, nn.LayerNorm(width, elementwise_affine=False))
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("offsets", torch.tensor(fsq.OFFSETS, device="cpu"), persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        """[frames, 32] to [frames, width]."""
        return self.projection(self.tables(codes + self.offsets).flatten(1)) * self.scale


def by_channel(logits: Tensor) -> Tensor:
    """[..., 216] to [..., 32, 8], with -inf at the levels that a channel lacks."""
    digits = logits.unflatten(-1, (fsq.GROUPS, -1)).split(list(fsq.GROUP_LEVELS), -1)
    padded = [F.pad(digit, (0, WIDEST - digit.shape[-1]), value=-torch.inf) for digit in digits]
    return torch.stack(padded, -2).flatten(-3, -2)
