"""What a rollout is worth. Each of our rewards is from 0 to 1, and more is better."""

import math
from collections.abc import Sequence

import numpy as np

from gepard_train.preference.online.config import RewardWeights
from gepard_train.preference.reward import forgiving_homophones
from gepard_train.scoring.scores import Scored
from gepard_train.synthesis.samples import Sample
from gepard_train.text.wer import character_errors

# Two good readings of a text differ by about this much, so it costs nothing.
_FREE_SHARE = 0.05
_FREE_SECONDS = 0.1
_LOWEST_MOS = 1
_HIGHEST_MOS = 5


def starting_seconds(start: Sample, expected_seconds: float) -> float:
    """How long the starting model takes. Where it runs on or breaks off, that is no pace to keep."""
    if not start.stopped:
        return expected_seconds
    return min(max(start.seconds, 0.3 * expected_seconds), 1.5 * expected_seconds)


def _pace(seconds: float, start_seconds: float) -> float:
    excess = abs(seconds - start_seconds) - _FREE_SHARE * start_seconds - _FREE_SECONDS
    return 1 - min(max(excess / start_seconds, 0), 1)


def reward_terms(scored: Scored, start_seconds: float, weights: RewardWeights) -> dict[str, float]:
    """Each reward by its name, before it is weighted. A clip that never stopped gets 0 of each."""
    score = forgiving_homophones(scored).score
    cer = min(character_errors(scored.text, score.heard, scored.language).rate, 1)
    is_intelligible = cer <= weights.max_cer
    mos = score.quality or _LOWEST_MOS
    ours = {
        "intelligibility": 1 - cer,
        "likelihood": 0 if score.text_log_probability is None else math.exp(score.text_log_probability),
        "similarity": is_intelligible * max(score.similarity or 0, 0),
        "quality": is_intelligible * (mos - _LOWEST_MOS) / (_HIGHEST_MOS - _LOWEST_MOS),
        "pace": _pace(scored.sample.seconds, start_seconds),
    }
    terms = {name: value for name, value in ours.items() if getattr(weights, name)}
    terms |= {f"custom/{name}": value for name, value in score.custom.items()}
    return {name: float(value) * scored.sample.stopped for name, value in terms.items()}


def _weight(name: str, weights: RewardWeights) -> float:
    kind, _, label = name.partition("/")
    return weights.custom.get(label, 1.0) if kind == "custom" else getattr(weights, name)


def group_rewards(terms: Sequence[dict[str, float]], stopped: Sequence[bool], weights: RewardWeights) -> np.ndarray:
    """The weighted sums. A user's reward may be negative, and a clip that never stopped must still not beat it."""
    sums = np.array([sum(_weight(name, weights) * value for name, value in one.items()) for one in terms], float)
    return np.where(stopped, sums, min(sums.min(), 0))
