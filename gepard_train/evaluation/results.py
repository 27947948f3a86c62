"""`results.json`: the verdict, every comparison and every clip."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from gepard_train.audio.pronunciation import count_alike
from gepard_train.audio.writing import write_wav
from gepard_train.evaluation.cases import HELD_OUT, SHORT, TERMS, case_of
from gepard_train.evaluation.checks import CLONING, GOALS, VOICE, Evidence
from gepard_train.evaluation.config import EvalConfig
from gepard_train.evaluation.short_phrases import ONSET_FRAMES, failure_by_length, suggested_repetition
from gepard_train.evaluation.verdict import Check, compare, sensitivity, verdict
from gepard_train.scoring import measures, table
from gepard_train.scoring.comparisons import BETTER, WORSE, Comparison
from gepard_train.scoring.failures import CLEAN, OUTCOMES
from gepard_train.scoring.panel import Scored


def systems(check: Check) -> dict[str, list[Scored]]:
    named = {name: getattr(check, name) for name in ("candidate", "baseline", "ceiling", "recordings")}
    return {name: samples for name, samples in named.items() if samples}


def _comparison(one: Comparison) -> dict[str, Any]:
    low, high = one.interval or (None, None)
    values = {name: getattr(one, name) for name in ("count", "candidate", "baseline", "ceiling", "recordings")}
    values["detectable"] = one.detectable
    named = {"check": one.check, "measure": one.measure.name, "unit": one.measure.unit}
    return named | values | {"low": low, "high": high, "outcome": one.outcome, "decides": one.measure.decides}


def _all_samples(checks: Sequence[Check]) -> Iterator[tuple[str, str, Scored]]:
    """With the names of their check and system. Two checks that share samples list them once."""
    for check in checks:
        for system, samples in systems(check).items():
            if check.name != VOICE and (check.name != CLONING or system in ("candidate", "baseline")):
                yield from ((check.name, system, one) for one in samples)


def table_rows(evidence: Evidence) -> Iterator[table.Row]:
    for check, system, one in _all_samples(evidence.checks):
        wav = case_of(one.sample).wav
        yield {"check": check, "system": system, "name": wav and wav.stem} | table.scored_row(one)


def write_audio(evidence: Evidence, folder: Path) -> None:
    """The first check's clips, in a folder for each model."""
    check = evidence.checks[0]
    for system, samples in {"candidate": check.candidate, "baseline": check.baseline or []}.items():
        for number, one in enumerate(samples, 1):
            wav = case_of(one.sample).wav or f"{number:04}.wav"
            write_wav(folder / system / wav, evidence.codec.decode(one.sample.codes))


def _ranking(evidence: Evidence) -> list[dict[str, Any]]:
    """A row for each model, with the 95% interval of its WER less that of the first."""
    first = next(iter(evidence.ranked.values()), [])
    rows = []
    for name, samples in evidence.ranked.items():
        change = compare(Check(name, (), samples, first), measures.WER) if samples is not first else None
        rows.append({"checkpoint": name, **measures.figures(samples), "wer_change": change and change.interval})
    return rows


def _onset_entropy(curves: Sequence[np.ndarray]) -> list[float]:
    """The mean at each frame, over the samples that last that long."""
    frames = ([curve[frame] for curve in curves if frame < len(curve)] for frame in range(ONSET_FRAMES))
    return [float(np.mean(values)) for values in frames if values]


def _short_phrases(evidence: Evidence) -> dict[str, Any]:
    checks, entropies = evidence.checks, evidence.entropies
    short = next((check for check in checks if check.name == SHORT), None)
    found: dict[str, Any] = {}
    for system in ("candidate", "baseline"):
        if short and (samples := getattr(short, system)):
            spoken = [one for check in checks if check.name not in (VOICE, CLONING) for one in getattr(check, system)]
            counts, bins = Counter(one.outcome for one in samples), failure_by_length(spoken)
            found[system] = {
                "outcomes": {outcome: counts[outcome] for outcome in OUTCOMES},
                "by_length": list(map(asdict, bins)),
                "suggested_repetition": suggested_repetition(bins),
                "entropy": {
                    "clean": _onset_entropy([entropies[one.sample] for one in samples if one.outcome == CLEAN]),
                    "failed": _onset_entropy([entropies[one.sample] for one in samples if one.outcome != CLEAN]),
                },
            }
    return found


def _terms(evidence: Evidence) -> list[dict[str, Any]]:
    """A row for each. The counts are of the sentences, or the recordings, in which it sounds as it should."""
    check = next((check for check in evidence.checks if check.name == TERMS), None)
    lexicon, rows = evidence.models.candidate.config.lexicon, []
    for term in evidence.terms if check else ():
        assert check is not None
        row: dict[str, Any] = {"term": term.written, "respelt": lexicon.get(term.written)}
        for system, samples in systems(check).items():
            said = [one.terms_said[term] for one in samples if term in one.terms_said]
            row[system] = [sum(said), len(said)]
        if row["candidate"][1]:
            recordings = [count_alike(term.examples), len(term.examples)]
            rows.append(row | {"recordings": recordings, "heard_as": list(term.heard)})
    return rows


def _speakers(evidence: Evidence) -> list[dict[str, Any]]:
    """A row for each that the candidate carries and was heard as, on their own held-out texts."""
    by_name: dict[str, list[Scored]] = {}
    for one in (one for check in evidence.checks if check.name == HELD_OUT for one in check.candidate):
        if (voice := one.sample.prompt.voice) and voice.is_carried:
            by_name.setdefault(voice.name, []).append(one)
    return [{"speaker": name, "clips": len(own), **measures.figures(own)} for name, own in sorted(by_name.items())]


def is_of_enrolment(evidence: Evidence) -> bool:
    """Whether the check against cloning sets enrolled voices, and not a fine-tune, against it."""
    voices = [one.sample.prompt.voice for check in evidence.checks if check.name == CLONING for one in check.candidate]
    return bool(voices) and all(voice and voice.enrolled for voice in voices)


def _cloning_sentence(comparisons: Sequence[Comparison], is_enrolled: bool) -> str | None:
    ours = "enrolled voice" if is_enrolled else "fine-tune"
    cloning = "zero-shot cloning" if is_enrolled else "zero-shot cloning with the base model"
    own = [one for one in comparisons if one.check == CLONING and one.interval]
    outcomes, figures = {one.outcome for one in own}, "; ".join(str(one).rpartition(" (")[0] for one in own)
    if not own:
        return None
    if WORSE in outcomes:
        return f"{cloning.capitalize()} beats the {ours} in some respect: {figures}."
    if BETTER in outcomes and any(one.may_hide_a_rise for one in own):
        return f"The {ours} is closer to the voice than zero-shot cloning, but its WER is uncertain: {figures}."
    if BETTER in outcomes:
        return f"The {ours} beats zero-shot cloning: {figures}."
    return f"As far as these texts can tell, {cloning} was already as good: {figures}."


def results(config: EvalConfig, evidence: Evidence, comparisons: Sequence[Comparison]) -> dict[str, Any]:
    goal = GOALS.get(config.goal or "")
    outcome, sentence = verdict(comparisons, goal)
    models = evidence.models
    return {
        "outcome": outcome,
        "verdict": sentence,
        "goal": goal,
        "is_rejected": config.decides and outcome == WORSE,
        "sensitivity": sensitivity(comparisons),
        "cloning": _cloning_sentence(comparisons, is_of_enrolment(evidence)),
        "notes": evidence.notes,
        "checkpoint": models.candidate.name,
        "fingerprint": models.candidate.fingerprint,
        "baseline": models.baseline and models.baseline.name,
        "base": models.base and models.base.name,
        "judges": config.judges.model_dump() | {"language": evidence.language},
        "comparisons": list(map(_comparison, comparisons)),
        "similarity_of_other_speakers": evidence.other_speakers,
        "short_phrases": _short_phrases(evidence),
        "terms": _terms(evidence),
        "speakers": _speakers(evidence),
        "ranking": _ranking(evidence),
        "clips": [{key: value for key, value in row.items() if key != "codes"} for row in table_rows(evidence)],
    }
