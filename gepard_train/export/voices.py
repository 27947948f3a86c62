"""Choosing the default voice. vLLM-Omni cannot clone, so it is the only voice that it serves."""

from pathlib import Path

import numpy as np

from gepard_train import console, fsq
from gepard_train.audio.codecs import load_codec
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.store import FEWEST_CLIPS, NO_SPEAKER, Corpus
from gepard_train.errors import require, some
from gepard_train.model.config import GepardConfig, read_metadata
from gepard_train.model.default_voice import DefaultVoice, voice_of
from gepard_train.model.enrolled_voice import CANNOT_BE_TRAINED_WITH, is_voice_file, read_voice
from gepard_train.model.sources import Source, read_run, saved_steps
from gepard_train.synthesis.inputs import reference_audio
from gepard_train.synthesis.voices import named_speakers, own_rows, speaker_count


def is_none(key: str) -> bool:
    return key.lower() in ("none", "null")


def from_recording(path: str, config: GepardConfig) -> DefaultVoice:
    require(config.slots, f"voice={path} cannot be used: the checkpoint was trained without cloning. Leave voice= out.")
    if is_voice_file(Path(path).expanduser()):
        enrolled = read_voice(Path(path).expanduser())
        return DefaultVoice(enrolled.name, enrolled.reference, enrolled)
    audio = reference_audio(path)
    name = Path(path).name.encode(errors="replace").decode()
    return DefaultVoice(name, load_codec(config.codec_id).encode(audio))


def typical_clip(corpus: Corpus, seconds: float, name: str) -> DefaultVoice:
    """The one nearest to that length, and cut to it."""
    rows = own_rows(corpus, corpus.training_rows)
    longest = max(round(seconds * fsq.FRAME_RATE), 1)
    row = rows[np.argmin(np.abs(corpus.index["frames"][rows].astype(int) - longest))]
    return DefaultVoice(name, corpus.codes(row)[:longest])


def _only_speaker(corpus: Corpus, settings: ExampleConfig) -> DefaultVoice | None:
    """From a clip as long as the longest reference that training takes."""
    rows = own_rows(corpus, corpus.training_rows)
    speakers = corpus.index["speaker"][rows].astype(int)
    # Rows that never get a reference train the null prefix itself, and that is then the voice to keep.
    trains_references = speakers[0] != NO_SPEAKER and len(rows) >= FEWEST_CLIPS and settings.null_share < 1
    if not trains_references or (speakers != speakers[0]).any():
        return None
    return typical_clip(corpus, settings.reference_max_seconds, corpus.value(rows[0], "speaker"))


def _has_chosen(run: Path) -> bool:
    """Resuming must not change the result."""
    record = read_run(run)
    return record is not None and record["config"].get("voice", "auto") == "auto"


def for_finetuning(key: str, corpus: Corpus, source: Source, settings: ExampleConfig, run: Path) -> DefaultVoice | None:
    if key != "auto":
        voice = None if is_none(key) else from_recording(key, source.config)
        require(not (voice and voice.enrolled), f"voice={key} {CANNOT_BE_TRAINED_WITH}")
    elif _has_chosen(run):
        voice = voice_of(Source(str(run), saved_steps(run)[-1]))
    else:
        voice = _only_speaker(corpus, settings) if source.config.slots else None
    if voice:
        reason = "The corpus has one speaker, so the" if key == "auto" else "The"
        console.say(f"{reason} result's default voice will be '{voice.name}'. voice=none leaves it as it is.")
    elif key == "auto" and source.config.slots and speaker_count(corpus) > 1:
        console.say("The corpus has several speakers. To make one the default voice, add voice=RECORDING.")
    if source.config.slots and (named := named_speakers(corpus, settings.reference_max_seconds)):
        console.say(f"The result will carry the speakers {some(named)}, for `speak voice=` and the server.")
    if not voice and read_metadata(source.folder).get("voice"):
        console.say(
            f"The default voice of {source.name} is one person's. Rows without a reference will draw it towards this "
            "corpus; voice=RECORDING sets it again afterwards."
        )
    return voice
