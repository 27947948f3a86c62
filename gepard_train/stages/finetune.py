"""`finetune`: a checkpoint, adapted to a corpus."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gepard_train import console
from gepard_train.corpus.store import CORPUS_FILE, Corpus
from gepard_train.errors import require
from gepard_train.export.voices import for_finetuning
from gepard_train.fsq import FRAME_RATE
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.sources import REPLAY_FOLDER, Source, find_checkpoint, saved_steps
from gepard_train.settings import flattened
from gepard_train.stages import dry_run, small_judges, training_run
from gepard_train.stages.result import Result
from gepard_train.training import launch
from gepard_train.training.config import FinetuneConfig
from gepard_train.training.sizing import can_replay, with_automatic_settings

if TYPE_CHECKING:
    from gepard_train.training.objective import Job

WITH_BUILTIN = small_judges.judges("listen.judges", small_judges.QUICK_RECOGNISER)
# The hooks by which a recipe checks this stage before its first one runs. `Stage`, in registry.py, explains them.
check = training_run.check_listening
look_up = training_run.look_up_judges
fetch = training_run.fetch_judges
_HOURS_FOR_SEVERAL_GPUS = 20
# The starts of the keys that each method has no use for. LoRA trains nothing outside the backbone's layers.
_NOT_FOR = {
    "full": ("lora.",),
    "lora": (
        *(f"trainer.rates.{group}" for group in ("text_table", "audio", "stop_head", "voice")),
        *("loss.diversity_", "loss.contrast_", "loss.regularisers_"),
    ),
}


class Config(FinetuneConfig):
    voice: str = "auto"
    """The result's default voice: a recording, none (as it was), or auto (the corpus's speaker, if it has just one)."""


def _job(config: Config, source: Source, voice: DefaultVoice | None, automatic: list[str]) -> "Job":
    from gepard_train.training.jobs import finetuning_job

    return replace(finetuning_job(config, source, voice), automatic=automatic)


def _warn_of_keys_that_do_nothing(config: Config) -> None:
    """Not a refusal, since a recipe or a config_dir may set them for either method."""
    given = flattened(config.model_dump(exclude_defaults=True))
    for key in given:
        if key.startswith(_NOT_FOR[config.method]):
            console.say(f"Warning: {key}={given[key]} does nothing with method={config.method}.")


def _prepare_replay(config: Config, source: Source, corpus: Corpus, voice: DefaultVoice | None) -> None:
    """A run that has saved a step keeps the replay that it began with."""
    folder = config.out / REPLAY_FOLDER
    if not config.replay.clips or (folder.is_dir() and saved_steps(config.out)):
        return
    require(
        voice and can_replay(config, source, corpus) and not launch.is_under_launcher(),
        "Replay needs a corpus of one named speaker, a default voice, and a command that is not under a launcher. "
        "Add replay.clips=0.",
    )
    from gepard_train.devices import release_memory
    from gepard_train.training.replay import write_replay

    assert voice is not None
    write_replay(config, source, corpus, voice, folder)
    release_memory()  # The ranks may be other processes, and need the same GPU.


def resolve(config: Config) -> Config:
    config = small_judges.with_defaults_for([config.checkpoint], config, WITH_BUILTIN)
    source = small_judges.local_checkpoint(config.checkpoint)
    if source is None or not (Path(config.corpus).expanduser() / CORPUS_FILE).is_file():
        return config
    return with_automatic_settings(config, source, Corpus(config.corpus))[0]


def _run(config: Config) -> Result:
    # 1. Check the corpus, the folder and the judges, before the checkpoint is downloaded.
    corpus = training_run.trainable_corpus(config.corpus)
    training_run.check_run_folder(config.out)
    check(config)
    look_up(config)
    _warn_of_keys_that_do_nothing(config)
    source = find_checkpoint(config.checkpoint)
    corpus.check_codec(source.config.codec_id, config.checkpoint)
    source.check_can_start(config.out)

    # 2. Choose the settings that were not given, and the voice that the result will speak in.
    config, automatic = with_automatic_settings(config, source, corpus)
    voice = for_finetuning(config.voice, corpus, source, config.data, config.out)

    # 3. Make any replay, train, and export the best step. Each rank builds the job for itself, from this function.
    prepare = partial(_prepare_replay, config, source, corpus, voice)
    job = partial(_job, config, source, voice, automatic)
    is_small = config.method == "lora" and corpus.description["frames"] < _HOURS_FOR_SEVERAL_GPUS * 3_600 * FRAME_RATE
    return training_run.train_and_export(
        job, config.trainer, config.out, voice, config.listen.enabled, prepare, is_small=is_small
    )


def run(config: Config) -> Result:
    config = small_judges.with_defaults_for([config.checkpoint], config, WITH_BUILTIN)
    return dry_run.rehearse(config, _run, fetch) if config.dry_run else _run(config)
