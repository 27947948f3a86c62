"""Labels in the files' names, by a pattern such as {speaker}_{text}."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.readers.folder import Folder, stem_of
from gepard_train.corpus.readers.sidecars import whole_recordings


def _expression(pattern: str) -> re.Pattern[str]:
    """{text} takes all that it can, since it may hold the separator. The other fields take as little."""
    fields = {"text": "(?P<text>[^/]+)", "speaker": "(?P<speaker>[^/]+?)"}
    pieces = re.split(r"\{(\w*)\}", stem_of(pattern))
    body = "".join(fields.get(piece, "[^/]+?") if place % 2 else re.escape(piece) for place, piece in enumerate(pieces))
    return re.compile(f"(?:^|/){body}$")


def labelled(clip: Clip, pattern: str) -> Clip:
    if clip.problem or not isinstance(clip.audio, Path):
        return clip
    found = _expression(pattern).search(stem_of(clip.audio.absolute().as_posix()))
    if found is None:
        return clip.rejected("malformed row", f"its name does not fit pattern={pattern}; rename it, or correct that")
    labels = found.groupdict()
    text = clean(labels["text"].replace("_", " ")) if "text" in labels else clip.text
    if "speaker" in labels:
        clip = replace(clip, speaker=clean(labels["speaker"]), is_speaker_guessed=False)
    return replace(clip, text=text)


def read_names(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    """The rows are yet to be `labelled`."""
    yield from whole_recordings(folder, folder.audio)
