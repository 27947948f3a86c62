"""Enrolment by search: find how the speaker judge's embedding answers to the prefix, and solve for the speaker's.

Training on the recordings pulls only weakly on the prefix, since each frame's past already gives the speaker away.
A search hears the model's own speech, in which the prefix is all that sets the voice.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gepard_train import fsq
from gepard_train.devices import autocast, to_device
from gepard_train.model.gepard import WIDEST, by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.synthesis.api import BATCH_SIZE, Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.request import Request
from gepard_train.training.config import SearchConfig

Seed = tuple[int, ...]
_CLIPS_FOR_DIRECTIONS = 6
_WHOLE_CLIPS = 48


def gauss_newton_step(response: np.ndarray, embedding: np.ndarray, target: np.ndarray, damping: float) -> np.ndarray:
    """The move, [directions], that turns `embedding` towards `target`, given its `response` [directions, width].

    Following the gradient instead overshoots in the few directions that change the voice most, and leaves the others.
    """
    length = np.linalg.norm(embedding)
    unit = embedding / length
    # A cosine does not see the part along the embedding itself.
    turning = (response - np.outer(response @ unit, unit)) / length
    curvature = turning @ turning.T
    curvature += damping * curvature.diagonal().mean() * np.eye(len(response))
    return np.linalg.lstsq(curvature, turning @ target, rcond=None)[0]


class PrefixSearch:
    def __init__(
        self,
        model: Synthesiser,
        embed: Callable[[list[np.ndarray]], np.ndarray],
        texts: Sequence[str],
        target: np.ndarray,
        config: SearchConfig,
    ) -> None:
        """`embed` gives the judge's embeddings of clips of codes, and `target` is the speaker's."""
        self._model = model
        self._embed = embed
        self._texts = texts
        self._target = target
        self._config = config

    def _requests(self, prefixes: Tensor, seeds: Sequence[Seed], frames: int | None) -> list[Request]:
        """The seed decides the text as well as the noise."""
        model = self._model
        sampling = Sampling(max_frames=frames)
        texts = (self._texts[int(np.random.default_rng(seed).integers(len(self._texts)))] for seed in seeds)
        requests = [
            model.request(model.spoken(text), prefix, sampling, (*seed, 1))
            for text, prefix, seed in zip(texts, prefixes, seeds, strict=True)
        ]
        model.run(requests)
        return requests

    def _directions(self, prefix: Tensor, seed: Seed) -> Tensor:
        """[32, K * width], orthonormal: the moves of the prefix that shift some channel's mean level.

        A voice is much the same in every frame, so these hold most of what the prefix can do to it. All the prefix's
        numbers would be too many to probe.
        """
        model = self._model.model
        seeds = [(*seed, number) for number in range(_CLIPS_FOR_DIRECTIONS)]
        said = self._requests(prefix.expand(len(seeds), -1, -1), seeds, self._config.frames)
        packed = pack([Row(one.prompt, one.codes) for one in said], model.config.slots, model.device)
        prefix = prefix.clone().requires_grad_()
        with autocast(model.device, self._model.dtype):
            logits = model.decoder(packed, prefix.expand(len(seeds), -1, -1))
        shares = (by_channel(logits.codes) / Sampling().temperature).softmax(-1)
        levels = (shares * torch.arange(WIDEST, device=model.device)).sum(-1).mean(0)
        gradients = torch.stack([torch.autograd.grad(level, prefix, retain_graph=True)[0] for level in levels])
        return to_device(np.linalg.qr(gradients.flatten(1).cpu().numpy().T)[0].T.copy(), model.device)

    def step(self, prefix: Tensor, seed: Seed, advance: Callable[[int], object] = lambda count: None) -> Tensor:
        """One round, to a new prefix. `advance` is told of the pairs that have been heard."""
        config = self._config
        directions = self._directions(prefix, (*seed, 1))
        # A probe of standard normal numbers then changes the prefix by `spread` of its own length.
        directions = directions * (config.spread * prefix.norm() / fsq.CHANNELS**0.5)

        def change(moves: np.ndarray) -> Tensor:
            return (to_device(moves.astype(np.float32), prefix.device) @ directions).unflatten(-1, prefix.shape)

        # 1. The two clips of a pair share a text and its noise, and have opposite moves, so much else cancels.
        probes = np.random.default_rng(seed).standard_normal((config.pairs, len(directions)))
        heard = []
        for start in range(0, config.pairs, BATCH_SIZE // 2):
            changes = change(probes[start : start + BATCH_SIZE // 2])
            seeds = [(*seed, 2, start + number) for number in range(len(changes))]
            said = self._requests(torch.cat([prefix + changes, prefix - changes]), seeds * 2, config.frames)
            heard.append(self._embed([one.codes for one in said]).reshape(2, len(changes), -1))
            advance(len(changes))
        forwards, backwards = np.concatenate(heard, axis=1)

        # 2. The probes blur the voice, and are short. So where it stands now is measured on whole clips without them.
        seeds = [(*seed, 3, number) for number in range(_WHOLE_CLIPS)]
        said = self._requests(prefix.expand(len(seeds), -1, -1), seeds, None)
        embedding = self._embed([one.codes for one in said]).mean(0)

        # 3. Fit a linear response, and follow it no further than it was measured.
        response = np.linalg.lstsq(probes, (forwards - backwards) / 2, rcond=None)[0]
        move = gauss_newton_step(response, embedding, self._target, config.damping)
        return prefix + change(move / max(np.linalg.norm(move) / len(move) ** 0.5, 1))
