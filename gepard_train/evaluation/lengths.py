"""Failure against the length of the text, and the repetition thresholds that it suggests."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from gepard_train.scoring.failures import CLEAN
from gepard_train.scoring.scores import Scored

_BIN_STARTS = (1, 2, 3, 4, 5, 7, 9, 13, 17, 25)
# Longer texts fail for other reasons, and by the share of words wrong.
_LONGEST = 48
_FEWEST_CLIPS, _NOTABLE_EXCESS = 8, 0.15
# The published thresholds are 13 and 16.
_TARGET_MARGIN = 3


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
