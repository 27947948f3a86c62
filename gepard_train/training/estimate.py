"""About how long a fine-tune will be, without loading the model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from gepard_train import files
from gepard_train.corpus.store import Corpus
from gepard_train.model.sources import RUN_FILE
from gepard_train.training.config import FinetuneConfig
from gepard_train.training.metrics import read_metrics
from gepard_train.training.sizing import sized


@dataclass(frozen=True)
class Estimate:
    steps: int
    batch_size: int
    replayed_clips: int
    seconds: float | None  # Of the steps alone. None unless a like run has shown this machine's pace.


def _frames_per_second(config: FinetuneConfig, runs: Iterable[Path]) -> float | None:
    """Of the newest run with the same base and method."""
    for run in sorted(runs, key=lambda run: -(run / RUN_FILE).stat().st_mtime):
        earlier = files.read_json(run / RUN_FILE).get("config", {})
        is_alike = (earlier.get("checkpoint"), earlier.get("method")) == (config.checkpoint, config.method)
        if is_alike and (rates := [one["frames_per_second"] for one in read_metrics(run) if "epoch" in one]):
            return float(median(rates))
    return None


def estimate(config: FinetuneConfig, corpus: Corpus, earlier_runs: Iterable[Path]) -> Estimate:
    """`config` has its automatic keys filled in."""
    clips = max(len(corpus.training_rows), 1)
    trainer = config.trainer if config.replay.clips else sized(config.trainer, clips)
    steps_per_epoch = math.ceil((clips + config.replay.clips) / trainer.batch_size)
    steps = trainer.steps or max(round(trainer.epochs * steps_per_epoch), 1)
    frames = steps * trainer.batch_size * float(corpus.index["frames"].mean())
    rate = _frames_per_second(config, earlier_runs)
    return Estimate(steps, trainer.batch_size, config.replay.clips, frames / rate if rate else None)
