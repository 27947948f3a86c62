"""`distil`: a checkpoint that speaks in one pass as it would with guidance."""

from dataclasses import replace
from typing import TYPE_CHECKING

from gepard_train.errors import require
from gepard_train.evaluation.models import parent_of
from gepard_train.methods.config import DistilConfig as Config
from gepard_train.model.config import read_metadata
from gepard_train.model.default_voice import baked_voice
from gepard_train.model.sources import RUN_FILE, Source, find_checkpoint, saved_steps
from gepard_train.scoring.choice import Goal
from gepard_train.stages import training
from gepard_train.stages.result import Result
from gepard_train.training import launch

if TYPE_CHECKING:
    from gepard_train.methods.rollouts import PromptSet
    from gepard_train.scoring.listening import Listener


@training.with_dry_run
def run(config: Config) -> Result:
    from gepard_train.methods import distil, rollouts
    from gepard_train.methods.guidance import GUIDANCE_FILE, read_search

    # 1. Check the folder and the judges, and find the models.
    training.check_before_training(config, (RUN_FILE, GUIDANCE_FILE))
    source = training.starting_model(config.checkpoint, config.out)
    base = _base_of(source, config.base)

    # 2. Read the prompts and the voices, and keep those that are listened to out of training.
    seed = config.trainer.seed
    prompts = rollouts.read_prompt_set(
        source,
        config.prompts,
        distil.english_texts(),
        config.voices,
        config.listen.judges.language,
        distil.MOST_VOICES,
        seed,
    )
    aims = ["short_failures", "wer"] if config.goal == "short-phrases" else ["wer"]
    listener = rollouts.listener_for(prompts, config.listen, Goal(aims, must_gain=True))
    prompts = rollouts.without(prompts, listener.texts)

    # 3. Find a teacher, learn from it, and export the best step. The result keeps the default voice that it has.
    voice = baked_voice(source)
    with training.opened_run(config.out, voice):
        launch.on_every_rank(config.trainer, _train, config, source, base, prompts, listener, is_small=True)
        if saved_steps(config.out) or not launch.is_first_rank():
            return training.export_result(config.out, source, voice, listened=True)
        found = read_search(config.out)
        assert found is not None
        reason = f"No guidance did clearly better than one pass ({found.one_pass})."
        final = training.export_start(config.out, source, voice, reason)
        return Result(
            config.out,
            f"The model is in {final}.\n{training.in_words(None, reason)}",
            {"step": 0, "wer": found.one_pass.wer},
        )


def _base_of(source: Source, name: str | None) -> Source | None:
    if name is None:
        metadata = read_metadata(source.folder)
        # After a fine-tune for terms, the base would teach its own wrong way of saying them again.
        is_plain_fine_tune = metadata.get("stage") == "sft" and not metadata.get("config", {}).get("terms")
        return parent_of(source) if is_plain_fine_tune else None
    if name == "none":
        return None
    base = find_checkpoint(name, "base")
    shapes = [(one.config.backbone, one.config.slots, one.config.codec_id) for one in (source, base)]
    require(shapes[0] == shapes[1], f"{source.name} was not fine-tuned from base={name}. Name that model, or none.")
    return base


def _train(config: Config, source: Source, base: Source | None, prompts: "PromptSet", listener: "Listener") -> None:
    """Every rank runs this. The loss is `Distillation`, in `methods/distil.py`."""
    from gepard_train.methods import distil, guidance
    from gepard_train.training.loop import train
    from gepard_train.training.ranks import Ranks

    with Ranks(config.trainer) as ranks:
        # 1. Listen for the guidance that suits this model.
        model = guidance.load_frozen(source, ranks)
        teachers = guidance.load_teachers(base, config.guidance, prompts.default_voice, ranks)
        chosen = None
        if ranks.is_first and saved_steps(config.out):  # A run that has begun keeps its teacher.
            chosen = guidance.teacher_of(config.out, config.guidance, teachers)
        elif ranks.is_first:
            chosen = guidance.search(config.out, source, model, teachers, config.guidance, listener).chosen
        if config.dry_run:
            chosen = chosen or guidance.Guidance.first_of(config.guidance)
        if (chosen := ranks.from_first(chosen)) is None:
            return

        # 2. Teach it, in many voices, so that cloning gains too.
        if source.config.slots and not prompts.voices:
            invented = distil.invented_voices(model, prompts.texts, config.trainer.seed) if ranks.is_first else []
            prompts = replace(prompts, voices=ranks.from_first(invented))
        job = distil.distillation_job(config, source, prompts, teachers.of(model, chosen), chosen, ranks)
        train(job.watched_by(config, config.listen, listener), ranks)
