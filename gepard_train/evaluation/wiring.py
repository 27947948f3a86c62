"""How well a model predicts real recordings. That tells apart faults which all sound like the same garbage."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gepard_train import fsq
from gepard_train.devices import autocast
from gepard_train.model.gepard import WIDEST, by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.synthesis.api import Synthesiser

# In nats a frame: the loss of a model that knows nothing.
GUESSING = float(np.log(fsq.LEVELS).sum())
# In nats a frame of one channel. Chance alone stays well under it.
_CLEARLY_BETTER = 0.15
_TEMPERATURES = (0.7, 1, 1.4, 2, 3, 4, 6, 10)


class Predictions:
    """Of each frame of some recordings from the frames before it, in the default voice."""

    @torch.no_grad()
    def __init__(self, voice: Synthesiser, texts: Sequence[str], recordings: Sequence[np.ndarray]) -> None:
        model = voice.model
        rows = [Row(voice.prompt(text), codes) for text, codes in zip(texts, recordings, strict=True)]
        packed = pack(rows, model.config.slots, model.device)
        prefixes = model.voice([None] * len(rows)).prefixes
        with autocast(model.device, voice.dtype):
            logits = model.decoder(packed, prefixes).codes.cpu()
        # A row's last output comes after its last frame, and predicts only the stop.
        of_frames = torch.cat([own[:-1] for own in logits.split([len(codes) + 1 for codes in recordings])])
        self._log_probabilities = by_channel(of_frames).log_softmax(-1)  # [frames, heads, levels]
        self._codes = torch.from_numpy(np.concatenate(recordings)).long()

    def _loss_at(self, temperature: float) -> float:
        softened = (self._log_probabilities / temperature).log_softmax(-1)
        return -softened.gather(-1, self._codes[..., None]).sum().item() / len(self._codes)

    @property
    def loss(self) -> float:
        """In nats a frame."""
        return self._loss_at(1)

    @property
    def calibrated_loss(self) -> float:
        """Distillation and DPO leave a model too sure of itself, and any damage that blurs it may lower its loss."""
        return min(map(self._loss_at, _TEMPERATURES))

    def swapped_heads(self) -> dict[int, int]:
        """Each head that has changed places with another, and the channel that it really predicts."""
        levels = torch.tensor(fsq.LEVELS)
        chosen = torch.nn.functional.one_hot(self._codes, WIDEST).float()
        finite = self._log_probabilities.nan_to_num(neginf=0)
        # [heads, channels]: by how much each head beats guessing at each channel that has as many levels.
        skills = torch.einsum("fhl,fcl->hc", finite, chosen) / len(chosen) + levels.log()
        best, channels = skills.masked_fill(levels[:, None] != levels, -torch.inf).max(1)
        is_misplaced = best > 2 * skills.diagonal().clamp(min=0) + _CLEARLY_BETTER
        found = {head: int(channels[head]) for head in is_misplaced.nonzero()[:, 0].tolist()}
        # Two channels may well be alike. A swap also leaves the other channel without its own head.
        return {head: channel for head, channel in found.items() if channel in found}


def with_rotary_factor(
    voice: Synthesiser, factor: float, texts: Sequence[str], recordings: Sequence[np.ndarray]
) -> Predictions:
    backbone = voice.model.decoder.backbone
    own, config = backbone.rotary_emb, copy.deepcopy(backbone.config)
    rope: Any = config.rope_parameters
    rope["partial_rotary_factor"] = factor
    backbone.rotary_emb = type(own)(config).to(voice.model.device)
    try:
        return Predictions(voice, texts, recordings)
    finally:
        backbone.rotary_emb = own
