"""How unsure a model is in the first frames of a sample. One that has lost its text is unsure from the start."""

from collections.abc import Sequence

import numpy as np
import torch

from gepard_train.devices import autocast
from gepard_train.model.frames import by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.samples import Sample, prefix_for

ONSET_FRAMES = 20
_BATCH = 32


@torch.no_grad()
def onset_entropies(speaker: Synthesiser, samples: Sequence[Sample]) -> dict[Sample, np.ndarray]:
    """For each first frame, in nats a channel. It is that of the text branch, before temperature and guidance."""
    model = speaker.model
    one_for_each_voice = {sample.prompt.voice: sample.prompt for sample in samples}
    prefix_of = {voice: prefix_for(speaker, prompt) for voice, prompt in one_for_each_voice.items()}
    found: dict[Sample, np.ndarray] = {}
    for start in range(0, len(samples), _BATCH):
        batch = samples[start : start + _BATCH]
        rows = [Row(speaker.prompt(s.prompt.text, s.prompt.language), s.codes[:ONSET_FRAMES][:-1]) for s in batch]
        prefixes = torch.stack([prefix_of[s.prompt.voice] for s in batch])
        packed = pack(rows, model.config.slots, model.device)
        with autocast(model.device, speaker.dtype):
            logits = model.decoder(packed, prefixes)
        entropy = torch.special.entr(by_channel(logits.codes).softmax(-1)).sum(-1).mean(-1).cpu()
        parts = entropy.split([frames + 1 for frames in packed.frame_counts])
        found |= {sample: part.numpy() for sample, part in zip(batch, parts, strict=True)}
    return found
