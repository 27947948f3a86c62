"""From logits to the next frames, on the device: all rows and all 32 channels at once, with nothing to wait for.

`sampling.py` says the same for one row on the host, for vLLM's sampler. The tests hold the two together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gepard_train import fsq
from gepard_train.devices import to_device
from gepard_train.model.gepard import WIDEST, Logits, by_channel
from gepard_train.synthesis.request import Branch
from gepard_train.synthesis.sampling import PENALTY_WINDOW

_NO_LEVEL = WIDEST


class Choice(NamedTuple):
    """How each row's frame is chosen."""

    noise: Tensor  # [rows, 32, 8]. It comes from each request's own generator, so that its batch cannot change it.
    scales: Tensor  # [rows]: of the guidance
    textless: Tensor  # [rows]: the row that guides it, or itself
    leaders: Tensor  # [rows]: the row whose frame it takes


class Limits(NamedTuple):
    """Only a batch in which some request has a penalty or a top-k has these."""

    penalties: Tensor  # [rows]
    top_k: Tensor  # [rows]
    recent: Tensor  # [rows, PENALTY_WINDOW, 32]

    def after(self, frames: Tensor) -> "Limits":
        return self._replace(recent=torch.cat([self.recent[:, 1:], frames[:, None]], 1))


def choices(
    branches: Sequence[Branch], rows: int, made: Sequence[int], frames: int, device: torch.device
) -> list[Choice]:
    """For the next frames of `branches`, whose requests have `made` so many. Rows beyond them only fill the batch."""
    noise = np.zeros((frames, rows, fsq.CHANNELS, WIDEST))
    scales = np.ones((frames, rows), np.float32)
    textless = np.tile(np.arange(rows), (frames + 1, 1))
    leaders = textless[-1]
    with_text = {branch.request: row for row, branch in enumerate(branches) if branch.has_text}
    for row, (request, has_text) in enumerate(branches):
        settings = request.sampling
        if not has_text:
            leaders[row] = with_text[request]
            guided = min(max(settings.cfg_frames - made[row], 0), frames)
            textless[:guided, leaders[row]] = row
            scales[:, leaders[row]] = settings.cfg_scale
        elif settings.temperature:
            noise[:, row] = request.rng.gumbel(0, settings.temperature, (frames, fsq.CHANNELS, WIDEST))
    noises, scaled, indices = (to_device(values, device) for values in (noise, scales, textless))
    return [Choice(noises[frame], scaled[frame], indices[frame], indices[-1]) for frame in range(frames)]


def limits(branches: Sequence[Branch], rows: int, device: torch.device) -> Limits | None:
    settings = [branch.request.sampling for branch in branches]
    if all(one.repetition_penalty == 1 and one.top_k is None for one in settings):
        return None
    penalties = np.ones(rows, np.float32)
    top_k = np.full(rows, WIDEST)
    recent = np.full((rows, PENALTY_WINDOW, fsq.CHANNELS), _NO_LEVEL)
    for row, (request, _) in enumerate(branches):
        penalties[row] = request.sampling.repetition_penalty
        top_k[row] = min(request.sampling.top_k or WIDEST, WIDEST)
        if past := request.frames[-PENALTY_WINDOW:]:
            recent[row, -len(past) :] = past
    return Limits(*(to_device(values, device) for values in (penalties, top_k, recent)))


def _limited(scores: Tensor, limit: Limits) -> Tensor:
    is_used = (limit.recent[..., None] == torch.arange(WIDEST, device=scores.device)).any(1)
    penalties = limit.penalties[:, None, None]
    scores = torch.where(is_used, torch.where(scores > 0, scores / penalties, scores * penalties), scores)
    places = (WIDEST - limit.top_k)[:, None, None].expand(-1, fsq.CHANNELS, 1)
    return scores.masked_fill(scores < scores.sort().values.gather(-1, places), -torch.inf)


def guided(with_text: Tensor, textless: Tensor, scale: Tensor | float) -> Tensor:
    """[rows, 216]. Columns beyond those are a second model's, whose pull towards the text is added."""
    pull, second_pull = (with_text - textless).tensor_split([fsq.TOTAL_LEVELS], 1)
    own = textless[:, : fsq.TOTAL_LEVELS] + scale * pull
    return own + second_pull if second_pull.shape[1] else own


def choose(logits: Logits, choice: Choice, limit: Limits | None) -> Tensor:
    """[rows, 33]: the frame, and then the stop logit, which is NaN if any of the row's logits is not finite."""
    scores = by_channel(guided(logits.codes, logits.codes.index_select(0, choice.textless), choice.scales[:, None]))
    if limit:
        scores = _limited(scores, limit)
    frames = (scores.double() + choice.noise).argmax(-1).index_select(0, choice.leaders)
    stop = logits.stop + (logits.codes * 0).sum(1)
    return torch.cat([frames.float(), stop[:, None]], 1)
