"""Muon: momentum, orthogonalised before it is applied.

`torch.optim.Muon` always computes in bf16, which is many times slower than fp32 on CPUs that lack it.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from gepard_train.training.ranks import Ranks, local_part, whole

MOMENTUM = 0.95
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n, rows, columns], each with its singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@torch.no_grad()
def muon_step(parameters: Sequence[Tensor], momenta: Sequence[Tensor], rate: float, decay: float, ranks: Ranks) -> None:
    """Every rank orthogonalises whole matrices, and applies its own rows."""
    by_shape = defaultdict(list)
    dtype = torch.bfloat16 if ranks.dtype == torch.bfloat16 else torch.float32  # Gradients would underflow in fp16.
    for parameter, momentum in zip(parameters, momenta, strict=True):
        assert parameter.grad is not None
        momentum.lerp_(parameter.grad, 1 - MOMENTUM)
        by_shape[parameter.shape].append((parameter, whole(parameter.grad.lerp(momentum, MOMENTUM))))
    for shape, members in by_shape.items():
        updates = orthogonalised(torch.stack([direction for _, direction in members]).to(dtype))
        for (parameter, _), update in zip(members, updates, strict=True):
            own, start = local_part(parameter), ranks.first_row(parameter)
            # Scaled to the size of AdamW's updates, so that one learning rate serves both.
            own.mul_(1 - rate * decay).add_(update[start : start + len(own)], alpha=-rate * 0.2 * max(shape) ** 0.5)
