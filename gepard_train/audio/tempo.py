"""Faster or slower speech at the same pitch, by ffmpeg's atempo, which repeats or skips whole periods."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import cast

import av
import numpy as np

from gepard_train.fsq import SAMPLE_RATE

# The filter drops what is left in its window at the end, so silence pushes that out.
_FLUSH = np.zeros(SAMPLE_RATE // 4, np.float32)
# It holds back as much as it was last given, so small blocks keep its delay short, and the same for any chunks.
_BLOCK = 256


class Tempo:
    """One utterance, in chunks of any size. The result is `1 / speed` as long, to the sample."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._taken = self._given = 0
        self._rest = _FLUSH[:0]
        self._graph = av.filter.Graph()
        source = self._graph.add_abuffer(
            format="flt", sample_rate=SAMPLE_RATE, layout="mono", time_base=Fraction(1, SAMPLE_RATE)
        )
        self._graph.link_nodes(source, self._graph.add("atempo", f"{speed:f}"), self._graph.add("abuffersink"))
        self._graph.configure()

    def _filtered(self, block: np.ndarray) -> Iterator[np.ndarray]:
        frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        self._graph.push(frame)
        with suppress(BlockingIOError):  # That is how it asks for more.
            while True:
                yield cast(av.AudioFrame, self._graph.pull()).to_ndarray()[0]

    def push(self, samples: np.ndarray, is_end: bool) -> np.ndarray:
        self._taken += len(samples)
        waiting = np.concatenate([self._rest, samples, _FLUSH[: len(_FLUSH) * is_end]], dtype=np.float32)
        whole = len(waiting) // _BLOCK * _BLOCK
        self._rest = waiting[whole:]
        parts = [part for block in waiting[:whole].reshape(-1, _BLOCK) for part in self._filtered(block)]
        stretched = np.concatenate([_FLUSH[:0], *parts])
        if is_end:
            stretched = stretched[: max(round(self._taken / self._speed) - self._given, 0)]
        self._given += len(stretched)
        return stretched


def at_speed(samples: np.ndarray, speed: float) -> np.ndarray:
    return samples if speed == 1 else Tempo(speed).push(samples, is_end=True)
