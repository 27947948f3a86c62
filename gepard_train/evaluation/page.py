"""`report.html`: one file, with the verdict, a typical text to hear, the figures, and the worst clips."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any

from gepard_train.audio.codecs import Codec
from gepard_train.audio.writing import mp3_bytes
from gepard_train.evaluation.cases import TERMS
from gepard_train.evaluation.checks import CLONING, COVERAGE, VOICE, Evidence
from gepard_train.evaluation.results import is_of_enrolment, systems
from gepard_train.evaluation.verdict import Check, leading_check, unit_of
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.pages import charts, render
from gepard_train.scoring.comparisons import Comparison
from gepard_train.scoring.failures import CAPPED, CLEAN, CUT_SHORT, NOTHING_HEARD, RUNAWAY, WRONG_WORDS
from gepard_train.scoring.measures import SIMILARITY, Measure
from gepard_train.scoring.panel import Scored, audio_of
from gepard_train.text.sounds import holds
from gepard_train.text.wer import marked_words

_LONGEST_PLAYER_SECONDS = 40
# What the page calls each system, in the order of its players in every section.
_SYSTEMS = {
    "baseline": "Baseline",
    "candidate": "This model",
    "ceiling": "The speaker, through the codec",
    "recordings": "The speaker, as recorded",
}
_AGAINST_CLONING = {"baseline": "Base model, cloning"}
_ENROLLED_AGAINST_CLONING = {"baseline": "Cloning one clip", "candidate": "The enrolled voice"}
_ENROLMENT_COVERS = "The enrolled voice, against the same model cloning the clip that the enrolment started from."
_OUTCOMES = {
    CLEAN: "no failure",
    CAPPED: "never stopped",
    RUNAWAY: "ran on too long",
    NOTHING_HEARD: "no words heard",
    CUT_SHORT: "cut short",
    WRONG_WORDS: "many words wrong",
}
# By a measure's name. The page explains those that it shows.
_MEANINGS = {
    "WER": "Word error rate: the share of words that a recogniser heard wrongly, missed or added. Lower is better.",
    "WER, Whisper-normalised": "The same, counted as papers count it. It takes no part in the verdict.",
    "CER": "Character error rate: the same by letters, so that a near miss counts for little. Lower is better.",
    "WER without digits": "The WER of the words alone. A recogniser is least reliable in how it writes numbers.",
    "digit errors": "The same for the digits alone.",
    "clips that never stop": "The model went on to the limit on length, and was cut off there.",
    "clips cut short": "The model stopped before the end of its text.",
    "failures": "Clips that never stopped, ran on, were cut short, or had over a fifth of their words wrong.",
    "terms missed": "The share of your terms that did not sound as in your recordings, or as you respelt them.",
    "speaker similarity": "How like the reference a clip sounds to a speaker recognition model. Higher is closer.",
    "DNSMOS": "A model's guess at how listeners would rate the sound, from 1 (bad) to 5 (clean). It ignores the words.",
    "speaking rate": "The right rate is the speaker's own, or else the baseline's.",
    "time in pauses": "Gaps of a quarter of a second or more. The right share is the speaker's own.",
    "pitch range": "How far the pitch moves within a clip. The right range is the speaker's own.",
    "leading silence": "The wait before the first word. A listener hears it as delay.",
}
# By its direction, for a measure that has no entry above.
_DIRECTIONS = {
    1: "Higher is better.",
    -1: "Lower is better.",
    0: "The right value is the speaker's own, or else the baseline's.",
}


def _meaning(measure: Measure) -> str:
    return _MEANINGS.get(measure.name, _DIRECTIONS[measure.direction])


def _columns(check: Check) -> list[str]:
    """The real speech has one player, since the recording and its round trip say the same."""
    return [name for name in _SYSTEMS if name in systems(check) and name != "recordings"]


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


def _typical(check: Check) -> int:
    """The median text, among those that the speaker said too, if there are any."""
    real = {one.text for one in check.ceiling}
    numbers = [number for number, one in enumerate(check.candidate) if one.text in real or not real]
    numbers = sorted(numbers or range(len(check.candidate)), key=lambda number: _badness(check, number))
    return numbers[len(numbers) // 2]


def _url(audio: Any) -> str:
    return render.data_url("audio/mpeg", mp3_bytes(audio[: _LONGEST_PLAYER_SECONDS * SAMPLE_RATE]))


def _term_players(evidence: Evidence, terms: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each term, the same sentence from each model, and one of the user's recordings."""
    check = next(check for check in evidence.checks if check.name == TERMS)
    players: dict[str, dict[str, str]] = {term: {} for term in terms}
    for term, (system, samples) in product(terms, systems(check).items()):
        if first := next((one for one in samples if holds(one.text, term, one.language)), None):
            players[term][system] = _url(audio_of(first.sample, evidence.codec))
    for term in players.keys() & evidence.term_recordings.keys():
        players[term]["ceiling"] = _url(audio_of(evidence.term_recordings[term], evidence.codec))
    return players


def _rows(check: Check, numbers: Sequence[int], codec: Codec) -> list[dict[str, Any]]:
    def player(one: Scored | None) -> dict[str, Any] | None:
        if one is None:
            return None
        return {
            "scored": one,
            "url": _url(audio_of(one.sample, codec)),
            "words": marked_words(one.text, one.score.heard, one.language),
        }

    by_case = {
        name: {(one.text, one.sample.prompt.seed): one for one in samples} for name, samples in systems(check).items()
    }
    reference = cache(lambda voice: _url(voice.audio(codec)[0]) if voice and check.name in (VOICE, CLONING) else None)
    cases = [check.candidate[number].sample.prompt for number in numbers]
    return [
        {
            "case": case,
            "reference": reference(case.voice),
            "players": {name: player(by_case[name].get((case.text, case.seed))) for name in _columns(check)},
        }
        for case in cases
    ]


def _similarity(comparisons: Sequence[Comparison]) -> Comparison | None:
    """That of the most clips."""
    return max((one for one in comparisons if one.measure is SIMILARITY), key=lambda one: one.count, default=None)


def _charts(short: dict[str, Any]) -> list[charts.Chart]:
    failures = {
        _SYSTEMS[system]: [(one["tokens"], 100 * one["failures"] / one["clips"]) for one in found["by_length"]]
        for system, found in short.items()
    }
    entropies = {
        f"{_SYSTEMS[system]}, {kind} clips": list(enumerate(curve))
        for system, found in short.items()
        for kind, curve in found["entropy"].items()
        if curve
    }
    drawn = (
        ("Failures over all checks, %", "text tokens, before repetition", failures),
        ("Uncertainty in the first frames (entropy, nats)", "frame", entropies),
    )
    return [charts.lines(*chart) for chart in drawn if chart[2] and all(chart[2].values())]


def page(evidence: Evidence, comparisons: Sequence[Comparison], results: dict[str, Any], players: int) -> str:
    is_enrolled = is_of_enrolment(evidence)
    covers = COVERAGE | ({CLONING: _ENROLMENT_COVERS} if is_enrolled else {})
    titles = {check.name: _SYSTEMS for check in evidence.checks}
    titles[CLONING] = _SYSTEMS | (_ENROLLED_AGAINST_CLONING if is_enrolled else _AGAINST_CLONING)
    sections = [
        {
            "name": check.name,
            "covers": covers[check.name],
            "rows": [] if check.name == TERMS else _rows(check, _worst(check, players), evidence.codec),
        }
        for check in evidence.checks
    ]
    terms = [row["term"] for row in results.get("terms", ())]
    leading = leading_check(comparisons, results.get("goal"))
    first = next((check for check in evidence.checks if check.name == leading), evidence.checks[0])
    short = {name: results["short_phrases"][name] for name in _SYSTEMS if name in results["short_phrases"]}
    return render.html(
        "evaluation.html",
        results=results,
        comparisons=comparisons,
        real=[name for name in ("ceiling", "recordings") if any(getattr(one, name) is not None for one in comparisons)],
        first={"name": first.name, "rows": _rows(first, [_typical(first)] if players else [], evidence.codec)},
        sections=sections,
        term_players=_term_players(evidence, terms) if terms and players else {},
        unit_of=unit_of,
        titles=_SYSTEMS,
        titles_in=titles,
        outcomes=_OUTCOMES,
        meanings={one.measure.name: _meaning(one.measure) for one in comparisons},
        similarity=_similarity(comparisons),
        short=short,
        charts=_charts(short),
        repetition=evidence.models.candidate.config.repetition,
    )
