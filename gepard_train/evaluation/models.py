"""Which models an evaluation compares. Finding them imports no torch, so a mistake shows at once."""

from collections.abc import Iterator
from dataclasses import dataclass

from gepard_train.errors import require
from gepard_train.evaluation import history
from gepard_train.evaluation.config import NONE, STEPS, EvalConfig
from gepard_train.model.sources import Source, find_checkpoint, saved_steps


@dataclass(frozen=True)
class Models:
    candidate: Source
    baseline: Source | None
    base: Source | None
    others: tuple[Source, ...] = ()  # For the table of `compare`.


def _others(config: EvalConfig, candidate: Source) -> Iterator[Source]:
    for name in config.compare:
        if name != STEPS:
            yield find_checkpoint(name, "compare")
            continue
        steps = saved_steps(candidate.folder.parent)
        require(steps, f"compare=steps needs a run, and {candidate.name} is not in one. Name the run's folder.")
        yield from (Source(str(step), step) for step in steps)


def find_models(config: EvalConfig) -> Models:
    candidate = find_checkpoint(config.checkpoint)
    if config.baseline is None:
        baseline = history.parent_of(candidate)
    else:
        baseline = None if config.baseline == NONE else find_checkpoint(config.baseline, "baseline")
    base = find_checkpoint(config.base, "base") if config.base else baseline
    others = tuple(_others(config, candidate))
    for other in filter(None, (baseline, base, *others)):
        require(
            other.config.codec_id == candidate.config.codec_id,
            f"Codec mismatch: {candidate.name} speaks {candidate.config.codec_id}, and {other.name} "
            f"{other.config.codec_id}. Compare models of one codec, or give baseline=none.",
        )
    return Models(candidate, baseline, base, others)
