"""From a row with named columns to a clip, whatever kind of file it came from."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gepard_train import fsq
from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.readers.folder import Folder
from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.corpus.store import LAYERS
from gepard_train.errors import GepardError, require, some

# In order of preference.
USUAL_NAMES = {
    "audio": "audio_filepath audio_file file_name audio_path audio wav_filename wav_path wav path filename file "
    "file_path filepath id",
    "text": "normalized_text normalised_text normalized_transcription text_normalized text transcription transcript "
    "sentence caption transcript_path transcript_file text_path text_file txt_path "
    "text_filepath transcript_filepath",
    "speaker": "speaker speaker_name speaker_id client_id spk_id spk reader",
}
# The columns that say which part of a recording a row is.
TIMES = ("offset", "duration", "start", "start_time", "end", "end_time", "stop")
CHANNELS = ("channel", "channel_id", "channel_selector")
SCORE = "dnsmos"
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_TRANSCRIPT_FILE = re.compile(r"[^\0]{1,1000}\.(txt|lab)", re.IGNORECASE)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


@dataclass(frozen=True)
class Columns:
    text: str
    audio: str | None  # None for tokenised rows.
    speaker: str | None


def column_for(role: str, names: Iterable[str], config: ReaderConfig) -> str | None:
    present = {_plain(name): name for name in reversed(list(names))}
    chosen = getattr(config, f"{role}_column")
    return next(
        (present[_plain(n)] for n in ([chosen] if chosen else USUAL_NAMES[role].split()) if _plain(n) in present), None
    )


def choose_columns(names: list[str], config: ReaderConfig, origin: str) -> Columns:
    layers = [name for name in names if re.fullmatch(r"nano_layer_\d+", name)]
    require(
        not layers or set(layers) == set(LAYERS),
        f"{origin} has {len(layers)} code layers ({some(layers, 9)}), and Gepard needs nano_layer_1 to nano_layer_8. "
        "Four layers come from another codec, as in KaniTTS corpora. Make the corpus from the audio instead.",
    )
    found = {role: column_for(role, names, config) for role in USUAL_NAMES}
    for role, name in found.items():
        needed = role == "text" or (role == "audio" and not layers) or getattr(config, f"{role}_column")
        if needed and name is None:
            raise GepardError(f"{origin} has no {role} column among {some(names, 12)}. Name it with {role}_column=.")
    return Columns(str(found["text"]), None if layers else found["audio"], found["speaker"])


def _with_tokens(clip: Clip, record: Mapping[str, Any]) -> Clip:
    try:
        layers = [np.asarray(record.get(layer)) for layer in LAYERS]
    except ValueError:
        layers = []
    if not layers or any(layer.ndim != 1 or (layer.size and layer.dtype.kind not in "iu") for layer in layers):
        return clip.rejected("malformed row", "each nano_layer must be a list of whole numbers")
    lengths, stated = [len(layer) for layer in layers], record.get("encoded_len")
    if len(set(lengths)) > 1 or stated not in (None, lengths[0]):
        return clip.rejected("lengths disagree", f"encoded_len is {stated}, and the layers hold {lengths}")
    tokens = np.stack(layers)
    if tokens.size and (tokens.min() < 0 or tokens.max() >= fsq.GROUP_SIZE):
        layer, frame = np.argwhere((tokens < 0) | (tokens >= fsq.GROUP_SIZE))[0]
        detail = f"{LAYERS[layer]} holds {tokens[layer, frame]}, outside 0 to 2015; was it made by another codec?"
        return clip.rejected("codes out of range", detail)
    score = record.get(SCORE)
    return replace(clip, tokens=tokens.astype(np.uint16), dnsmos=score if isinstance(score, int | float) else None)


def seconds_in(stamp: Any) -> float:
    """Of 62.5, 62.5s, 1:02.5 or 00:01:02,500."""
    fields = str(stamp).strip().removesuffix("s").replace(",", ".").split(":")
    return sum(float(field) * 60**place for place, field in enumerate(reversed(fields[-3:])))


def _with_segment(clip: Clip, record: Mapping[str, Any]) -> Clip:
    """A part of a recording: by `offset` and `duration` as in NeMo, or by `start` and `end`."""
    times = {name.lower(): value for name, value in record.items() if name.lower() in TIMES and value not in (None, "")}
    first = next((times[name] for name in ("offset", "start", "start_time") if name in times), None)
    if first is None:
        return clip
    try:
        start = seconds_in(first)
        ends = [seconds_in(times[name]) for name in ("end", "end_time", "stop") if name in times]
        end = ends[0] if ends else start + seconds_in(times["duration"]) if "duration" in times else None
    except (TypeError, ValueError):
        return clip.rejected("malformed row", "a segment's times must be seconds, such as 62.5 or 1:02.5")
    return as_segment(replace(clip, id=f"{clip.id}@{start:g}"), start, end)


def as_segment(clip: Clip, start: float, end: float | None) -> Clip:
    if not 0 <= start < math.inf or (end is not None and not start < end < math.inf):
        return clip.rejected("malformed row", f"the segment runs from {start:g} to {end}; correct its times")
    return replace(clip, start=start, end=end)


def channel_in(value: Any) -> int | None:
    """Of 1, B or right. None for anything else, such as the name of a broadcaster's channel."""
    name = str(value).strip().lower()
    return int(name) if re.fullmatch("[0-9]{1,2}", name) else _SIDES.get(name)


def _with_text_from_its_file(clip: Clip, folder: Folder, beside: Path) -> Clip:
    """A cell may name the transcript's file, in place of holding the words."""
    if not _TRANSCRIPT_FILE.fullmatch(clip.text):
        return clip
    parts = clip.text.replace("\\", "/").split("/")
    endings = ("/".join(parts[first:]) for first in range(max(len(parts) - 1, 1)))  # Of a path from another machine.
    places = (place / ending for ending in endings for place in (beside, beside / "txt", folder.root))
    if (path := next(filter(os.path.isfile, places), None)) is None:
        detail = f"no file for '{clip.text}'; correct the path"
        return clip if " " in clip.text else replace(clip, text="").rejected("no transcript", detail)
    folder.used.add(path)
    return replace(clip, text=clean(" ".join(read_lines(path))))


def with_labels(clip: Clip, record: Any, config: ReaderConfig) -> Clip:
    """From the JSON of one recording. Any times in it tell where the clip came from, and are not used."""
    if not isinstance(record, dict):
        return clip.rejected("malformed row", "its labels are not a JSON object")
    text, speaker = (record.get(column_for(role, record, config)) for role in ("text", "speaker"))
    if isinstance(text, bool) or not isinstance(text, str | int | None):
        return clip.rejected("malformed row", "its transcript is not text")
    clip = clip if speaker is None else replace(clip, speaker=clean(str(speaker)) or None, is_speaker_guessed=False)
    return replace(clip, text=clean("" if text is None else str(text)))


def clip_of(record: Mapping[str, Any], columns: Columns, file: str, line: int, folder: Folder, beside: Path) -> Clip:
    text, speaker = record.get(columns.text), record.get(columns.speaker) if columns.speaker else None
    clip = Clip(file, line, speaker=None if speaker is None else clean(str(speaker)) or None)
    if isinstance(text, bool) or not isinstance(text, str | int | None):
        clip = clip.rejected("malformed row", f"'{columns.text}' is not text")
    clip = replace(clip, text=clean("" if text is None else str(text)))
    own_id = str(record.get("id") or f"{Path(file).stem}:{line}")
    if columns.audio is None:
        return _with_tokens(replace(clip, id=own_id), record)
    audio = record.get(columns.audio)
    if isinstance(audio, dict):  # The Audio feature of Hugging Face datasets.
        own_id, audio = str(record.get("id") or audio.get("path") or own_id), audio.get("bytes") or audio.get("path")
    if isinstance(audio, bytes):  # Already cut: times beside it tell where it came from.
        return replace(clip, id=own_id, audio=audio)
    if not isinstance(audio, str | int) or audio == "":
        return replace(clip, id=own_id).rejected("missing audio", f"'{columns.audio}' names no file")
    clip = _with_text_from_its_file(folder.attach_audio(clip, str(audio), beside), folder, beside)
    channel = next((value for name, value in record.items() if name.lower() in CHANNELS), None)
    return _with_segment(replace(clip, channel=channel_in(channel)), record)
