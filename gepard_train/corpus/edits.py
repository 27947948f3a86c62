"""`CORPUS-edits.jsonl`: a proofreader's corrections. They are laid over the sources at every build."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gepard_train import files
from gepard_train.corpus.encoding import content_digest
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.readers.folder import EDITS_ENDING
from gepard_train.corpus.readers.text_files import numbered_lines
from gepard_train.errors import GepardError, require, some

FORMAT_VERSION = 2
MAX_BYTES = 100 << 20
DROPPED = "dropped"
_EXAMPLE = '{"clip": "001", "text": "What is said."}'


class Edit(BaseModel):
    """One line of the file. An edit that changes nothing says that someone has listened, and the text is right."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    clip: str = Field(min_length=1)
    source: str | None = None  # It counts only in a corpus of several sources.
    # A digest of the audio that was heard. A new take under the same name must not get the old one's edits.
    audio: str | None = None
    # The text that the source had. A correction of it lapses when the source changes it.
    was: str | None = None
    text: str | None = None
    speaker: str | None = None
    drop: bool | None = None


def edits_file(corpus: Path) -> Path:
    """Beside the corpus and not in it, so that deleting the corpus loses no one's work."""
    return Path(f"{corpus}{EDITS_ENDING}")


def _edit_of(line: str, place: str) -> Edit | None:
    """None for the line that holds the version."""
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        record = None
    require(isinstance(record, dict), f"{place} is not a JSON object. Write one edit on each line, like {_EXAMPLE}.")
    if "format_version" in record and "clip" not in record:
        files.check_version(record, Path(place), FORMAT_VERSION)
        return None
    try:
        return Edit.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        raise GepardError(
            f"{place}, key '{problem['loc'][0]}': {problem['msg']}. An edit has clip, and any of text, speaker, drop, "
            f"source, audio and was, like {_EXAMPLE}."
        ) from None


def read_edits(path: Path) -> list[Edit]:
    require(path.is_file(), f"edits={path} does not exist. Correct the path, or leave the key out.")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over 100 MB. Put the corrections into the source instead.")
    return [edit for number, line in numbered_lines(path) if (edit := _edit_of(line, f"{path}, line {number}"))]


def write_edits(path: Path, edits: Iterable[Edit]) -> None:
    lines = [json.dumps({"format_version": FORMAT_VERSION})]
    lines += [edit.model_dump_json(exclude_none=True) for edit in edits]
    files.write_text(path, "\n".join(lines) + "\n")


def storable(name: str) -> str:
    """A file's name need not be valid Unicode, and the strings of Arrow and JSON must."""
    return name.encode(errors="replace").decode()


def name_of(clip_id: str) -> str:
    """The part of an id that stays when the clip moves to another folder."""
    return clean(storable(clip_id)).rpartition("/")[2]


@lru_cache(maxsize=16)
def _digest_of(path: Path, size: int, changed_at: int) -> str:
    return content_digest(path).hex()[:16]


def file_digest(path: Path | None) -> str | None:
    """None for a file that cannot be read. The segments of a long recording share one reading of it."""
    try:
        return _digest_of(path, path.stat().st_size, path.stat().st_mtime_ns) if path else None
    except OSError:
        return None


def digest_of_row(clip: Clip) -> str | None:
    """Of audio or tokens that are in the row itself."""
    content = clip.audio if clip.tokens is None else clip.tokens.tobytes()
    return hashlib.sha256(content).hexdigest()[:16] if isinstance(content, bytes) else None


class Edits:
    """The edits by clip. A later line wins over an earlier one, key by key."""

    def __init__(self, edits: Iterable[Edit], has_several_sources: bool) -> None:
        self._has_several_sources = has_several_sources
        self._by_name: dict[str, list[Edit]] = {}
        for edit in edits:
            self._by_name.setdefault(name_of(edit.clip), []).append(edit)
        self._unused = {edit for own in self._by_name.values() for edit in own}

    def _what_holds(
        self, edit: Edit, source: str, clip_id: str, text: str, audio: Callable[[], str | None]
    ) -> Edit | None:
        is_its_source = not self._has_several_sources or edit.source in (None, source)
        if not is_its_source or clean(edit.clip) != clip_id:
            # Ids start at the folder that holds all of a source, so they change when a file is put beside an archive.
            has_moved = edit.audio and clean(edit.was or "") == storable(text) and audio() == edit.audio
            return edit if has_moved else None
        if edit.audio and audio() not in (None, edit.audio):
            return None
        if edit.was is None or clean(edit.was) == storable(text):
            return edit
        # A drop and a speaker are about the audio, so they outlast the text. But an id may be only a line's number,
        # and a row that has moved there must not get another's edit.
        is_same_audio = edit.audio or not re.search(r":\d+$", edit.clip)
        is_about_audio = edit.drop is not None or edit.speaker is not None
        return edit.model_copy(update={"text": None}) if is_same_audio and is_about_audio else None

    def of(self, source: str, clip_id: str, text: str, audio: Callable[[], str | None]) -> Edit | None:
        """All of a clip's edits as one. `text` is the source's own, and `audio` gives the digest of its audio."""
        merged: dict[str, Any] = {}
        for edit in self._by_name.get(name_of(clip_id), ()):
            if held := self._what_holds(edit, source, clean(storable(clip_id)), text, audio):
                merged |= held.model_dump(exclude_none=True)
                if held.text == edit.text:
                    self._unused.discard(edit)
        return Edit(**merged) if merged else None

    def applied(self, source: str, clips: Iterable[Clip]) -> Iterator[Clip]:
        for clip in clips:
            clip = replace(clip, text_as_read=clip.text, audio_digest=digest_of_row(clip))
            audio = partial(file_digest, clip.audio) if isinstance(clip.audio, Path) else partial(digest_of_row, clip)
            if edit := self.of(source, clip.id, clip.text, audio):
                clip = with_edit(clip, edit)
            yield clip

    def notes(self, path: Path | None) -> list[str]:
        """Call it after every source was read."""
        if not self._unused:
            return []
        names = sorted({edit.clip for edit in self._unused})
        return [
            f"Warning: the edits in {path} to {some(names)} were not applied. The source has no such clip, or its text "
            "or its recording has changed since."
        ]


def with_edit(clip: Clip, edit: Edit) -> Clip:
    clip = replace(clip, is_proofread=edit.was is None or clean(edit.was) == storable(clip.text))
    if edit.speaker is not None:
        clip = replace(clip, speaker=clean(edit.speaker) or None, has_edited_speaker=True, is_speaker_guessed=False)
    if edit.text is not None:
        lacked_only_this = clip.problem is not None and clip.problem[0] == "no transcript"
        clip = replace(clip, text=clean(edit.text), problem=None if lacked_only_this else clip.problem)
    return replace(clip, problem=(DROPPED, "it was dropped in proofreading")) if edit.drop else clip
