"""What a rollout is worth. DPO ranks rollouts by their costs, and GRPO weighs them by rewards from 0 to 1."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gepard_train.methods.config import RewardWeights
from gepard_train.methods.dpo.config import Reward
from gepard_train.scoring.panel import Scored
from gepard_train.synthesis.samples import Sample
from gepard_train.text.spoken_words import words
from gepard_train.text.wer import character_errors, spelt_as_in

# Two good readings of a text differ by about this much, so it costs nothing.
_FREE_SHARE = 0.05
_FREE_SECONDS = 0.1
_LOWEST_MOS = 1
_HIGHEST_MOS = 5


def forgiving_homophones(scored: Scored) -> Scored:
    """Whether a word is heard as "four" or "for" is the recogniser's guess, and nothing for the model to learn."""
    heard = spelt_as_in(scored.text, scored.score.heard, scored.language)
    return replace(scored, score=replace(scored.score, heard=heard))


def costs(scored: Scored, weights: Reward) -> dict[str, float]:
    """DPO's reward is the sum of these, so a perfect rollout gets 0. Users' own are added as given."""
    score = scored.score
    seconds_over = max(score.seconds - weights.longest * scored.expected_seconds, 0)
    is_too_short = score.seconds < weights.shortest * scored.expected_seconds
    terms = {
        "wer": -scored.errors.rate,
        "overrun": -weights.overrun * seconds_over,
        "too_short": -weights.too_short * is_too_short,
        "nothing_heard": -weights.nothing_heard * (not words(score.heard, scored.language)),
        "speaker": 0.0 if score.similarity is None else -weights.speaker * (1 - score.similarity),
    }
    return terms | {f"custom/{name}": value for name, value in score.custom.items()}


def starting_seconds(start: Sample, expected_seconds: float) -> float:
    """How long the starting model takes. Where it runs on or breaks off, that is no pace to keep."""
    if not start.stopped:
        return expected_seconds
    return min(max(start.seconds, 0.3 * expected_seconds), 1.5 * expected_seconds)


def _pace(seconds: float, start_seconds: float) -> float:
    excess = abs(seconds - start_seconds) - _FREE_SHARE * start_seconds - _FREE_SECONDS
    return 1 - min(max(excess / start_seconds, 0), 1)


def reward_terms(scored: Scored, start_seconds: float, weights: RewardWeights) -> dict[str, float]:
    """Each of GRPO's rewards by its name, before it is weighted. A clip that never stopped gets 0 of each."""
    score = forgiving_homophones(scored).score
    cer = min(character_errors(scored.text, score.heard, scored.language).rate, 1)
    is_intelligible = cer <= weights.max_cer
    mos = score.quality or _LOWEST_MOS
    ours = {
        "intelligibility": 1 - cer,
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
