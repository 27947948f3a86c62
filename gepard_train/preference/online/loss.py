"""The GRPO loss. A frame is what a token is to a language model.

A step makes one update from its own rollouts. The ratio to the sampling policy is then 1, and nothing needs clipping.
"""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from gepard_train.model.gepard import Logits, by_channel

_SMALLEST_SPREAD = 1e-4


def advantages(rewards: np.ndarray) -> np.ndarray:
    """[groups, rollouts], centred on each group's mean.

    They are scaled by the whole step's spread, so that the KL weight means the same whatever the rewards' scale. A
    group's own spread would blow up the noise among rollouts that are all alike.
    """
    centred = rewards - rewards.mean(1, keepdims=True)
    return centred / (centred.std() + _SMALLEST_SPREAD)


def policy_loss(log_probabilities: Tensor, advantage: Tensor, frames: Tensor) -> Tensor:
    """From [rollouts] each, summed over frames. The difference is 0, and has the ratio's gradient."""
    return -(advantage * (frames + log_probabilities - log_probabilities.detach())).sum()


def kl_divergences(policy: Logits, reference: Logits) -> Tensor:
    """[outputs]: of the policy from the reference, over the 32 channels and the stop.

    A channel has at most 8 levels, so this is exact, where a language model has to estimate it from the sampled token.
    """
    ours = by_channel(policy.codes).log_softmax(-1)
    theirs = by_channel(reference.codes).log_softmax(-1)
    # Levels that a channel lacks are -inf on both sides.
    gaps = ours.nan_to_num(neginf=0) - theirs.nan_to_num(neginf=0)
    of_codes = (ours.exp() * gaps).sum((1, 2))
    stopping = F.logsigmoid(policy.stop) - F.logsigmoid(reference.stop)
    going_on = F.logsigmoid(-policy.stop) - F.logsigmoid(-reference.stop)
    return of_codes + policy.stop.sigmoid() * stopping + (-policy.stop).sigmoid() * going_on
