"""The list beside a corpus of where each clip came from, and what was heard in it.

A corpus may be published, so it holds no path. Proofreading and the corpus's page need the paths, and read this.
"""

import json
import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gepard_train import files, fsq
from gepard_train.audio.decoding import seconds_of
from gepard_train.corpus.edits import DROPPED, storable
from gepard_train.corpus.readers.clip import Clip
from gepard_train.corpus.store import CORPUS_FILE, Corpus

FORMAT_VERSION = 2
# No one proofreads more, and a list of every row of a pretraining corpus would be larger than its codes.
MOST_LISTED = 200_000


@dataclass(frozen=True)
class Listed:
    id: str
    source: str
    text: str  # As the source has it, before any edit.
    speaker: str | None
    seconds: float
    row: int | None = None  # In the corpus. None for a clip that was rejected.
    reason: str | None = None  # Why it was rejected.
    file: str | None = None  # Where its row was read.
    line: int | None = None
    audio: str | None = None  # From the folder that holds the corpus, so that the two can move together.
    start: float = 0.0
    end: float | None = None
    heard: str | None = None
    disagreement: float | None = None  # Between that and the text which the corpus was built with.
    is_proofread: bool = False
    channel: int | None = None
    audio_digest: str | None = None  # If the audio is not a file.

    @property
    def place(self) -> str:
        """Where its text can be corrected."""
        return f"{self.file}, line {self.line}" if self.line else self.file or self.id


def _path(corpus: Path) -> Path:
    return files.beside(corpus, "clips.json")


def _seconds(clip: Clip, frames: int | None) -> float:
    if frames is not None:
        return frames / fsq.FRAME_RATE
    if clip.end is not None:
        return clip.end - clip.start
    return (seconds_of(clip.audio) or 0.0) if isinstance(clip.audio, Path) else 0.0


class ClipLister:
    # What a proofreader can mend or take back. A clip that is silent or unreadable stays so, whatever its text.
    _MENDABLE = (DROPPED, "wrong transcript", "no transcript", "empty text", "no words", "garbled text")

    def __init__(self, corpus: Path) -> None:
        self._corpus = corpus
        self._home = os.path.abspath(corpus.parent)
        self._listed: list[Listed] = []

    def _place(self, path: str | Path) -> str:
        whole = Path(os.path.abspath(path))
        return str(whole.relative_to(self._home) if whole.is_relative_to(self._home) else whole)

    def add(self, source: str, clip: Clip, row: int | None = None, frames: int | None = None) -> None:
        reason = clip.problem[0] if clip.problem else None
        if len(self._listed) >= MOST_LISTED or (reason and reason not in self._MENDABLE):
            return
        self._listed.append(
            Listed(
                id=storable(clip.id),
                source=source,
                text=storable(clip.text if clip.text_as_read is None else clip.text_as_read),
                speaker=clip.speaker and storable(clip.speaker),
                seconds=round(_seconds(clip, frames), 3),
                row=row,
                reason=reason,
                file=storable(clip.file),
                line=clip.line,
                audio=self._place(clip.audio) if isinstance(clip.audio, Path) else None,
                start=clip.start,
                end=clip.end,
                heard=clip.heard,
                disagreement=clip.disagreement,
                is_proofread=clip.is_proofread,
                channel=clip.channel,
                audio_digest=clip.audio_digest,
            )
        )

    def write(self) -> None:
        """Call it once the corpus is in place. The fingerprint shows a list that a kill left out of date."""
        listing = {"format_version": FORMAT_VERSION, "corpus": Corpus(self._corpus).fingerprint}
        files.write_text(_path(self._corpus), json.dumps(listing | {"clips": [vars(one) for one in self._listed]}))


def read_clip_list(corpus: Corpus) -> list[Listed]:
    """A corpus that came without its list, as one from the Hub does, gives what it knows itself."""
    if _path(corpus.folder).is_file():
        stored = files.read_stamped(_path(corpus.folder), FORMAT_VERSION)
        if stored["corpus"] == corpus.fingerprint:
            return [Listed(**one) for one in stored["clips"]]
    rows = islice(corpus.columns("id", "source", "text", "speaker", "encoded_len"), MOST_LISTED)
    return [
        Listed(clip_id, source, text, speaker, frames / fsq.FRAME_RATE, row)
        for row, (clip_id, source, text, speaker, frames) in enumerate(rows)
    ]


def built_at(corpus: Path) -> tuple[int, ...]:
    """It differs after every build, for those who keep what they have read."""
    return tuple(path.stat().st_mtime_ns for path in (corpus / CORPUS_FILE, _path(corpus)) if path.is_file())
