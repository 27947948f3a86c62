"""Why short phrases fail: failure against the text's length, and how unsure a model is in its first frames."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gepard_train.devices import autocast
from gepard_train.model.gepard import by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.scoring.failures import CLEAN
from gepard_train.scoring.panel import Scored
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.samples import Sample, prefix_for

_BIN_STARTS = (1, 2, 3, 4, 5, 7, 9, 13, 17, 25)
# Longer texts fail for other reasons, and by the share of words wrong.
_LONGEST = 48
_FEWEST_CLIPS, _NOTABLE_EXCESS = 8, 0.15
# The published thresholds are 13 and 16.
_TARGET_MARGIN = 3
ONSET_FRAMES = 20
_BATCH = 32


@dataclass(frozen=True)
class LengthBin:
    tokens: int  # The fewest in it.
    clips: int
    failures: int


def failure_by_length(samples: Iterable[Scored]) -> list[LengthBin]:
    failed: dict[int, list[bool]] = {}
    for one in samples:
        tokens = one.sample.text_tokens
        if 0 < tokens <= _LONGEST:
            start = _BIN_STARTS[bisect_right(_BIN_STARTS, tokens) - 1]
            failed.setdefault(start, []).append(one.outcome != CLEAN)
    return [LengthBin(tokens, len(failed[tokens]), sum(failed[tokens])) for tokens in sorted(failed)]


def suggested_repetition(bins: list[LengthBin]) -> dict[str, int] | None:
    """Thresholds that cover every length which fails notably more often than the longer ones, if any does."""
    for place in reversed(range(len(bins) - 1)):
        own, longer = bins[place], bins[place + 1 :]
        clips, failures = sum(one.clips for one in longer), sum(one.failures for one in longer)
        if min(own.clips, clips) >= _FEWEST_CLIPS and own.failures / own.clips > failures / clips + _NOTABLE_EXCESS:
            end = _BIN_STARTS[bisect_right(_BIN_STARTS, own.tokens)]
            return {"apply_below": end, "target_text_tokens": end + _TARGET_MARGIN}
    return None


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
