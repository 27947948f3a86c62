"""Cutting a long recording in its pauses, without ever holding all of it in memory."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from gepard_train.audio import levels, reading

LONGEST_SECONDS, PREFERRED_SECONDS = 30.0, 12.0
MAX_HOURS = 24
# A stop consonant's closure lasts up to 0.15 s, so a pause between words must be clearly longer.
_SHORTEST_PAUSE, _SENTENCE_PAUSE, _MARGIN = 0.3, 1.0, 0.2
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
    needed = _SHORTEST_PAUSE if seconds > PREFERRED_SECONDS else _SENTENCE_PAUSE
    if len(pauses) and pauses.max() >= needed:
        best = pauses.argmax()
        return [(start, int(begins[best])), (int(ends[best]), end)]
    if not must:
        return [span]
    # No real pause: take the quietest fifth of a second, away from the ends.
    quarter = (end - start) // 4
    cut = start + quarter + int(np.convolve(level[start + quarter : end - quarter], np.ones(10), "valid").argmin()) + 5
    loud = np.flatnonzero(sounding[start:end]) + start
    return [(start, int(loud[loud < cut][-1]) + 1), (int(loud[loud >= cut][0]), end)]


def find_clips(level: np.ndarray, per_second: float) -> list[Span]:
    """Spans of windows, in order, each of at most 30 s and with a margin of quiet around its speech."""
    if not len(level) or level.max() < levels.SILENT_DB:
        return []
    sounding = _sounding(level)
    loud = np.flatnonzero(sounding)
    pending, spans = [(int(loud[0]), int(loud[-1]) + 1)], []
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


def cut_in_pauses(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Each clip's start in seconds, and its samples at 22,050 Hz. The file is read twice."""
    with reading.opened(path) as (rate, blocks):
        window, measured = max(rate // 50, 1), []
        for chunk in _regrouped(blocks, 500 * window):
            measured.append(levels.window_levels(np.nan_to_num(reading.mono(chunk)), window))
            if len(measured) > MAX_HOURS * 360:
                raise reading.BadAudio("too long", f"over {MAX_HOURS} hours; split the file")
    spans = find_clips(np.concatenate(measured or [np.zeros(0)]), rate / window)
    with reading.opened(path) as (rate, blocks):
        held: list[np.ndarray] = []
        upcoming = iter(spans)
        span = next(upcoming, None)
        for index, piece in enumerate(_regrouped(blocks, window)):
            if span is None:
                return
            if index >= span[0]:
                held.append(piece)
            if index + 1 == span[1]:
                yield span[0] * window / rate, reading.to_recording(np.concatenate(held), rate).samples
                held, span = [], next(upcoming, None)
