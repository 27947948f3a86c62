"""Speaking a benchmark's list, in which every row may have a voice and a language of its own."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gepard_train import console
from gepard_train.synthesis.api import BATCH_SIZE, Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import Speaker
from gepard_train.synthesis.long_text import WINDOW
from gepard_train.synthesis.request import Request


class Utterance(NamedTuple):
    spoken: str
    reference: str | Path | Speaker | None
    tag: str | None  # None is the model's own, and "" is no tag.


def speak_in_voices(
    voice: Synthesiser, utterances: Sequence[Utterance], sampling: Sampling, seed: int | None
) -> Iterator[Request]:
    """Different voices share a batch. Utterance number i sounds as it would alone with `seed + i`."""
    prefix_of = lru_cache(WINDOW)(voice.reference_prefix)
    for start in range(0, len(utterances), WINDOW):
        if len(utterances) > BATCH_SIZE:
            console.say(f"Speaking: {start:,} of {len(utterances):,} utterances are done.")
        requests = [
            voice.request(spoken, prefix_of(reference), sampling, None if seed is None else seed + number, tag)
            for number, (spoken, reference, tag) in enumerate(utterances[start : start + WINDOW], start)
        ]
        voice.run(requests)
        yield from requests
