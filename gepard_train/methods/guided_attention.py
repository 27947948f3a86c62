"""Which text token each frame says, by a small hidden Markov model that is fitted to the corpus before training.

Each token is one state, with a Gaussian over a frame's code values. All states share one covariance. That suits
phonemes and letters, which sound much alike wherever they stand, and does not suit a vocabulary of whole words.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gepard_train import fsq
from gepard_train.corpus.examples import Examples
from gepard_train.devices import to_device
from gepard_train.model.config import GepardConfig
from gepard_train.model.sequence import Packed

_ROUNDS = 10
# In nats. A short phoneme or a silent letter may take no frame, but the path should not hurry over text for free.
_SKIP_COST = 4.0
# Left alone, a small model takes most of its training to find that out, and goes on skipping and repeating words. The
# loss acts in training only. The checkpoint and the decode loop stay as they are.
_CLIPS_TO_FIT = 1_500
# The first head looks at the next frame's token. The second looks one further, since a sound depends on what follows.
_LOOK_AHEAD = np.array([0, 1])


def _features(codes: np.ndarray) -> np.ndarray:
    """Taking away the clip's mean takes away much of the speaker and the microphone."""
    values = fsq.values(codes)
    return values - values.mean(0)


def best_path(scores: np.ndarray) -> np.ndarray | None:
    """Viterbi over log-likelihoods [frames, tokens], from the first token to the last. None if there is no such path.

    From one frame to the next, the path stays on its token, or moves on by one or two.
    """
    frames, tokens = scores.shape
    if tokens > 2 * frames - 1:
        return None
    totals = np.full((frames, tokens + 2), -np.inf)  # Two columns on the left stand for "before the first token".
    totals[0, 2] = scores[0, 0]
    for frame in range(1, frames):
        before = totals[frame - 1]
        totals[frame, 2:] = scores[frame] + np.maximum(np.maximum(before[2:], before[1:-1]), before[:-2] - _SKIP_COST)
    path = [tokens - 1]
    for frame in range(frames - 2, -1, -1):
        skipped, moved, stayed = totals[frame, path[-1] : path[-1] + 3].tolist()
        options = [stayed, moved, skipped - _SKIP_COST]
        path.append(path[-1] - options.index(max(options)))
    return np.array(path[::-1])


class Aligner:
    def __init__(self, texts: Sequence[Sequence[int]], clips: Sequence[np.ndarray], vocabulary: int) -> None:
        """Viterbi training, from an even spread of each text over its clip. A text includes its two markers.

        The markers become the states for the silence at either end.
        """
        ids = [np.array(text) for text in texts]
        features = np.concatenate([_features(codes) for codes in clips])
        paths = [np.arange(len(codes)) * len(text) // len(codes) for text, codes in zip(ids, clips, strict=True)]
        for _ in range(_ROUNDS):
            labels = np.concatenate([text[path] for text, path in zip(ids, paths, strict=True)])
            sums = np.zeros((vocabulary, fsq.CHANNELS))
            np.add.at(sums, labels, features)
            # The extra count draws a rare token's mean towards zero, the mean of all speech.
            means = sums / (np.bincount(labels, minlength=vocabulary)[:, None] + 1)
            residuals = features - means[labels]
            covariance = residuals.T @ residuals / len(residuals) + 1e-3 * np.eye(fsq.CHANNELS)
            self._weights = np.linalg.solve(covariance, means.T).T
            self._biases = -0.5 * (self._weights * means).sum(1)
            found = [self.align(text, codes) for text, codes in zip(texts, clips, strict=True)]
            paths = [old if new is None else new for old, new in zip(paths, found, strict=True)]

    def align(self, text: Sequence[int], codes: np.ndarray) -> np.ndarray | None:
        """For each frame, its token's place in `text`. None if the clip is too short for the text."""
        ids = np.array(text)
        return best_path(_features(codes) @ self._weights[ids].T + self._biases[ids])


class Projections(NamedTuple):
    query: Tensor  # [guided heads, positions, d]
    key: Tensor  # Likewise, with a shared key head repeated.


class GuidedAttention:
    def __init__(self, examples: Examples, config: GepardConfig) -> None:
        self._config = config
        layers = config.backbone["num_hidden_layers"]
        # The first third works out what has been said so far, and the last layer turns text into sound.
        self._layers = range(layers // 3, max(layers - 1, 1))
        self._look_ahead = _LOOK_AHEAD[: config.backbone["num_attention_heads"]]
        # Every rank, and every resumed run, fits the same aligner, so it need not be saved.
        rows = np.random.default_rng(0).permutation(examples.corpus.training_rows)[:_CLIPS_TO_FIT].tolist()
        sample = examples.make(rows, [[row] for row in rows], training=False)
        texts = [example.row.prompt[self._last_copy(example.row.prompt)] for example in sample]
        self._aligner = Aligner(texts, [example.targets for example in sample], config.backbone["vocab_size"])
        self._seen: dict[int, Projections] = {}

    def _last_copy(self, prompt: Sequence[int]) -> slice:
        """Where the text stands with its two markers. Of a repeated text, the model is led to the last copy."""
        starts = [place for place, token in enumerate(prompt) if token == self._config.special_tokens.start_of_text]
        return slice(max(starts, default=0), len(prompt) - 1)

    def observe(self, layer: int, query: Tensor, key: Tensor) -> None:
        """For the decoder to call in each layer, with [1, heads, positions, d]."""
        if layer in self._layers:
            heads = len(self._look_ahead)
            key_heads = [head * key.shape[1] // query.shape[1] for head in range(heads)]
            self._seen[layer] = Projections(query[0, :heads], torch.stack([key[0, head] for head in key_heads]))

    def loss(self, packed: Packed, prompts: Sequence[Sequence[int]], clips: Sequence[np.ndarray]) -> Tensor:
        """Of the pass just observed: the cross-entropy of the attention, summed over frames and averaged over heads."""
        queries = torch.cat([self._seen[layer].query for layer in self._layers]).float()
        keys = torch.cat([self._seen[layer].key for layer in self._layers]).float()
        self._seen.clear()
        # In bf16 a CPU's pass ends in filler positions.
        sizes = [*packed.lengths, queries.shape[1] - sum(packed.lengths)]
        total = queries.new_zeros(())
        for query, key, prompt, codes in zip(
            queries.split(sizes, 1), keys.split(sizes, 1), prompts, clips, strict=False
        ):
            copy = self._last_copy(prompt)
            text = prompt[copy]
            path = self._aligner.align(text, codes) if len(text) > 2 else None  # Two markers alone: a textless row.
            if path is None:
                continue
            places = self._config.slots + copy.start + np.minimum(path + self._look_ahead[:, None], len(text) - 1)
            targets = to_device(np.tile(places, (len(self._layers), 1)), query.device)
            # SOS predicts the first frame, and the last frame predicts none.
            first = self._config.slots + len(prompt) - 1
            scores = query[:, first:-1] @ key.mT * query.shape[-1] ** -0.5
            future = scores.new_full(scores.shape[1:], -torch.inf).triu(first + 1)
            total = total - (scores + future).log_softmax(-1).gather(-1, targets[..., None]).sum()
        return total / len(queries)
