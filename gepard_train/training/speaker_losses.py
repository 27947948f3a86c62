"""The two regularisers on the Q-Former's normalised queries."""

import torch
from torch import Tensor
from torch.nn import functional as F


def ramp(step: int, start: int, length: int) -> float:
    return 0.0 if step < start else min((step - start + 1) / max(length, 1), 1.0)


def diversity_losses(queries: Tensor, margin: float) -> Tensor:
    """[clips, K, width] to [clips]."""
    variance = (queries - queries.mean(1, keepdim=True)).square().mean(1)
    # Slots that have collapsed are just where the root's gradient would be infinite.
    return F.relu(margin - (variance + 1e-12).sqrt()).mean(-1)


def contrastive_loss(projections: Tensor, speakers: Tensor, temperature: float) -> Tensor:
    """Supervised contrast over [clips, d]. Clips whose speaker is negative take no part."""
    unit = F.normalize(projections, dim=-1)
    known = speakers >= 0
    others = known[:, None] & known & ~torch.eye(len(speakers), dtype=torch.bool, device=speakers.device)
    positives = others & (speakers[:, None] == speakers)
    log_shares = (unit @ unit.T / temperature).masked_fill(~others, -1e9).log_softmax(-1)
    per_clip = -(log_shares * positives).sum(1) / positives.sum(1).clamp(min=1)
    return per_clip.sum() / positives.any(1).sum().clamp(min=1)


def query_similarities(queries: Tensor) -> Tensor:
    """[clips]: the mean cosine between different slots. Near 1, they have collapsed."""
    slots = queries.shape[1]
    return (F.normalize(queries, dim=-1).sum(1).square().sum(-1) - slots) / max(slots * (slots - 1), 1)
