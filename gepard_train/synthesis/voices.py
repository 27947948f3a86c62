"""Reference voices, from recordings or from a corpus."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gepard_train import fsq
from gepard_train.audio.codecs import Codec
from gepard_train.corpus.readers.folder import Folder
from gepard_train.corpus.store import CORPUS_FILE, FEWEST_CLIPS, NO_SPEAKER, Corpus
from gepard_train.errors import require
from gepard_train.model.enrolled_voice import CANNOT_BE_TRAINED_WITH, SUFFIX, EnrolledVoice, is_voice_file, read_voice
from gepard_train.model.sources import Source
from gepard_train.synthesis.inputs import REFERENCE_SECONDS, reference_audio

MAX_VOICE_FILES = 5_000
REPLAY = "replay"
# A corpus with more is teaching the model to clone, and nobody will ask for its speakers by name.
MOST_NAMED_SPEAKERS = 100


@dataclass(frozen=True, eq=False)
class ReferenceVoice:
    name: str  # Shared by the references of one speaker.
    codes: np.ndarray
    file: Path | None = None
    enrolled: EnrolledVoice | None = None  # With one, `codes` is the clip that its fit started from.
    # Other clips of the speaker. With them, judges compare speech with the person, and not with the one reference.
    recordings: tuple[np.ndarray, ...] = ()
    # Whether the model under test carries a speaker of this name, and speaks as that.
    is_carried: bool = False

    @classmethod
    def of_enrolled(cls, voice: EnrolledVoice) -> "ReferenceVoice":
        return cls(voice.name, voice.reference, enrolled=voice)

    def audio(self, codec: Codec) -> list[np.ndarray]:
        """The clips that the judges compare speech with."""
        if self.recordings:
            return [codec.decode(codes) for codes in self.recordings]
        if self.enrolled:
            return [codec.decode(self.enrolled.speech)]
        return [reference_audio(self.file) if self.file else codec.decode(self.codes)]


def voice_of_file(path: Path, codec: Codec, name: str | None = None) -> ReferenceVoice:
    if is_voice_file(path):
        return ReferenceVoice.of_enrolled(read_voice(path))
    return ReferenceVoice(name or f"{path.parent.name}/{path.stem}", codec.encode(reference_audio(path)), path)


def voice_of_row(corpus: Corpus, row: int) -> ReferenceVoice:
    name = corpus.value(row, "speaker") or corpus.value(row, "id")
    return ReferenceVoice(name, corpus.codes(row)[: round(REFERENCE_SECONDS * fsq.FRAME_RATE)])


def own_rows(corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    """Without those of a source named replay, which only guards against forgetting."""
    replayed = [number for number, source in enumerate(corpus.sources) if source["name"] == REPLAY]
    kept = rows[~np.isin(corpus.index["source"][rows], replayed)] if replayed else rows
    return kept if len(replayed) < len(corpus.sources) else rows


def speaker_count(corpus: Corpus) -> int:
    speakers = np.unique(corpus.index["speaker"][own_rows(corpus, corpus.training_rows)])
    return int((speakers != NO_SPEAKER).sum())


def named_speakers(corpus: Corpus, seconds: float) -> dict[str, np.ndarray]:
    """Those that a fine-tune carries, each with the clip that is nearest to that length."""
    rows = own_rows(corpus, corpus.training_rows)
    longest = max(round(seconds * fsq.FRAME_RATE), 1)
    rows = rows[np.argsort(np.abs(corpus.index["frames"][rows].astype(int) - longest), kind="stable")]
    speakers, firsts, counts = np.unique(corpus.index["speaker"][rows], return_index=True, return_counts=True)
    chosen = rows[firsts[(speakers != NO_SPEAKER) & (counts >= FEWEST_CLIPS)]]
    if not 1 < len(chosen) <= MOST_NAMED_SPEAKERS:
        return {}
    return {corpus.value(row, "speaker"): corpus.codes(row)[:longest] for row in chosen}


def corpus_voices(corpus: Corpus, most: int, seed: int) -> list[ReferenceVoice]:
    """Clips long enough to clone from, going round the speakers so that each is heard."""
    rows = np.random.default_rng(seed).permutation(own_rows(corpus, corpus.training_rows))[: 1_000 * most]
    rows = rows[np.argsort(corpus.index["frames"][rows] < 3 * fsq.FRAME_RATE, kind="stable")]
    turns: dict[int, int] = {}
    ordered: list[tuple[int, int, int]] = []
    for row, speaker in zip(rows, corpus.index["speaker"][rows].tolist(), strict=True):
        turns[speaker] = turn = turns.get(speaker, -1) + 1
        ordered.append((0 if speaker == NO_SPEAKER else turn, len(ordered), row))
    return [voice_of_row(corpus, row) for _, _, row in sorted(ordered)[:most]]


def read_voices(
    names: Sequence[str], source: Source, codec: Callable[[], Codec], most: int, seed: int
) -> list[ReferenceVoice]:
    """`most` and `seed` decide what is drawn from a corpus."""
    require(source.config.slots or not names, f"{source.name} was trained without cloning. Leave voices= out.")
    voices: list[ReferenceVoice] = []
    for name in names:
        path = Path(name).expanduser()
        require(path.exists(), f"voices={name} does not exist. Give a recording, a folder of them, or a corpus.")
        if (path / CORPUS_FILE).is_file():
            corpus = Corpus(path)
            corpus.check_codec(source.config.codec_id, source.name)
            voices += corpus_voices(corpus, most, seed)
            continue
        recordings = [*Folder(path).audio, *sorted(path.rglob(f"*{SUFFIX}"))] if path.is_dir() else [path]
        require(
            0 < len(recordings) <= MAX_VOICE_FILES,
            f"voices={name} holds {len(recordings):,} recordings. Give from 1 to {MAX_VOICE_FILES:,}, or a corpus.",
        )
        for recording in recordings:  # A subfolder is taken for one speaker's.
            parts = recording.relative_to(path).parts
            voices.append(voice_of_file(recording, codec(), parts[0] if len(parts) > 1 else None))
    return voices


def check_trainable(voices: Sequence[ReferenceVoice]) -> None:
    for voice in voices:
        require(not voice.enrolled, f"'{voice.name}' in voices= {CANNOT_BE_TRAINED_WITH}")
