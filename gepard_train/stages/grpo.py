"""`grpo`: a checkpoint, improved by reinforcement learning on its own speech."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from gepard_train import console
from gepard_train.errors import missing_extra
from gepard_train.model.default_voice import baked_voice
from gepard_train.model.recipe import Projection
from gepard_train.model.sources import find_checkpoint
from gepard_train.preference.online.config import GrpoConfig as Config
from gepard_train.settings import with_defaults
from gepard_train.stages import dry_run, small_judges, training_run
from gepard_train.stages.result import Result
from gepard_train.synthesis.texts import read_prompts

if TYPE_CHECKING:
    from gepard_train.training.objective import Job

WITH_BUILTIN: dict[str, Any] = {
    **small_judges.judges("judges", small_judges.QUICK_RECOGNISER),
    **small_judges.judges("listen.judges", small_judges.THIRD_RECOGNISER),
    "trainer.steps": 60,
    "trainer.batch_size": 8,
    "trainer.learning_rate": 2e-3,
    "sample.rollouts": 4,
    "listen.limit": 96,
    "reward.quality": 0.0,
    "reward.likelihood": 0.45,
    "kl.weight": 1.0,
    "kl.cfg_scale": 2.0,
    "lora.targets": list(get_args(Projection)),
}


def resolve(config: Config) -> Config:
    config = small_judges.with_defaults_for([config.checkpoint], config, WITH_BUILTIN)
    follows: dict[str, Any] = {"listen.judges.language": config.judges.language}
    if not config.reward.similarity and not config.rewards:  # Nothing would read it.
        follows["judges.speaker"] = None
    return with_defaults(config, follows)


def check(config: Config) -> None:
    config.judges.check()
    training_run.check_listening(config)
    if config.reward.quality and not find_spec("speechmos"):
        raise missing_extra("eval", "reward.quality needs DNSMOS, which is not installed")
    if config.prompts and Path(config.prompts).expanduser().exists():
        read_prompts(config.prompts, "prompts")


def look_up(config: Config) -> None:
    config.judges.look_up()
    training_run.look_up_judges(config)


def fetch(config: Config) -> None:
    config.judges.fetch()
    training_run.fetch_judges(config)


def _job(*parts: Any) -> "Job":
    from gepard_train.preference.online.job import grpo_job

    return grpo_job(*parts)


def _run(config: Config) -> Result:
    # 1. Check the folder and the judges, before the checkpoint is downloaded.
    training_run.check_run_folder(config.out)
    check(config)
    look_up(config)
    if config.listen.enabled and config.listen.judges.recogniser == config.judges.recogniser:
        console.say(
            "Warning: the recogniser that rewards also chooses the best step, so speech that suits only it will go "
            "unnoticed. Name another as listen.judges.recogniser."
        )
    source = find_checkpoint(config.checkpoint)
    source.check_can_start(config.out)

    # 2. Read the prompts and the voices. The result keeps the default voice that it starts with.
    from gepard_train.preference.online.job import read_material

    voice = baked_voice(source)
    material, listened_to = read_material(config, source, voice)

    # 3. Sample, score and update, step by step, and export the best step.
    job = partial(_job, config, source, material, listened_to)
    return training_run.train_and_export(job, config.trainer, config.out, voice, config.listen.enabled)


def run(config: Config) -> Result:
    config = resolve(config)
    return dry_run.rehearse(config, _run, fetch) if config.dry_run else _run(config)
