"""What a rollout is worth, and which rollouts of a group become pairs."""

from dataclasses import dataclass

from gepard_train.preference.config import PairConfig, Reward
from gepard_train.preference.workspace import Pair, Rollout, Score
from gepard_train.wer import word_errors, words


@dataclass(frozen=True)
class Verdict:
    rollout: Rollout
    reward: float
    faults: tuple[str, ...]  # The gates that it fails. A rollout with none may be chosen.


def judge(text: str, rollout: Rollout, score: Score, expected: float, weights: Reward, max_wer: float) -> Verdict:
    wer, seconds = word_errors(text, score.heard).rate, rollout.seconds
    overrun = max(seconds - weights.longest * expected, 0)
    faults = {
        "capped": not rollout.stopped,
        "too long": overrun > 0,
        "too short": seconds < weights.shortest * expected,
        "nothing heard": not words(score.heard),
        "wrong words": wer > max_wer,
    }
    cost = wer + weights.overrun * overrun + weights.too_short * faults["too short"]
    cost += weights.nothing_heard * faults["nothing heard"]
    if score.similarity is not None:
        cost += weights.speaker * (1 - score.similarity)
    return Verdict(rollout, -cost, tuple(name for name, failed in faults.items() if failed))


def pair_up(verdicts: list[Verdict], config: PairConfig) -> list[Pair]:
    """The best with the worst. Single-pass failures go first, since they are the ones that serving shows."""
    good = sorted((v for v in verdicts if not v.faults), key=lambda v: (-v.reward, not v.rollout.guided))
    bad = sorted((v for v in verdicts if v.faults), key=lambda v: (v.rollout.guided, v.reward))
    pairs: list[Pair] = []
    for rejected in bad if good else ():
        chosen = next(
            (v for v in (good[len(pairs) % len(good)], good[0]) if v.reward - rejected.reward >= config.min_gap), None
        )
        if chosen and len(pairs) < config.per_group:
            pairs.append(Pair(chosen.rollout.group, chosen.reward - rejected.reward, chosen.rollout, rejected.rollout))
    return pairs
