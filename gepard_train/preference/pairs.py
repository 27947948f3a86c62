"""Stage 3: pairs, with the frozen model's log-likelihoods."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from gepard_train import console, files
from gepard_train.corpus.sampler import divide
from gepard_train.devices import autocast, choose_device, compute_dtype
from gepard_train.model.loading import load_model
from gepard_train.model.sources import Source, saved_steps
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.objective import PairLikelihoods, pair_cost
from gepard_train.preference.reward import can_reject_clean, pair_up, rewarded
from gepard_train.preference.workspace import NoPairs, Pair, Workspace

_PAIRS_AT_ONCE = 256


def _choose(config: DpoConfig, workspace: Workspace) -> tuple[list[Pair], dict[str, Any]]:
    pairs: list[Pair] = []
    groups, faults, rollouts = Counter[str](), Counter[str](), Counter[str]()
    for group, scored in workspace.scored_groups():
        judged = [rewarded(group, one, config.reward, config.pairs.max_wer, config.pairs.graded) for one in scored]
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
        raise NoPairs(
            f"No pairs resulted. {account} If none failed, use harder prompts or voices; if none passed, fine-tune "
            "first or raise pairs.max_wer."
        )
    workspace.write_pairs(_with_references(pairs, config, source, workspace))
    console.say(f"{len(pairs):,} pairs. {account}")
