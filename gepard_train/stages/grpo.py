"""`grpo`: a checkpoint, improved by reinforcement learning on its own speech."""

from dataclasses import replace
from typing import TYPE_CHECKING

from gepard_train import console
from gepard_train.methods.config import GrpoConfig as Config
from gepard_train.model.default_voice import baked_voice
from gepard_train.model.sources import Source
from gepard_train.scoring.choice import Goal
from gepard_train.stages import training
from gepard_train.stages.result import Result
from gepard_train.training import launch

if TYPE_CHECKING:
    from gepard_train.methods.rollouts import PromptSet
    from gepard_train.scoring.listening import Listener


@training.with_dry_run
def run(config: Config) -> Result:
    # 1. Check the folder and the judges, before the checkpoint is downloaded.
    training.check_before_training(config)
    if config.listen.enabled and config.listen.judges.recogniser == config.judges.recogniser:
        console.say(
            "Warning: the recogniser that rewards also chooses the best step, so speech that suits only it will go "
            "unnoticed. Name another as listen.judges.recogniser."
        )
    source = training.starting_model(config.checkpoint, config.out)
    if source.config.slots and not config.voices:
        console.say("No voices= were given, so GRPO will improve the default voice alone.")

    # 2. Read the prompts and the voices, and keep those that are listened to out of training.
    from gepard_train.methods import rollouts

    english, most, seed = rollouts.shipped_prompts("grpo"), config.sample.max_voices, config.trainer.seed
    prompts = rollouts.read_prompt_set(
        source, config.prompts, english, config.voices, config.judges.language, most, seed
    )
    prompts = replace(prompts, duration=config.duration)
    listener = None
    if config.listen.enabled:
        aim = "reward" if config.rewards else "wer" if config.reward.intelligibility else "similarity"
        listener = replace(rollouts.listener_for(prompts, config.listen, Goal(aims=[aim])), rewards=config.rewards)
        prompts = rollouts.without(prompts, listener.texts)

    # 3. Sample, score and update, and export the best step. The result keeps the default voice that it has.
    voice = baked_voice(source)
    with training.opened_run(config.out, voice):
        launch.on_every_rank(config.trainer, _train, config, source, prompts, listener)
        return training.export_result(config.out, source, voice, config.listen.enabled)


def _train(config: Config, source: Source, prompts: "PromptSet", listener: "Listener | None") -> None:
    """Every rank runs this. The loss is `GroupRelative`, in `methods/grpo.py`."""
    from gepard_train.methods import grpo
    from gepard_train.training.loop import train
    from gepard_train.training.ranks import Ranks

    with Ranks(config.trainer) as ranks:
        train(grpo.grpo_job(config, source, prompts, ranks).watched_by(config, config.listen, listener), ranks)
