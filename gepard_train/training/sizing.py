"""A fine-tune's rank, rate, batch and length, from the size of the model and of the corpus."""

import math
from typing import Any, TypeVar, get_args

from gepard_train import files
from gepard_train.corpus.store import FEWEST_CLIPS, NO_SPEAKER, Corpus
from gepard_train.model.config import read_metadata
from gepard_train.model.recipe import Projection
from gepard_train.model.sources import RUN_FILE, Source, saved_steps
from gepard_train.prompt import primary_language
from gepard_train.settings import flattened, is_given, with_defaults
from gepard_train.training.config import FinetuneConfig, TrainerConfig

Finetune = TypeVar("Finetune", bound=FinetuneConfig)
# A smaller batch is mostly noise, and more passes only memorise a small corpus.
_SMALLEST_BATCH, _MOST_EPOCHS = 4, 10
# From this width up, a model gets the published settings.
_PUBLISHED_WIDTH = 512
_SMALL_BATCH = 8
_REPLAYED_CLIPS = 480
_PASSES_OVER_REPLAY = 3
_WITH_REPLAY: dict[str, Any] = {
    "replay.cfg_scale": 1.6,
    # Replay is sampled at a low temperature. Fitted at 1, the model would be sharpened twice by the time that it is
    # sampled again, and would stall in silence.
    "loss.temperature": 0.5,
    # The base already follows its text and knows when to stop, so nothing has to push it.
    "loss.alignment_weight": 0.0,
    "loss.stop_positive_weight": 5.0,
    "data.code_jitter": 0.1,
    # The speaker's prefix will replace the null prefix, so no row is spent on that.
    "data.null_share": 0.0,
    # Timbre is in the MLPs as much as in attention.
    "lora.targets": list(get_args(Projection)),
    "lora.dropout": 0.0,
}
# What a model was pretrained with, and must keep if it is to go on reading its text as it did.
_INHERITED = ("data.code_jitter", "data.reference_min_seconds", "data.reference_max_seconds", "loss.alignment_weight")
# The keys whose defaults may be chosen here.
AUTOMATIC = (
    *("trainer.learning_rate", "trainer.batch_size", "trainer.epochs", "trainer.warmup_steps"),
    *("replay.clips", "repetition.enabled"),
    *dict.fromkeys([*_INHERITED, *_WITH_REPLAY]),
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


def can_replay(config: FinetuneConfig, source: Source, corpus: Corpus) -> bool:
    """Replay is in one person's voice, so it needs the result to have that voice as its default."""
    speakers = corpus.index["speaker"][corpus.training_rows]
    is_one_person = len(speakers) >= FEWEST_CLIPS and speakers[0] != NO_SPEAKER and (speakers == speakers[0]).all()
    sets_voice = getattr(config, "voice", "auto").lower() not in ("none", "null") and config.data.null_share < 1
    return bool(is_one_person and sets_voice and source.config.slots)


def _with_replay(config: FinetuneConfig, corpus: Corpus) -> dict[str, Any]:
    rows = len(corpus.training_rows)
    clips = config.replay.clips if is_given(config, "replay.clips") else _REPLAYED_CLIPS
    if not clips:
        return {}
    # An epoch draws as many rows as the two sources hold together.
    epochs = round(_PASSES_OVER_REPLAY * clips / config.replay.share / (rows + clips), 3)
    return _WITH_REPLAY | {"replay.clips": clips, "trainer.epochs": epochs}


def _for_a_small_model(config: FinetuneConfig, source: Source, corpus: Corpus) -> dict[str, Any]:
    width = source.config.width
    # A narrower model takes a higher rate: the published 2e-4 at width 1,024, scaled by the width.
    settings: dict[str, Any] = {"trainer.batch_size": _SMALL_BATCH, "trainer.warmup_steps": 20}
    settings["trainer.learning_rate"] = min(2e-4 * 1_024 / width, 2e-3)
    trained_with = flattened(read_metadata(source.folder).get("config") or {})
    if trained_with.get("loss.alignment_weight"):
        settings |= {key: trained_with[key] for key in _INHERITED if key in trained_with}
        settings["repetition.enabled"] = source.config.repetition.enabled
    # Replay needs a base that already says the texts well, and has been measured only on the built-in one.
    is_english = primary_language(corpus.sources[0]["language"] or config.listen.judges.language or "en") == "en"
    if source.comes_from_builtin and is_english and config.method == "lora" and can_replay(config, source, corpus):
        settings |= _with_replay(config, corpus)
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
        config = with_defaults(config, _for_a_small_model(config, source, corpus))
    return config, automatic
