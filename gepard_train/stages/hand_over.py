"""The last stages of a recipe: export the trained model unless it is worse than the start, and samples to hear."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from gepard_train import files
from gepard_train.corpus.store import Corpus
from gepard_train.evaluation.config import FORMAT_VERSION, PAGE_FILE, RESULTS_FILE
from gepard_train.export.voices import typical_clip
from gepard_train.model.config import read_metadata
from gepard_train.model.default_voice import DefaultVoice, baked_voice
from gepard_train.model.enrolled_voice import read_voice
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.settings import Settings
from gepard_train.stages import merge
from gepard_train.stages.result import Result
from gepard_train.synthesis.inputs import MAX_CHARACTERS, REFERENCE_SECONDS

_TEXTS_FILE = "texts.txt"


class Config(merge.Config):
    fallback: str | None = None
    """The model that the job started from. null exports the run's result, whatever its evaluation says."""
    evaluation: Path | None = None
    """The out= of its evaluation against that model."""
    enrolment: Path | None = None
    """A voice that `enrol` fitted to that model, for if training gave nothing better."""


def _evaluation_of(trained: Source, folder: Path | None) -> dict[str, Any] | None:
    if folder is None or not (folder / RESULTS_FILE).is_file():
        return None
    found = files.read_stamped(folder / RESULTS_FILE, FORMAT_VERSION)
    return found if found["fingerprint"] == trained.fingerprint else None


def _untrained(source: Source) -> dict[str, str]:
    """If its run gave its starting model back: that model's "fingerprint", and the "reason"."""
    return dict(read_metadata(source.folder).get("untrained", {}))


def _reason_to_fall_back(config: Config, trained: Source, found: dict[str, Any] | None) -> str | None:
    """Each run has compared its steps with its own start. The evaluation compares their result with the job's."""
    if not config.fallback:
        return None
    start, untrained = find_checkpoint(config.fallback, "fallback"), _untrained(trained)
    if untrained.get("fingerprint") == _untrained(start).get("fingerprint", start.fingerprint):
        return untrained["reason"]
    if config.evaluation and found and found["outcome"] == "worse":
        page = config.evaluation / PAGE_FILE
        return f"The trained model, which is in {trained.folder}, was rejected by {page}. {found['verdict']}"
    return None


def run(config: Config) -> Result:
    # 1. Hand the trained model over, if nothing speaks against it.
    trained = find_checkpoint(config.checkpoint)
    found = _evaluation_of(trained, config.evaluation)
    reason = _reason_to_fall_back(config, trained, found)
    if reason is None:
        unjudged = f"No evaluation is of just this model. Run `eval checkpoint={config.out}`."
        verdict = found["verdict"] if found and config.strength == 1 else unjudged
        what, closing = "fine-tune", f"{config.out} is the trained model. {verdict}"
        if not config.fallback and (untrained := _untrained(trained)):
            what, closing = "base", f"{config.out} is the model that the last run started from. {untrained['reason']}"
        return replace(merge.run(config), figures={"handed_over": what}, closing=closing)

    # 2. Otherwise hand the starting model over, in the voice that the trained one would have had.
    voice = baked_voice(trained) if config.voice == "auto" else None
    what = f", with the voice '{voice.name}' cloned" if voice else ""
    enrolled = read_voice(config.enrolment) if config.enrolment and config.enrolment.is_file() else None
    if voice and enrolled and enrolled.name == voice.name:  # A recording that the user named has a name of its own.
        voice = DefaultVoice(enrolled.name, enrolled.reference, enrolled)
        what = f", with the voice enrolled in {config.enrolment}"
    exported = merge.run(config.model_copy(update={"checkpoint": config.fallback, "strength": 1.0}), voice)
    respelt = len(find_checkpoint(config.out).config.lexicon)
    what += f", with its lexicon of {respelt:,} respellings" if respelt else ""
    lines = [f"{config.out} is the starting model, untrained{what}. {reason}"]
    if found and found["outcome"] == "better":  # Respellings alone can do that.
        lines.append(found["verdict"])
    else:
        lines.append("To do better, try more or cleaner material, check any transcripts, or lower the learning rate.")
    figures = {"handed_over": "enrolment" if voice and voice.enrolled else "base"}
    return replace(exported, figures=figures, closing="\n".join(lines))


class SamplesConfig(Settings):
    checkpoint: str
    """The result."""
    baseline: str
    """The model that it was trained from. It clones the same voice."""
    corpus: str
    """Gives the texts, and the real speech."""
    out: Path
    """The folder to write."""
    limit: PositiveInt = 3
    """How many texts."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""


def before_and_after(config: SamplesConfig) -> Result:
    from gepard_train.audio.writing import write_wav
    from gepard_train.synthesis.api import load
    from gepard_train.synthesis.samples import Prompt, generate
    from gepard_train.synthesis.voices import ReferenceVoice

    files.check_output_folder(config.out, "such samples", (config.out / _TEXTS_FILE).is_file())
    corpus = Corpus(config.corpus)
    rows = [*corpus.validation_rows[: config.limit], *corpus.training_rows[: config.limit]][: config.limit]
    texts = [corpus.value(row, "text")[:MAX_CHARACTERS] for row in rows]
    result = find_checkpoint(config.checkpoint)
    has_own_voice = read_metadata(result.folder).get("voice") != read_metadata(
        find_checkpoint(config.baseline).folder
    ).get("voice")
    # The result speaks as it will be served. The baseline has to clone the speaker for that.
    reference = ReferenceVoice("", typical_clip(corpus, REFERENCE_SECONDS, "").codes) if has_own_voice else None
    with files.atomic_folder(config.out) as folder:
        for name, checkpoint, voice in (("before", config.baseline, reference), ("after", config.checkpoint, None)):
            model = load(checkpoint, config.device)
            prompts = [Prompt(text, voice, (number,)) for number, text in enumerate(texts)]
            for number, sample in enumerate(generate(model, prompts), 1):
                write_wav(folder / f"{number}-{name}.wav", model.codec.decode(sample.codes))
        for number, row in enumerate(rows, 1):
            write_wav(folder / f"{number}-real.wav", model.codec.decode(corpus.codes(row)))
        files.write_text(folder / _TEXTS_FILE, "\n".join(texts) + "\n")
        files.carry_over(config.out, folder, lambda name: (folder / name).exists())
    return Result(
        config.out,
        f"Listen in {config.out}: 1-before.wav is the starting model, 1-after.wav is {config.checkpoint}, "
        "and 1-real.wav the speaker through the codec.",
    )
