"""`speak`: a text, or a file of them, as WAV files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.audio.codecs import check_available
from gepard_train.errors import require
from gepard_train.model.enrolled_voice import is_voice_file, read_voice
from gepard_train.model.sources import find_checkpoint
from gepard_train.prompt import primary_language
from gepard_train.settings import CHANGE_NO_RESULT, Seed
from gepard_train.stages.fingerprints import by_content
from gepard_train.stages.result import Result
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import (
    MAX_LONG_CHARACTERS,
    Speaker,
    checked_script,
    checked_text,
    read_texts,
    reference_audio,
    text_lines,
)
from gepard_train.synthesis.reading import ReadingConfig, read_lexicon, reader_for
from gepard_train.synthesis.texts import Item, read_list
from gepard_train.text.languages import check_normalising
from gepard_train.text.markup import check_breaks
from gepard_train.text.script import Cuts, utterances_of

_FORMAT_VERSION = 1
# In the folder of texts=, until the last one is written.
_UNFINISHED_FILE = ".unfinished.json"


class Config(ReadingConfig, Sampling):
    checkpoint: str
    """A folder, a run, an adapter or a Hub name."""
    text: str = ""
    """What to say. Give this, text_file or texts."""
    text_file: Path | None = None
    """A plain text file to read out as one WAV."""
    texts: Path | None = None
    """A file with one text a line, for numbered WAVs, or a benchmark's list, for NAME.wav in each row's voice. The
    same command resumes."""
    encoding: str | None = None
    """That file's encoding, such as cp1250. Unset: it is detected."""
    out: Path | None = None
    """The WAV file to write, or the folder for texts. Unset: the first free name like runs/speech.wav."""
    reference: str | None = None
    """3 to 15 seconds of the voice to clone, or a file from `enrol`. Unset: the checkpoint's default voice."""
    voice: str | None = None
    """One of the speakers that the checkpoint carries, in place of a reference."""
    language: str | None = None
    """The tag to put before the text, or none. Unset: the checkpoint's."""
    split: bool = True
    """Speak sentence by sentence. false makes a text one utterance, of at most 1,000 characters."""
    strength: float = 1.0
    """Scales what a LoRA run learnt: 0 is its base, and 1 the run's result."""
    seed: Seed | None = None
    """Makes the result repeatable."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    overwrite: bool = False
    """Replace out if it exists."""


def _one_file(config: Config) -> dict[Path, Item]:
    out = config.out or files.unused_path(Path("runs/speech.wav"))
    files.check_output_file(out, config.overwrite)
    require(out.suffix.lower() == ".wav", f"out={out} would hold WAV audio. End its name in .wav.")
    text = "\n".join(text_lines(config.text_file, "text_file", config.encoding)) if config.text_file else config.text
    return {out: Item(checked_text(text, MAX_LONG_CHARACTERS))}


def _read_rows(config: Config, source: Path) -> list[Item]:
    listed = read_list(source, "texts", config.encoding, with_recordings=False)
    require(
        not (listed and config.reference and all(item.reference for item in listed)),
        f"Every row of {source} has its own reference, so reference= would do nothing. Leave it out.",
    )
    return listed or [Item(text) for text in read_texts(source, "texts", config.encoding)]


def _job(config: Config, source: Path, items: list[Item]) -> dict[str, Any]:
    """What the speech depends on, with its files and its model by their contents."""
    keys = config.model_dump(mode="json", exclude=CHANGE_NO_RESULT)
    if references := dict.fromkeys(item.reference for item in items if item.reference):
        keys["texts"] = files.digest([source, *references])
    return {"format_version": _FORMAT_VERSION} | keys | by_content(keys)


def _is_unfinished(folder: Path, job: dict[str, Any]) -> bool:
    return (folder / _UNFINISHED_FILE).is_file() and files.read_json(folder / _UNFINISHED_FILE).get("job") == job


def _many_files(config: Config, items: list[Item], job: dict[str, Any]) -> tuple[Path, dict[Path, Item], int]:
    """Their folder, and how many of them an interrupted command has written."""
    begun = (folder for folder in sorted(Path("runs").glob("speech*")) if _is_unfinished(folder, job))
    out = config.out or next(begun, None) or files.unused_path(Path("runs/speech"))
    require(
        not out.is_file() and out.suffix.lower() != ".wav",
        f"texts= makes a WAV for each line, so out={out} must be a folder. For one WAV, use text_file=.",
    )
    digits = max(4, len(str(len(items))))
    planned = {out / (item.wav or f"{number:0{digits}}.wav"): item for number, item in enumerate(items, 1)}
    if _is_unfinished(out, job):
        return out, planned, files.read_json(out / _UNFINISHED_FILE)["written"]
    for path, item in planned.items():
        files.check_output_file(path, config.overwrite)
        if not item.name:
            files.check_output_file(path.with_suffix(".txt"), config.overwrite)
    return out, planned, 0


def _check_references(config: Config, items: Iterable[Item]) -> bool:
    """Whether there are any."""
    references = dict.fromkeys(filter(None, (item.reference or config.reference for item in items)))
    for reference in (Path(name).expanduser() for name in references):
        (read_voice if is_voice_file(reference) else reference_audio)(reference)
    return bool(references)


def _tag(item: Item, given: str | None, trained: list[str]) -> str | None:
    """A row's language is put before its text only if the model has learnt that tag. The published one takes none."""
    if given is not None or not item.language:
        return given
    alike = [tag for tag in trained if primary_language(tag) == primary_language(item.language)]
    return item.language if item.language in alike else next(iter(alike), "")


def run(config: Config) -> Result:
    # 1. Read what to say and check it, before the model is looked for.
    given = [key for key in ("text", "text_file", "texts") if getattr(config, key)]
    require(given, "There is nothing to say: text= is missing. Give it, or a file as text_file= or texts=.")
    require(len(given) == 1, f"{'= and '.join(given)}= each say what to speak. Give only one of them.")
    if config.texts:
        items = _read_rows(config, config.texts)
        job = _job(config, config.texts, items)
        out, planned, done = _many_files(config, items, job)
    else:
        job, planned, done = None, _one_file(config), 0
        (out,) = planned
    respellings = read_lexicon(config.lexicon)
    for item in planned.values():
        check_breaks(item.text if config.split else checked_text(item.text))
    clones = _check_references(config, planned.values())

    # 2. Cut each text into utterances, as this model reads them.
    source = find_checkpoint(config.checkpoint).for_strength(config.strength)
    model = source.config
    check_available(model.codec_id)
    require(model.slots or not clones, "This checkpoint was trained without cloning. Leave the reference out.")
    require(not (config.voice and config.reference), "voice= and reference= each say who speaks. Give only one.")
    if config.voice and source.is_merged:  # A step's speakers are known only once it is loaded.
        model.speaker(config.voice)
    reference = Speaker(config.voice) if config.voice else config.reference
    language = "" if config.language == "none" else config.language
    reader = reader_for(model, config.normalise, respellings).in_language(language)
    if config.normalise and not (reader.keeps_language or language or model.language):
        check_normalising([item.text for item in planned.values() if not item.language])
    cuts: Cuts = "sentences" if config.split else "none"
    parts = {path: checked_script(item.text, reader.in_language(item.language), cuts) for path, item in planned.items()}
    tags = {path: _tag(item, language, source.languages) for path, item in planned.items()}

    # 3. Speak those that are left.
    from gepard_train.devices import check_fast_enough
    from gepard_train.synthesis.api import load
    from gepard_train.synthesis.long_text import Utterance, speak_in_order, write_joined

    check_fast_enough(config.device, model.layer_parameters, "device=cpu")
    voice = load(config.checkpoint, config.device, strength=config.strength)
    for path, part in parts.items():
        voice.check_readable(part, tags[path])
    left = list(parts.items())[done:]
    utterances = [
        Utterance(spoken, planned[path].reference or reference, tags[path])
        for path, part in left
        for spoken in utterances_of(part)
    ]
    # Each utterance keeps the seed that it has in a run that is never interrupted.
    spoken_before = sum(len(utterances_of(part)) for part in parts.values()) - len(utterances)
    seed = None if config.seed is None else config.seed + spoken_before
    if done:
        console.say(f"Resuming: {done:,} of the {len(planned):,} texts are in {out} already.")
    finished = speak_in_order(voice, utterances, config, seed)
    for number, (path, part) in enumerate(left, done):
        if job:
            files.write_json(out / _UNFINISHED_FILE, {"job": job, "written": number})
        written = write_joined(voice, finished, part, config.speed, path)
        if job and not planned[path].name:  # A benchmark's folder holds only what its scripts expect.
            files.write_text(path.with_suffix(".txt"), planned[path].text + "\n")
        for spoken, frames in written.capped:
            console.say(
                f"{path}: the model did not stop by itself, and was cut off at {frames} frames "
                f"(max_frames), in: {spoken}"
            )
        console.result(f"{path}: {written.seconds:.1f} s")
    if job:
        (out / _UNFINISHED_FILE).unlink()
    return Result(out)
