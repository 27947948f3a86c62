"""Cutting a long recording in its pauses, without ever holding all of it in memory."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from gepard_train.audio import levels, reading

LONGEST_SECONDS, PREFERRED_SECONDS = 30.0, 12.0
MAX_HOURS = 24
# A stop consonant's closure lasts up to 0.15 s, so a pause between words must be clearly longer.
PHRASE_PAUSE, _SHORTEST_PAUSE, _SENTENCE_PAUSE, _MARGIN = 0.24, 0.3, 1.0, 0.2
Span = tuple[int, int]


def _regrouped(blocks: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    held: list[np.ndarray] = []
    count = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count >= size:
            joined = np.concatenate(held)
            yield joined[:size]
            held, count = [joined[size:]], count - size
    if count:
        yield np.concatenate(held)


def _sounding(level: np.ndarray) -> np.ndarray:
    speech = np.percentile(level[level > level.max() - 45], 90)
    # Digital silence says nothing about the room's noise.
    noise = np.percentile(level[level > -95], 8)
    return level > np.clip(noise + 8, speech - 42, speech - 18)


def _split(span: Span, sounding: np.ndarray, level: np.ndarray, per_second: float) -> list[Span]:
    """In two at the best pause, or not at all. `span` begins and ends with sound."""
    start, end = span
    edges = np.flatnonzero(np.diff(sounding[start:end])) + start + 1
    begins, ends = edges[::2], edges[1::2]
    seconds, pauses = (end - start) / per_second, (ends - begins) / per_second
    must = seconds > LONGEST_SECONDS - 2 * _MARGIN
    if seconds > PREFERRED_SECONDS and len(pauses) and pauses.max() >= _SHORTEST_PAUSE:
        best = pauses.argmax()
        return [(start, int(begins[best])), (int(ends[best]), end)]
    if not must:
        return [span]
    # No real pause: take the quietest fifth of a second, away from the ends.
    quarter = (end - start) // 4
    cut = start + quarter + int(np.convolve(level[start + quarter : end - quarter], np.ones(10), "valid").argmin()) + 5
    loud = np.flatnonzero(sounding[start:end]) + start
    return [(start, int(loud[loud < cut][-1]) + 1), (int(loud[loud >= cut][0]), end)]


def find_clips(level: np.ndarray, per_second: float, always_at: float = _SENTENCE_PAUSE) -> list[Span]:
    """Spans of windows, in order, each of at most 30 s and with a margin of quiet around its speech.

    A pause of `always_at` seconds ends a span, however short that is.
    """
    if not len(level) or level.max() < levels.SILENT_DB:
        return []
    sounding = _sounding(level)
    loud = np.flatnonzero(sounding)
    phrases = np.split(loud, np.flatnonzero((np.diff(loud) - 1) / per_second >= always_at) + 1)
    pending, spans = [(int(phrase[0]), int(phrase[-1]) + 1) for phrase in reversed(phrases)], []
    while pending:
        parts = _split(pending.pop(), sounding, level, per_second)
        if len(parts) == 1:
            spans += parts
        else:
            pending += reversed(parts)
    spans = [(start, end) for start, end in spans if sounding[start:end].sum() >= 0.1 * per_second]  # Not clicks.
    middles = [0, *((a[1] + b[0]) // 2 for a, b in pairwise(spans)), len(level)]
    margin = int(_MARGIN * per_second)
    return [(max(s - margin, middles[i]), min(e + margin, middles[i + 1])) for i, (s, e) in enumerate(spans)]


def excerpts(path: Path, spans: Iterable[tuple[float, float]]) -> Iterator[np.ndarray]:
    """The samples of spans in seconds, which are in order and apart. One pass, since seeking in an MP3 reads it all."""
    with reading.opened(path) as (rate, blocks):
        block, position = np.zeros((0, 1), np.float32), 0  # The position is that of the block's first sample.
        for start, end in spans:
            first, last = round(start * rate), round(end * rate)
            parts = []
            while True:
                if len(part := block[max(first - position, 0) : max(last - position, 0)]):
                    parts.append(part)
                if position + len(block) >= last or (following := next(blocks, None)) is None:
                    break
                block, position = following, position + len(block)
            yield reading.to_recording(np.concatenate(parts or [block[:0]]), rate).samples


def cut_in_pauses(path: Path, always_at: float = _SENTENCE_PAUSE) -> Iterator[tuple[float, np.ndarray]]:
    """Each clip's start in seconds, and its samples at 22,050 Hz. The file is read twice."""
    with reading.opened(path) as (rate, blocks):
        window, measured = max(rate // 50, 1), []
        for chunk in _regrouped(blocks, 500 * window):
            measured.append(levels.window_levels(np.nan_to_num(reading.mono(chunk)), window))
            if len(measured) > MAX_HOURS * 360:
                raise reading.BadAudio("too long", f"over {MAX_HOURS} hours; split the file")
    found = find_clips(np.concatenate(measured or [np.zeros(0)]), rate / window, always_at)
    spans = [(start * window / rate, end * window / rate) for start, end in found]
    yield from zip((start for start, _ in spans), excerpts(path, spans), strict=True)
