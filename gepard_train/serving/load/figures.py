"""From what each request heard to one level's figures, and their table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gepard_train.serving.load.player import Player

UNFINISHED = "unfinished when the time was up"


@dataclass
class Attempt:
    player: Player
    failure: str | None = None


def _percentiles(values: Sequence[float], *points: int) -> dict[str, float | None]:
    """Always a value that was measured, and never one between two that flatters the tail."""
    return {
        f"p{point}": round(float(np.percentile(values, point, method="lower" if point < 50 else "higher")), 2)
        if values
        else None
        for point in points
    }


def summarise(attempts: Sequence[Attempt], elapsed: float) -> dict[str, Any]:
    players = [attempt.player for attempt in attempts]
    audio = [1_000 * player.first_audio for player in players if player.first_audio is not None]
    audible = [1_000 * player.first_audible for player in players if player.first_audible is not None]
    return {
        "requests": len(attempts),
        "failures": dict(Counter(attempt.failure for attempt in attempts if attempt.failure).most_common()),
        "elapsed_seconds": round(elapsed, 2),
        "first_audio_ms": _percentiles(audio, 50, 95, 99),
        "first_audible_ms": _percentiles(audible, 50, 95, 99),
        "stream_speed": _percentiles([one.seconds / one.last_arrival for one in players if one.seconds], 50, 5),
        "total_speed": round(sum(player.seconds for player in players) / elapsed, 2),
        "underruns": sum(player.underruns for player in players),
        "streams_with_underruns": sum(player.underruns > 0 for player in players),
        "stalled_seconds": round(sum(player.stalled_seconds for player in players), 3),
    }


def _row(*cells: object) -> str:
    widths = (16, 9, 7, 26, 22, 9, 10)
    return f"{cells[0]!s:<{widths[0]}}" + "".join(f"{c!s:>{w}}" for c, w in zip(cells[1:], widths[1:], strict=True))


HEADING = _row("load", "requests", "failed", "first sound ms p50/95/99", "x real time p50/p5", "in all", "underruns")


def table_rows(load: str, figures: dict[str, Any]) -> str:
    def shown(name: str, digits: int) -> str:
        return " / ".join("-" if value is None else f"{value:.{digits}f}" for value in figures[name].values())

    failures, total = figures["failures"], f"{figures['total_speed']:.2f}"
    cells = (shown("first_audible_ms", 0), shown("stream_speed", 2), total, figures["underruns"])
    reasons = [f"  {count} x {reason}" for reason, count in list(failures.items())[:5]]
    return "\n".join([_row(load, figures["requests"], sum(failures.values()), *cells), *reasons])
