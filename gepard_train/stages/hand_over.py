"""A stage of the voice recipes: export the simplest of cloning, enrolment and the fine-tune that is good enough."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.corpus.store import Corpus
from gepard_train.evaluation.config import FORMAT_VERSION, PAGE_FILE, RESULTS_FILE
from gepard_train.evaluation.models import parent_of
from gepard_train.model.config import read_metadata
from gepard_train.model.default_voice import DefaultVoice, baked_voice
from gepard_train.model.enrolled_voice import read_voice
from gepard_train.model.sources import RUN_FILE, Source, find_checkpoint
from gepard_train.stages import merge
from gepard_train.stages.result import Result
from gepard_train.training.config import ListenConfig
from gepard_train.training.history import History, StepFigures, is_no_harder, read_history

# A user may have taken the evaluation or the enrolment out of the recipe.
OPTIONAL_INPUTS = ("evaluation", "enrolment")
check = merge.check
# About the most by which chance moves a difference in WER, on the 48 texts that a run listens to.
_CHANCE_IN_LISTENING = 0.05


class Config(merge.Config):
    fallback: str | None = None
    """The model that it was trained from. null exports the fine-tune, however it did."""
    evaluation: Path | None = None
    """The out= of its evaluation against that model."""
    enrolment: Path | None = None
    """A voice that `enrol` fitted to that model. With one, the fine-tune is exported only if it is the best."""
    corpus: str | None = None
    """The corpus to take the cloned voice from."""


def _evaluation_of(tuned: Source, folder: Path | None) -> dict[str, Any] | None:
    if folder is None or not (folder / RESULTS_FILE).is_file():
        return None
    found = files.read_stamped(folder / RESULTS_FILE, FORMAT_VERSION)
    return found if found["fingerprint"] == tuned.fingerprint else None


def _was_chance(chosen: StepFigures, history: History, evaluation: dict[str, Any] | None) -> bool:
    """Whether listening's rise in WER was small, and the evaluation heard more texts and found it within the margin."""
    if evaluation is None or not is_no_harder(chosen, history.yardstick, history.margin + _CHANCE_IN_LISTENING):
        return False
    compared = [one for one in evaluation["comparisons"] if one["measure"] == "WER" and one["baseline"] is not None]
    # A small set is as open to chance as listening was. If one is clearly worse, the verdict says so.
    largest = max(compared, key=lambda one: one["count"], default=None)
    if largest is None or largest["count"] <= len(history.texts):
        return False
    return bool(largest["candidate"] <= largest["baseline"] + history.margin)


def _heard(model: Source) -> tuple[History, StepFigures | None]:
    history = read_history(model.folder.parent)
    return history, history.best([read_metadata(model.folder).get("global_step", -1)])


def _before_polishing(model: Source) -> Source:
    return (parent_of(model) if read_metadata(model.folder).get("stage") == "grpo" else None) or model


def _worth_keeping(model: Source) -> Source:
    """A polish that did harm must not cost the user the fine-tune that it started from."""
    history, chosen = _heard(model)
    return _before_polishing(model) if chosen and not history.is_good(chosen) else model


def _listening_of(tuned: Source) -> tuple[ListenConfig, str | None]:
    """How the fine-tune listened, and its voice= key."""
    trained_with = files.read_json(_before_polishing(tuned).folder.parent / RUN_FILE)["config"]
    return ListenConfig(**trained_with.get("listen", {})), trained_with.get("voice")


def _objection(config: Config, tuned: Source) -> str | None:
    history, chosen = _heard(tuned)
    found = _evaluation_of(tuned, config.evaluation)
    if chosen and not history.is_good(chosen) and not _was_chance(chosen, history, found):
        return f"Every step was harder to understand than the start: at best {chosen}, against {history.steps[0]}."
    if config.evaluation and found and found["outcome"] == "worse":
        return f"Its evaluation, in {config.evaluation / PAGE_FILE}, says: {found['verdict']}"
    return None


def _voice_to_clone(config: Config, tuned: Source, base: Source) -> DefaultVoice | None:
    """A recording that the user named stays. One that was chosen by its length competes with others."""
    voice = baked_voice(tuned)
    if voice is None or config.corpus is None:
        return voice
    listen, voice_key = _listening_of(tuned)
    if voice_key != "auto" or not listen.enabled:
        return voice
    from gepard_train.export.cloning import best_reference

    return best_reference(base, voice, config.corpus, listen)


def _simplest_way(config: Config, tuned: Source, is_sound: bool) -> tuple[str, DefaultVoice | None] | None:
    """Its name and, for the base model, its voice. None if there is no choice, as when the user has named a voice."""
    if not (config.fallback and config.corpus and config.enrolment and config.enrolment.is_file()):
        return None
    listen, voice_key = _listening_of(tuned)
    if config.voice != "auto" or voice_key != "auto" or not baked_voice(tuned) or not listen.judges.speaker:
        return None
    if not listen.enabled or config.strength != 1:
        return None
    from gepard_train.export import simplest

    base = find_checkpoint(config.fallback, "fallback")
    enrolled = read_voice(config.enrolment)
    heard = simplest.hear_the_ways(base, enrolled, tuned if is_sound else None, Corpus(config.corpus), listen)
    for way, figures in heard.items():
        console.say(f"{'Cloning' if way == simplest.CLONING else way.capitalize()}: {figures}.")
    way = simplest.simplest_as_good(heard, listen.margin)
    voices = {
        simplest.CLONING: DefaultVoice(enrolled.name, enrolled.reference),
        simplest.ENROLMENT: DefaultVoice(enrolled.name, enrolled.reference, enrolled),
    }
    return way, voices.get(way)


def _export_base(config: Config, tuned: Source, voice: DefaultVoice | None, objection: str | None) -> Result:
    exported = merge.run(config.model_copy(update={"checkpoint": config.fallback, "strength": 1.0}), voice)
    is_enrolled = bool(voice and voice.enrolled)
    what = "with your voice cloned from its best clip" if voice else "without the training"
    what = f"with the voice enrolled in {config.enrolment}" if is_enrolled else what
    lines = [
        f"The fine-tune was not good enough. {objection}" if objection else "The fine-tune sounded no better.",
        f"So {config.out} is the base model, {what}. The fine-tune is in {tuned.folder}, if you want to hear it.",
        "To do better, try more or cleaner recordings, check the transcripts, or lower finetune.trainer.learning_rate."
        if objection
        else "The judges do not hear accent or manner. To export the fine-tune regardless, add export.enrolment=null.",
    ]
    return replace(exported, figures={"handed_over": "enrolment" if is_enrolled else "base"}, closing="\n".join(lines))


def run(config: Config) -> Result:
    # 1. Is the fine-tune sound?
    tuned = given = find_checkpoint(config.checkpoint)
    if config.fallback and (tuned := _worth_keeping(given)) is not given:
        console.say(f"Polishing did harm, so {tuned.folder} takes its place.")
        config = config.model_copy(update={"checkpoint": str(tuned.folder)})
    objection = _objection(config, tuned) if config.fallback else None

    # 2. Is a simpler way as good?
    if choice := _simplest_way(config, tuned, is_sound=objection is None):
        _, voice = choice
        if voice:
            return _export_base(config, tuned, voice, objection)
    elif config.fallback and objection:
        base = find_checkpoint(config.fallback, "fallback")
        voice = _voice_to_clone(config, tuned, base) if config.voice == "auto" else None
        return _export_base(config, tuned, voice, objection)

    is_evaluated = config.strength == 1 and _evaluation_of(tuned, config.evaluation)
    closing = "" if is_evaluated else f"No evaluation is of just this model. Run `eval checkpoint={config.out}`."
    return replace(merge.run(config), figures={"handed_over": "fine-tune"}, closing=closing)
