"""The model in training, as one that can speak."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gepard_train.model.gepard import Gepard
from gepard_train.synthesis.api import Synthesiser
from gepard_train.training.ranks import Ranks, whole


class WholeModel:
    """Sharded ranks would have to decode in lockstep, so a rank that speaks does it alone, with a whole copy.

    Make it before the model is sharded.
    """

    def __init__(self, model: Gepard, ranks: Ranks, on_every_rank: bool = False) -> None:
        self._trained = model
        self._ranks = ranks
        self._speaker: Synthesiser | None = None
        if ranks.is_first or on_every_rank:
            self._speaker = Synthesiser(model if ranks.count == 1 else copy.deepcopy(model), dtype=ranks.dtype)

    @torch.no_grad()
    def _gather(self) -> None:
        own = dict(self._speaker.model.named_parameters()) if self._speaker else {}
        for name, parameter in self._trained.named_parameters():
            if parameter.requires_grad:
                gathered = whole(parameter)
                if own:
                    own[name].copy_(gathered)

    @contextmanager
    def speaking(self) -> Iterator[Synthesiser | None]:
        """Every rank must enter it. Those that do not speak get None."""
        if self._ranks.count > 1:
            self._gather()
        if self._speaker:
            self._speaker.model.to(self._ranks.device).eval()
        # Layers that were compiled for training would be compiled again for decoding, which takes a minute.
        with torch.compiler.set_stance("force_eager"):
            yield self._speaker
