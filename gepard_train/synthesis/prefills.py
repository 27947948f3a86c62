"""Prompts that have been through the model. A group's rollouts share one, and a voice's textless branches another."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gepard_train.model.adapters import Adapter, adapted
from gepard_train.model.gepard import Gepard
from gepard_train.model.sequence import Row, pack
from gepard_train.synthesis.cache import Recorder

# About 120 MB at full size.
_KEPT_POSITIONS = 4_096


class Prefill(NamedTuple):
    past: Tensor
    code_logits: Tensor
    stop_logit: Tensor
    prefix: Tensor  # Held, so that its id stays its own.


class _Key(NamedTuple):
    prompt: tuple[int, ...]
    prefix_id: int
    adapter: Adapter | None


class Prefills:
    def __init__(self, model: Gepard) -> None:
        self._model = model
        self._kept: dict[_Key, Prefill] = {}  # The one longest unused comes first.

    def __call__(
        self, prompts: Sequence[Sequence[int]], prefixes: Sequence[Tensor], adapters: Sequence[Adapter | None]
    ) -> list[Prefill]:
        """A prefix is recognised as the same object. What is not kept from earlier goes through in one packed pass."""
        keys = list(map(_Key, map(tuple, prompts), map(id, prefixes), adapters))
        if new := {key: prefix for key, prefix in zip(keys, prefixes, strict=True) if key not in self._kept}:
            packed = pack([Row(key.prompt) for key in new], self._model.config.slots, self._model.device)
            recorder = Recorder(packed.lengths)
            with adapted(self._model, [key.adapter for key in new], packed.lengths):
                logits = self._model.decoder(packed, torch.stack(list(new.values())), recorder)
            self._kept |= zip(new, map(Prefill, recorder.pasts(), logits.codes, logits.stop, new.values()), strict=True)
        for key in keys:
            self._kept[key] = self._kept.pop(key)
        found, positions = [self._kept[key] for key in keys], sum(one.past.shape[3] for one in self._kept.values())
        while positions > _KEPT_POSITIONS:
            positions -= self._kept.pop(next(iter(self._kept))).past.shape[3]
        return found
