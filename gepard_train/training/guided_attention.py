"""The alignment loss: two heads in each middle layer learn to attend to the text that is about to be said.

Left alone, a small model takes most of its training to find that out, and goes on skipping and repeating words. The
loss acts in training only. The checkpoint and the decode loop stay as they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gepard_train.corpus.examples import Examples
from gepard_train.devices import to_device
from gepard_train.model.config import GepardConfig
from gepard_train.model.sequence import Packed
from gepard_train.training.aligner import Aligner

_CLIPS_TO_FIT = 1_500
# The first head looks at the next frame's token. The second looks one further, since a sound depends on what follows.
_LOOK_AHEAD = np.array([0, 1])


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
