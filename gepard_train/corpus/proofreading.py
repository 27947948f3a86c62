"""Going through a corpus's clips, the most doubtful first, and keeping the edits."""

import glob
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from gepard_train import files
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.audio.reading import BadAudio, read_recording
from gepard_train.corpus.clip_list import Listed, read_clip_list
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.edits import DROPPED, Edit, Edits, edits_file, file_digest, name_of, read_edits, write_edits
from gepard_train.corpus.readers import pairing
from gepard_train.corpus.readers.clip import clean
from gepard_train.corpus.readers.folder import Folder, is_audio
from gepard_train.corpus.screening import text_problem
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.survey import rate_oddness
from gepard_train.errors import GepardError, require

_LONGEST_PLAYED_SECONDS = 180
_LONGEST_SPEAKER = 100
# A clip at half or twice the usual rate ranks with one in which this share of the characters was heard otherwise.
_DOUBT_OF_AN_ODD_RATE = 0.2


def recording_of(corpus: Corpus, one: Listed) -> Path | None:
    return corpus.folder.parent / one.audio if one.audio else None


def recorded_audio(corpus: Corpus, one: Listed) -> np.ndarray | None:
    """None if the recording is gone, or the clip came as codes."""
    recording = recording_of(corpus, one)
    if not (recording and recording.is_file()):
        return None
    try:
        return read_recording(recording, one.start, one.end, _LONGEST_PLAYED_SECONDS, one.channel).samples
    except BadAudio as error:
        raise GepardError(f"{recording} cannot be played: {error}.") from error


def place_of_text(corpus: Corpus, one: Listed) -> str:
    """Where it can be corrected. A clip with a transcript of its own is listed under its recording."""
    recording = recording_of(corpus, one)
    if not (recording and one.file and is_audio(one.file)):
        return one.place
    alike = sorted(recording.parent.glob(f"{glob.escape(recording.stem)}.*"))
    beside = pairing.transcripts_of(Folder(recording.parent, only=alike)).get(recording)
    return str(Path(one.file).with_name(beside[0].name)) if beside else f"the transcript of {one.file}"


@dataclass(frozen=True)
class Proof:
    """A clip as the next build will have it."""

    listed: Listed
    edit: Edit | None

    @property
    def text(self) -> str:
        return self.listed.text if self.edit is None or self.edit.text is None else self.edit.text

    @property
    def speaker(self) -> str | None:
        return self.listed.speaker if self.edit is None or self.edit.speaker is None else self.edit.speaker

    @property
    def is_dropped(self) -> bool:
        return bool(self.edit and self.edit.drop)

    @cached_property
    def is_usable(self) -> bool:
        if self.edit is None:
            return self.listed.reason in (None, DROPPED)
        return not self.is_dropped and text_problem(self.text) is None


def _by_doubt(clips: list[Listed]) -> list[Listed]:
    """Clips that were rejected for their text come first, since each is lost until someone mends it."""
    oddness = rate_oddness(np.array([len(one.text) for one in clips]), np.array([one.seconds for one in clips]))
    doubts = [
        (one.reason not in (None, DROPPED), max(one.disagreement or 0, _DOUBT_OF_AN_ODD_RATE * (odd > 1)), odd)
        for one, odd in zip(clips, oddness.tolist(), strict=True)
    ]
    return [clips[place] for place in sorted(range(len(clips)), key=doubts.__getitem__, reverse=True)]


@dataclass(frozen=True)
class Totals:
    clips: int
    minutes: float
    speakers: list[str | None]  # The one with the most clips first.
    reviewed: int
    dropped: int
    set_aside: int  # For their text, until someone mends it.


def totals_of(clips: list[Proof]) -> Totals:
    usable = [one for one in clips if one.is_usable]
    dropped = sum(one.is_dropped for one in clips)
    return Totals(
        clips=len(usable),
        minutes=sum(one.listed.seconds for one in usable) / 60,
        speakers=[speaker for speaker, _ in Counter(one.speaker for one in usable).most_common()],
        reviewed=sum(one.edit is not None for one in clips),
        dropped=dropped,
        set_aside=len(clips) - len(usable) - dropped,
    )


class Proofreading:
    """The order is fixed by the last build, so that no clip moves while it is being edited."""

    def __init__(self, folder: Path) -> None:
        self.corpus = Corpus(folder)
        self.path = edits_file(folder)
        self._listed = _by_doubt(read_clip_list(self.corpus))
        self._places: dict[str, list[int]] = {}
        for place, one in enumerate(self._listed):
            self._places.setdefault(name_of(one.id), []).append(place)
        self._proofs = [Proof(one, None) for one in self._listed]
        self._edits: list[Edit] = []
        self._read_at: tuple[int, int] | None = None
        self._lock = FileLock(files.beside(self.path, "lock"))

    def _stamp(self) -> tuple[int, int] | None:
        return (self.path.stat().st_mtime_ns, self.path.stat().st_size) if self.path.is_file() else None

    def _digest(self, one: Listed) -> str | None:
        return one.audio_digest or file_digest(recording_of(self.corpus, one))

    def _take(self, edits: list[Edit], changed: set[str]) -> None:
        """`changed` are the ids whose edits differ from those before. Only their names are looked at again."""
        names = set(map(name_of, changed))
        own = Edits((edit for edit in edits if name_of(edit.clip) in names), len(self.corpus.sources) > 1)
        for place in (place for name in names for place in self._places.get(name, ())):
            one = self._listed[place]
            self._proofs[place] = Proof(one, own.of(one.source, one.id, one.text, partial(self._digest, one)))
        self._edits = edits
        self._read_at = self._stamp()

    @property
    def clips(self) -> list[Proof]:
        """With the file as it is now: an editor or another tab may have changed it."""
        with self._lock:
            if self._stamp() != self._read_at:
                edits = read_edits(self.path) if self.path.is_file() else []
                self._take(edits, {edit.clip for edit in (*edits, *self._edits)})
        return self._proofs

    @property
    def language(self) -> str:
        return self.corpus.sources[0]["language"] or "en"

    def place_of(self, source: str, clip_id: str, likely: int) -> int:
        """`likely` is where the clip was last seen. A build since then may have moved it."""
        alike = self._places.get(name_of(clip_id), ())
        places = [place for place in alike if (self._listed[place].source, self._listed[place].id) == (source, clip_id)]
        require(places, f"The corpus no longer has the clip {clip_id}. Reload the page.")
        return likely if likely in places else places[0]

    def find(self, words: str, after: int) -> int:
        """The next clip whose name, text or speaker holds the words."""
        clips = self.clips
        wanted = clean(words).casefold()
        for place in (*range(after + 1, len(clips)), *range(after + 1)):
            if wanted in f"{clips[place].listed.id} {clips[place].text} {clips[place].speaker}".casefold():
                return place
        raise GepardError(f"No clip's name, text or speaker holds '{words}'.")

    def reference(self) -> int:
        """A clip to clone from: the main speaker's that is nearest to the longest reference that a model takes."""
        clips = self.clips
        speakers = totals_of(clips).speakers
        require(speakers, "Every clip is dropped or set aside, so there is none to clone from.")
        own = [place for place, one in enumerate(clips) if one.is_usable and one.speaker == speakers[0]]
        wanted = ExampleConfig().reference_max_seconds
        return min(own, key=lambda place: abs(clips[place].listed.seconds - wanted))

    def _add(self, place: int, **changes: Any) -> None:
        with self._lock:
            one = self.clips[place].listed
            edits = [
                *self._edits,
                Edit(clip=one.id, source=one.source, audio=self._digest(one), was=one.text, **changes),
            ]
            write_edits(self.path, edits)
            self._take(edits, {one.id})

    def keep(self, place: int, text: str, speaker: str) -> None:
        """Records that the clip is right with this text and speaker."""
        proof = self.clips[place]
        text = clean(text)
        speaker = clean(speaker)
        if problem := text_problem(text):
            raise GepardError(f"Not saved: {problem[0]}. Type what is said, or drop the clip.")
        require(
            len(speaker) <= _LONGEST_SPEAKER, f"Not saved: a speaker's name has at most {_LONGEST_SPEAKER} letters."
        )
        changes = {
            "text": text if text != proof.text else None,
            "speaker": speaker if speaker != (proof.speaker or "") else None,
            "drop": False if proof.is_dropped else None,
        }
        if proof.edit is None or any(value is not None for value in changes.values()):
            self._add(place, **changes)

    def drop(self, place: int) -> None:
        if not self.clips[place].is_dropped:
            self._add(place, drop=True)

    def undo(self) -> int | None:
        """Takes back the file's last edit. Returns the place of its clip, if the corpus still has that."""
        with self._lock:
            before = list(self.clips)
            require(self._edits, "There is nothing to undo.")
            *edits, last = self._edits
            write_edits(self.path, edits)
            self._take(edits, {last.clip})
        places = self._places.get(name_of(last.clip), [])
        named = next((place for place in places if clean(self._listed[place].id) == clean(last.clip)), None)
        return next((place for place in places if self._proofs[place] != before[place]), named)

    @cached_property
    def _codec(self) -> Codec:
        return load_codec(self.corpus.codec_id)

    def audio(self, place: int) -> np.ndarray:
        """The recording itself. Where that is gone, or the clip came as codes, it is decoded from the corpus."""
        one = self._listed[place]
        if (samples := recorded_audio(self.corpus, one)) is not None:
            return samples
        if one.row is None:
            raise GepardError("This clip cannot be played: its recording is not a file that can be found.")
        return self._codec.decode(self.corpus.codes(one.row))
