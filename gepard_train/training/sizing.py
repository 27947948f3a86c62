"""A fine-tune's rank, rate, batch and length, from the size of the model and of the corpus."""

import math
from typing import Any, TypeVar

from gepard_train import files
from gepard_train.corpus.store import Corpus
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import RUN_FILE, Source, saved_steps
from gepard_train.settings import flattened, is_given, with_defaults
from gepard_train.training.config import FinetuneConfig, TrainerConfig

Finetune = TypeVar("Finetune", bound=FinetuneConfig)
# A smaller batch is mostly noise, and more passes only memorise a small corpus.
_SMALLEST_BATCH, _MOST_EPOCHS = 4, 10
# From this width up, a model gets the published settings.
_PUBLISHED_WIDTH = 512
_SMALL_BATCH = 8
# What a model was pretrained with, and must keep if it is to go on reading its text as it did.
_INHERITED = ("data.code_jitter", "data.reference_min_seconds", "data.reference_max_seconds", "loss.alignment_weight")
# The keys whose defaults may be chosen here.
AUTOMATIC = (
    *("trainer.learning_rate", "trainer.batch_size", "trainer.epochs", "trainer.warmup_steps", "trainer.optimiser"),
    *("lora.rank", "lora.alpha", "lora.dropout", "lora.targets", "data.null_share", "repetition.enabled"),
    *_INHERITED,
)


def sized(trainer: TrainerConfig, items: int) -> TrainerConfig:
    """Reaches `min_steps` by halving the batch and then, if that is not enough, by more epochs."""
    if trainer.min_steps is None:
        return trainer
    size, epochs = trainer.batch_size, trainer.epochs
    while size // 2 >= _SMALLEST_BATCH and math.ceil(items / size) * epochs < trainer.min_steps:
        size //= 2
    epochs = max(epochs, min(math.ceil(trainer.min_steps / math.ceil(items / size)), _MOST_EPOCHS))
    return trainer.model_copy(update={"batch_size": size, "epochs": float(epochs)})


def _for_a_small_model(config: FinetuneConfig, source: Source) -> dict[str, Any]:
    width = source.config.width
    # A narrower model takes a higher rate: the published 2e-4 at width 1,024, scaled by the width.
    settings: dict[str, Any] = {"trainer.batch_size": _SMALL_BATCH, "trainer.warmup_steps": 20}
    settings["trainer.learning_rate"] = min(2e-4 * 1_024 / width, 2e-3)
    trained_with = flattened(read_metadata(source.folder).get("config") or {})
    if trained_with.get("loss.alignment_weight"):
        settings |= {key: trained_with[key] for key in _INHERITED if key in trained_with}
        settings["repetition.enabled"] = source.config.repetition.enabled
    return settings


def with_automatic_settings(config: Finetune, source: Source, corpus: Corpus) -> tuple[Finetune, list[str]]:
    """Returns the config with its keys filled in, and which keys those were."""
    automatic = [key for key in AUTOMATIC if not is_given(config, key)]
    if saved_steps(config.out) and (config.out / RUN_FILE).is_file():
        # A run keeps what was chosen for it when it began, whatever this release would choose.
        run = files.read_json(config.out / RUN_FILE)
        recorded = flattened(run.get("config", {}))
        kept = [key for key in run.get("automatic", AUTOMATIC) if key in recorded]
        config = with_defaults(config, {key: recorded[key] for key in kept})
        if "automatic" not in run:  # Release 0.1 had none of the keys that it did not record.
            return config, automatic
    if source.config.width < _PUBLISHED_WIDTH:
        config = with_defaults(config, _for_a_small_model(config, source))
    return config, automatic
