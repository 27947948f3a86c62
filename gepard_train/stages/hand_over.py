"""A stage of the voice recipes: export the fine-tune if it is good enough, or else the base with the voice cloned."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gepard_train import files
from gepard_train.evaluation.stored import FORMAT_VERSION, PAGE_FILE, RESULTS_FILE
from gepard_train.model.config import read_metadata
from gepard_train.model.default_voice import DefaultVoice, baked_voice
from gepard_train.model.sources import RUN_FILE, Source, find_checkpoint
from gepard_train.stages import merge
from gepard_train.stages.result import Result
from gepard_train.training.config import ListenConfig
from gepard_train.training.history import History, StepFigures, is_no_harder, read_history

# A user may have taken the evaluation out of the recipe.
OPTIONAL_INPUTS = ("evaluation",)
check = merge.check
# About the most by which chance moves a difference in WER, on the 48 texts that a run listens to.
_CHANCE_IN_LISTENING = 0.05


class Config(merge.Config):
    fallback: str | None = None
    """The model that it was trained from. null exports the fine-tune, however it did."""
    evaluation: Path | None = None
    """The out= of its evaluation against that model."""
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


def _objection(config: Config, tuned: Source) -> str | None:
    history = read_history(tuned.folder.parent)
    chosen = history.best([read_metadata(tuned.folder).get("global_step", -1)])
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
    trained_with = files.read_json(tuned.folder.parent / RUN_FILE)["config"]
    listen = ListenConfig(**trained_with.get("listen", {}))
    if trained_with.get("voice") != "auto" or not listen.enabled:
        return voice
    from gepard_train.export.cloning import best_reference

    return best_reference(base, voice, config.corpus, listen)


def run(config: Config) -> Result:
    tuned = find_checkpoint(config.checkpoint)
    objection = _objection(config, tuned) if config.fallback else None
    if not config.fallback or objection is None:
        is_evaluated = config.strength == 1 and _evaluation_of(tuned, config.evaluation)
        closing = "" if is_evaluated else f"No evaluation is of just this model. Run `eval checkpoint={config.out}`."
        return replace(merge.run(config), figures={"handed_over": "fine-tune"}, closing=closing)

    base = find_checkpoint(config.fallback, "fallback")
    voice = _voice_to_clone(config, tuned, base) if config.voice == "auto" else None
    exported = merge.run(config.model_copy(update={"checkpoint": config.fallback, "strength": 1.0}), voice)
    what = "with your voice cloned from its best clip" if voice else "without the training"
    closing = (
        f"The fine-tune was not good enough. {objection}\n"
        f"So {config.out} is the base model, {what}. The fine-tune is in {tuned.folder}, if you want to hear it.\n"
        "To do better, try more or cleaner recordings, check the transcripts, or lower finetune.trainer.learning_rate."
    )
    return replace(exported, figures={"handed_over": "base"}, closing=closing)
