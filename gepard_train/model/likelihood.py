"""The one likelihood of a trajectory. Supervised losses and DPO both read it."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from gepard_train.devices import to_device
from gepard_train.model.gepard import Logits, by_channel
from gepard_train.model.sequence import Packed


@dataclass(frozen=True)
class Likelihood:
    """Log-probabilities for each row. The stop terms use logsigmoid, whose gradient survives a confident mistake."""

    codes: Tensor  # [rows, 32], summed over frames
    starts: Tensor  # [rows]: not stopping at SOS, which only supervised training counts
    continues: Tensor  # [rows]: not stopping at frames 0 to T - 2
    stops: Tensor  # [rows]: stopping at frame T - 1

    def stop_cross_entropy(self, positive_weight: float) -> Tensor:
        """[rows], summed over the T + 1 positions."""
        return -(self.starts + self.continues + positive_weight * self.stops)

    def trajectory(self, stopped: Tensor) -> Tensor:
        """[rows]. A capped row never chose to stop, so it has no term for it."""
        return self.codes.sum(1) + self.continues + self.stops * stopped


def likelihood(logits: Logits, packed: Packed, targets: Tensor | None = None) -> Likelihood:
    """`targets` [F, 32] stands in for the input codes where those were jittered."""
    frames = np.array(packed.frame_counts)
    owners = np.repeat(np.arange(len(frames)), frames)
    last = np.cumsum(frames + 1) - 1
    predicting, rows, ends, beginnings = (
        to_device(index, logits.stop.device) for index in (np.arange(len(owners)) + owners, owners, last, last - frames)
    )
    targets = packed.codes if targets is None else targets
    log_probabilities = by_channel(logits.codes.index_select(0, predicting)).log_softmax(-1)
    chosen = log_probabilities.gather(-1, targets[..., None])[..., 0]
    going_on = F.logsigmoid(-logits.stop)

    def per_row(terms: Tensor) -> Tensor:
        return terms.new_zeros(len(frames), *terms.shape[1:]).index_add(0, rows, terms)

    starts = going_on[beginnings]
    return Likelihood(per_row(chosen), starts, per_row(going_on[predicting]) - starts, F.logsigmoid(logits.stop[ends]))
