"""`report.html`: one file, with the verdict, the figures, and the worst clips side by side."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from gepard_train.audio.codecs import Codec
from gepard_train.audio.writing import mp3_bytes
from gepard_train.evaluation.checks import CLONING, COVERAGE, VOICE, Evidence
from gepard_train.evaluation.comparisons import Check, Comparison
from gepard_train.evaluation.results import systems
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.pages import charts, render
from gepard_train.scoring.failures import CLEAN
from gepard_train.scoring.panel import audio_of
from gepard_train.scoring.scores import Scored
from gepard_train.text.wer import marked_words

_LONGEST_PLAYER_SECONDS = 40


def _badness(check: Check, number: int) -> tuple[float, ...]:
    """A failure that the baseline does not share goes before one that it does."""
    one = check.candidate[number]
    if check.name in (VOICE, CLONING):
        return (-(one.score.similarity or 0), -(one.score.quality or 0))
    is_new = bool(check.baseline) and check.baseline[number].outcome == CLEAN  # type: ignore[index]
    return (one.outcome != CLEAN, one.outcome != CLEAN and is_new, one.errors.rate)


def _worst(check: Check, count: int) -> list[int]:
    """No text twice."""
    first: dict[str, int] = {}
    for number in sorted(range(len(check.candidate)), key=lambda number: _badness(check, number), reverse=True):
        first.setdefault(check.candidate[number].text, number)
    return list(first.values())[:count]


def _rows(check: Check, count: int, codec: Codec) -> list[dict[str, Any]]:
    def url(audio: Any) -> str:
        return render.data_url("audio/mpeg", mp3_bytes(audio[: _LONGEST_PLAYER_SECONDS * SAMPLE_RATE]))

    def player(one: Scored | None) -> dict[str, Any] | None:
        if one is None:
            return None
        return {
            "scored": one,
            "url": url(audio_of(one.sample, codec)),
            "words": marked_words(one.text, one.score.heard, one.language),
        }

    by_case = {
        name: {(one.text, one.sample.prompt.seed): one for one in samples} for name, samples in systems(check).items()
    }
    reference = cache(lambda voice: url(voice.audio(codec)) if voice and check.name in (VOICE, CLONING) else None)
    cases = [check.candidate[number].sample.prompt for number in _worst(check, count)]
    return [
        {"case": case, "reference": reference(case.voice)}
        | {
            "players": [
                player(samples.get((case.text, case.seed))) for name, samples in by_case.items() if name != "recordings"
            ]
        }
        for case in cases
    ]


def _charts(short: dict[str, Any]) -> list[charts.Chart]:
    failures = {
        system: [(one["tokens"], 100 * one["failures"] / one["clips"]) for one in found["by_length"]]
        for system, found in short.items()
    }
    entropies = {
        f"{system}, {kind}": list(enumerate(curve))
        for system, found in short.items()
        for kind, curve in found["entropy"].items()
        if curve
    }
    drawn = (
        ("Failures over all checks, %", "text tokens, before repetition", failures),
        ("Entropy of the first frames, nats a channel", "frame", entropies),
    )
    return [charts.lines(*chart) for chart in drawn if chart[2] and all(chart[2].values())]


def page(evidence: Evidence, comparisons: Sequence[Comparison], results: dict[str, Any], players: int) -> str:
    sections = [
        {
            "name": check.name,
            "covers": COVERAGE[check.name],
            "columns": [name for name in systems(check) if name != "recordings"],
            "rows": _rows(check, players, evidence.codec),
        }
        for check in evidence.checks
    ]
    return render.html(
        "evaluation.html",
        results=results,
        comparisons=comparisons,
        real=[name for name in ("ceiling", "recordings") if any(getattr(one, name) is not None for one in comparisons)],
        sections=sections,
        charts=_charts(results["short_phrases"]),
        repetition=evidence.models.candidate.config.repetition,
    )
