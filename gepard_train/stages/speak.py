"""`speak`: a text, or a file of them, as WAV files."""

from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.audio.codecs import check_available
from gepard_train.errors import require
from gepard_train.model.enrolled_voice import is_voice_file, read_voice
from gepard_train.model.sources import find_checkpoint
from gepard_train.settings import CHANGE_NO_RESULT, Seed
from gepard_train.stages.fingerprints import by_content
from gepard_train.stages.result import Result
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import (
    MAX_LONG_CHARACTERS,
    checked_script,
    checked_text,
    read_texts,
    reference_audio,
    text_lines,
)
from gepard_train.synthesis.reading import ReadingConfig, read_lexicon, reader_for
from gepard_train.text.languages import check_normalising
from gepard_train.text.markup import check_breaks
from gepard_train.text.script import utterances_of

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
    """A file with one text a line. Each becomes a numbered WAV, with a .txt beside it. The same command resumes."""
    encoding: str | None = None
    """That file's encoding, such as cp1250. Unset: it is detected."""
    out: Path | None = None
    """The WAV file to write, or the folder for texts. Unset: the first free name like runs/speech.wav."""
    reference: str | None = None
    """3 to 15 seconds of the voice to clone, or a file from `enrol`. Unset: the checkpoint's default voice."""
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


def _one_file(config: Config) -> dict[Path, str]:
    out = config.out or files.unused_path(Path("runs/speech.wav"))
    files.check_output_file(out, config.overwrite)
    require(out.suffix.lower() == ".wav", f"out={out} would hold WAV audio. End its name in .wav.")
    text = "\n".join(text_lines(config.text_file, "text_file", config.encoding)) if config.text_file else config.text
    return {out: checked_text(text, MAX_LONG_CHARACTERS)}


def _job(config: Config) -> dict[str, Any]:
    """What the speech depends on, with its files and its model by their contents."""
    keys = config.model_dump(mode="json", exclude=CHANGE_NO_RESULT)
    return {"format_version": _FORMAT_VERSION} | keys | by_content(keys)


def _is_unfinished(folder: Path, job: dict[str, Any]) -> bool:
    return (folder / _UNFINISHED_FILE).is_file() and files.read_json(folder / _UNFINISHED_FILE).get("job") == job


def _numbered_files(config: Config, source: Path) -> tuple[dict[Path, str], int]:
    """Also how many of them an interrupted command has written."""
    texts = read_texts(source, "texts", config.encoding)
    job = _job(config)
    begun = (folder for folder in sorted(Path("runs").glob("speech*")) if _is_unfinished(folder, job))
    out = config.out or next(begun, None) or files.unused_path(Path("runs/speech"))
    require(
        not out.is_file() and out.suffix.lower() != ".wav",
        f"texts= makes a WAV for each line, so out={out} must be a folder. For one WAV, use text_file=.",
    )
    digits = max(4, len(str(len(texts))))
    planned = {out / f"{number:0{digits}}.wav": text for number, text in enumerate(texts, 1)}
    if _is_unfinished(out, job):
        return planned, files.read_json(out / _UNFINISHED_FILE)["written"]
    for path in planned:
        files.check_output_file(path, config.overwrite)
        files.check_output_file(path.with_suffix(".txt"), config.overwrite)
    return planned, 0


def run(config: Config) -> Result:
    given = [key for key in ("text", "text_file", "texts") if getattr(config, key)]
    require(given, "There is nothing to say: text= is missing. Give it, or a file as text_file= or texts=.")
    require(len(given) == 1, f"{'= and '.join(given)}= each say what to speak. Give only one of them.")
    planned, done = _numbered_files(config, config.texts) if config.texts else (_one_file(config), 0)
    folder = next(iter(planned)).parent
    respellings = read_lexicon(config.lexicon)
    for text in planned.values():
        check_breaks(text if config.split else checked_text(text))
    if config.reference:
        reference = Path(config.reference).expanduser()
        (read_voice if is_voice_file(reference) else reference_audio)(reference)
    model = find_checkpoint(config.checkpoint).for_strength(config.strength).config
    check_available(model.codec_id)
    language = "" if config.language == "none" else config.language
    reader = reader_for(model, config.normalise, respellings).in_language(language)
    if config.normalise and not (reader.keeps_language or language or model.language):
        check_normalising(list(planned.values()))
    parts = {
        path: checked_script(text, reader, "sentences" if config.split else "none") for path, text in planned.items()
    }
    from gepard_train.synthesis.api import load
    from gepard_train.synthesis.long_text import speak_in_order, write_joined

    voice = load(config.checkpoint, config.device, strength=config.strength)
    voice.check_readable(line for part in parts.values() for line in part)
    left = list(parts.items())[done:]
    utterances = [one for _, part in left for one in utterances_of(part)]
    # Each utterance keeps the seed that it has in a run that is never interrupted.
    spoken_before = sum(len(utterances_of(part)) for part in parts.values()) - len(utterances)
    seed = None if config.seed is None else config.seed + spoken_before
    if done:
        console.say(f"Resuming: {done:,} of the {len(planned):,} texts are in {folder} already.")
    job = _job(config) if config.texts else None
    finished = speak_in_order(voice, utterances, config.reference, config, seed, language)
    for number, (path, part) in enumerate(left, done):
        if job:
            files.write_json(folder / _UNFINISHED_FILE, {"job": job, "written": number})
        written = write_joined(voice, finished, part, config.speed, path)
        if job:
            files.write_text(path.with_suffix(".txt"), planned[path] + "\n")
        for spoken, frames in written.capped:
            console.say(
                f"{path}: the model did not stop by itself, and was cut off at {frames} frames "
                f"(max_frames), in: {spoken}"
            )
        console.result(f"{path}: {written.seconds:.1f} s")
    if job:
        (folder / _UNFINISHED_FILE).unlink()
    return Result(folder if job else next(iter(planned)))
