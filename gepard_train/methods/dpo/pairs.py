"""The third stage: pairs of a good and a bad rollout, with the frozen model's log-likelihoods."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from gepard_train import console, files
from gepard_train.corpus.sampler import divide
from gepard_train.devices import autocast, choose_device, compute_dtype
from gepard_train.methods.dpo.config import DpoConfig, PairConfig, Reward
from gepard_train.methods.dpo.objective import PairLikelihoods, pair_cost
from gepard_train.methods.dpo.workspace import NoPairs, NothingFails, Pair, Rollout, Workspace
from gepard_train.methods.rewards import costs, forgiving_homophones
from gepard_train.model.loading import load_model
from gepard_train.model.sources import Source, saved_steps
from gepard_train.scoring.failures import Limits
from gepard_train.scoring.panel import Scored

# The starts of the terms' names that can get a rollout rejected though it has no fault. The other terms only decide
# which clean rollout is paired with which failed one, and how much the pair weighs.
_TELL_CLEAN_ROLLOUTS_APART = ("custom/",)
_PAIRS_AT_ONCE = 256


@dataclass(frozen=True)
class Rewarded:
    rollout: Rollout
    reward: float
    faults: tuple[str, ...]  # A rollout with none may be chosen.


def can_reject_clean(scored: Scored, weights: Reward) -> bool:
    return any(name.startswith(_TELL_CLEAN_ROLLOUTS_APART) for name in costs(scored, weights))


def rewarded(group: int, scored: Scored, weights: Reward, max_wer: float) -> Rewarded:
    scored = forgiving_homophones(scored)
    sample = scored.sample
    rollout = Rollout(group, sample.prompt.sampling.is_guided, sample.stopped, sample.codes)
    faults = scored.faults(Limits(max_wer, weights.longest, weights.shortest))
    reward = sum(costs(scored, weights).values())
    return Rewarded(rollout, reward, faults)


def pair_up(group: list[Rewarded], config: PairConfig, may_reject_clean: bool = False) -> list[Pair]:
    """The best with the worst. Single-pass failures go first, since they are the ones that serving shows.

    A user's reward can tell clean rollouts apart, so with one they may be rejected too, after the failures.
    """
    good = sorted((one for one in group if not one.faults), key=lambda one: (-one.reward, not one.rollout.guided))
    bad = sorted((one for one in group if one.faults), key=lambda one: (one.rollout.guided, one.reward))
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


def _choose(config: DpoConfig, workspace: Workspace) -> tuple[list[Pair], dict[str, Any]]:
    pairs: list[Pair] = []
    groups, faults, rollouts = Counter[str](), Counter[str](), Counter[str]()
    for group, scored in workspace.scored_groups():
        judged = [rewarded(group, one, config.reward, config.pairs.max_wer) for one in scored]
        found = pair_up(judged, config.pairs, can_reject_clean(scored[0], config.reward))
        failed = sum(bool(one.faults) for one in judged)
        pairs += found
        without = {0: "no rollout failed", len(judged): "no rollout passed"}.get(failed, "gap under pairs.min_gap")
        groups["paired" if found else without] += 1
        faults.update(fault for one in judged for fault in one.faults)
        rollouts.update(
            f"{'guided' if v.rollout.guided else 'single-pass'} {'failed' if v.faults else 'clean'}" for v in judged
        )
    return pairs, {
        "pairs": len(pairs),
        "groups": dict(groups),
        "rollouts": dict(sorted(rollouts.items())),
        "faults": dict(faults),
    }


@torch.no_grad()
def _with_references(pairs: list[Pair], config: DpoConfig, source: Source, workspace: Workspace) -> list[Pair]:
    device = choose_device(config.device)
    likelihoods, done = PairLikelihoods(load_model(source).to(device), workspace), list(pairs)
    # In the precision that training will use, so that the policy starts at the reference.
    precision = autocast(device, compute_dtype(device, config.trainer.precision))
    with console.progress("pairs", len(pairs), "pairs") as bar, precision:
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            costs = list(map(pair_cost, pairs[start : start + _PAIRS_AT_ONCE]))
            for members in filter(None, divide(costs, config.trainer.frame_budget, 1)[0]):
                numbers = [start + member for member in members]
                for n, (chosen, rejected) in zip(
                    numbers, likelihoods([pairs[n] for n in numbers]).tolist(), strict=True
                ):
                    done[n] = replace(pairs[n], chosen_reference=chosen, rejected_reference=rejected)
                bar.update(len(members))
    return done


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"


def make_pairs(config: DpoConfig, source: Source, workspace: Workspace) -> None:
    if saved_steps(workspace.out) and workspace.pairs_file.is_file():
        workspace.check_pairs_are_of(config)
        return
    workspace.pairs_file.unlink(missing_ok=True)
    pairs, report = _choose(config, workspace)
    files.write_json(workspace.pairs_report, report | {"settings": workspace.pair_inputs(config)})
    account = " ".join(f"{name.capitalize()}: {_listed(report[name])}." for name in ("groups", "rollouts", "faults"))
    if not pairs:
        raise (NoPairs if report["faults"] else NothingFails)(
            f"No pairs resulted. {account} If none failed, use harder prompts or voices; if none passed, fine-tune "
            "first or raise pairs.max_wer."
        )
    workspace.write_pairs(_with_references(pairs, config, source, workspace))
    console.say(f"{len(pairs):,} pairs. {account}")
