"""What a rollout is worth, and which rollouts of a group become pairs."""

from dataclasses import dataclass, replace

from gepard_train.preference.config import PairConfig, Reward
from gepard_train.preference.workspace import Pair, Rollout
from gepard_train.scoring.failures import WRONG_WORDS, Limits
from gepard_train.scoring.scores import Scored
from gepard_train.text.spoken_words import words
from gepard_train.text.wer import character_errors, spelt_as_in

# The starts of the terms' names that can get a rollout rejected though it has no fault. The other terms only decide
# which clean rollout is paired with which failed one, and how much the pair weighs.
_TELL_CLEAN_ROLLOUTS_APART = ("custom/",)


@dataclass(frozen=True)
class Rewarded:
    rollout: Rollout
    reward: float
    faults: tuple[str, ...]  # A rollout with none may be chosen.


def reward_terms(scored: Scored, weights: Reward) -> dict[str, float]:
    """The reward is the sum of these. Ours are costs, so a perfect rollout gets 0. Users' own are added as given."""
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


def can_reject_clean(scored: Scored, weights: Reward) -> bool:
    return any(name.startswith(_TELL_CLEAN_ROLLOUTS_APART) for name in reward_terms(scored, weights))


def forgiving_homophones(scored: Scored) -> Scored:
    """Whether a word is heard as "four" or "for" is the recogniser's guess, and nothing for the model to learn."""
    heard = spelt_as_in(scored.text, scored.score.heard, scored.language)
    return replace(scored, score=replace(scored.score, heard=heard))


def rewarded(group: int, scored: Scored, weights: Reward, max_wer: float, graded: bool = False) -> Rewarded:
    scored = forgiving_homophones(scored)
    sample = scored.sample
    rollout = Rollout(group, sample.prompt.sampling.is_guided, sample.stopped, sample.codes)
    faults = scored.faults(Limits(max_wer, weights.longest, weights.shortest))
    reward = sum(reward_terms(scored, weights).values())
    if graded:
        reward -= min(character_errors(scored.text, scored.score.heard, scored.language).rate, 1)
    return Rewarded(rollout, reward, faults)


def pair_up(group: list[Rewarded], config: PairConfig, may_reject_clean: bool = False) -> list[Pair]:
    """The best with the worst. Single-pass failures go first, since they are the ones that serving shows.

    A user's reward can tell clean rollouts apart, so with one they may be rejected too, after the failures.
    """
    good = sorted((one for one in group if not one.faults), key=lambda one: (-one.reward, not one.rollout.guided))
    bad = sorted((one for one in group if one.faults), key=lambda one: (one.rollout.guided, one.reward))
    if config.graded and not good:
        good = sorted((one for one in bad if one.faults == (WRONG_WORDS,)), key=lambda one: -one.reward)[:1]
    if may_reject_clean:
        bad += reversed(good[1:])
    pairs: list[Pair] = []
    for rejected in bad if good else ():
        # The good ones take turns, so that one rollout is not in every pair. Failing that, the best one.
        choices = (good[len(pairs) % len(good)], good[0])
        chosen = next((c for c in choices if c is not rejected and c.reward - rejected.reward >= config.min_gap), None)
        if chosen and len(pairs) < config.per_group:
            pairs.append(Pair(chosen.rollout.group, chosen.reward - rejected.reward, chosen.rollout, rejected.rollout))
    return pairs
