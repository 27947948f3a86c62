"""`results.json`: the verdict, every comparison and every clip."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from gepard_train.evaluation.cases import SHORT
from gepard_train.evaluation.checks import CLONING, VOICE, Evidence
from gepard_train.evaluation.comparisons import BETTER, WORSE, Check, Comparison, verdict
from gepard_train.evaluation.config import EvalConfig
from gepard_train.evaluation.lengths import failure_by_length, suggested_repetition
from gepard_train.evaluation.takes import CLEAN, ONSET_FRAMES, OUTCOMES, Take


def systems(check: Check) -> dict[str, list[Take]]:
    named = {name: getattr(check, name) for name in ("candidate", "baseline", "ceiling", "recordings")}
    return {name: takes for name, takes in named.items() if takes}


def _comparison(one: Comparison) -> dict[str, Any]:
    low, high = one.interval or (None, None)
    values = {name: getattr(one, name) for name in ("count", "candidate", "baseline", "ceiling", "recordings")}
    named = {"check": one.check, "measure": one.measure.name, "unit": one.measure.unit}
    return named | values | {"low": low, "high": high, "outcome": one.outcome, "decides": one.measure.decides}


def _clip(check: str, system: str, take: Take) -> dict[str, Any]:
    case, heard = take.case, asdict(take.heard)
    said = {"check": check, "system": system, "text": case.text, "voice": case.voice and case.voice.name}
    return said | {"heard": heard.pop("text"), "outcome": take.outcome, "wer": take.errors.rate} | heard


def _onset_entropy(takes: Sequence[Take]) -> list[float]:
    """The mean at each frame, over the takes that last that long."""
    curves = [take.entropy for take in takes if take.entropy is not None]
    frames = ([curve[frame] for curve in curves if frame < len(curve)] for frame in range(ONSET_FRAMES))
    return [float(np.mean(values)) for values in frames if values]


def _short_phrases(checks: Sequence[Check]) -> dict[str, Any]:
    short = next((check for check in checks if check.name == SHORT), None)
    found: dict[str, Any] = {}
    for system in ("candidate", "baseline"):
        if short and (takes := getattr(short, system)):
            spoken = [take for check in checks if check.name not in (VOICE, CLONING) for take in getattr(check, system)]
            counts, bins = Counter(take.outcome for take in takes), failure_by_length(spoken)
            found[system] = {
                "outcomes": {outcome: counts[outcome] for outcome in OUTCOMES},
                "by_length": list(map(asdict, bins)),
                "suggested_repetition": suggested_repetition(bins),
                "entropy": {
                    "clean": _onset_entropy([take for take in takes if take.outcome == CLEAN]),
                    "failed": _onset_entropy([take for take in takes if take.outcome != CLEAN]),
                },
            }
    return found


def _cloning_sentence(comparisons: Sequence[Comparison]) -> str | None:
    own = [one for one in comparisons if one.check == CLONING and one.interval]
    outcomes, figures = {one.outcome for one in own}, "; ".join(str(one).rpartition(" (")[0] for one in own)
    if not own:
        return None
    if WORSE in outcomes:
        return f"Zero-shot cloning with the base model beats the fine-tune in some respect: {figures}."
    if BETTER in outcomes:
        return f"The fine-tune beats zero-shot cloning: {figures}."
    return f"As far as these texts can tell, zero-shot cloning with the base model was already as good: {figures}."


def results(config: EvalConfig, evidence: Evidence, comparisons: Sequence[Comparison]) -> dict[str, Any]:
    outcome, sentence = verdict(comparisons)
    models = evidence.models
    return {
        "outcome": outcome,
        "verdict": sentence,
        "cloning": _cloning_sentence(comparisons),
        "notes": evidence.notes,
        "checkpoint": models.candidate.name,
        "fingerprint": models.candidate.fingerprint,
        "baseline": models.baseline and models.baseline.name,
        "base": models.base and models.base.name,
        "judges": config.judges.model_dump() | {"language": evidence.language},
        "comparisons": list(map(_comparison, comparisons)),
        "short_phrases": _short_phrases(evidence.checks),
        "clips": [
            _clip(check.name, system, take)
            for check in evidence.checks
            if check.name != VOICE
            for system, takes in systems(check).items()
            for take in takes
            if check.name != CLONING or system in ("candidate", "baseline")
        ],
    }
