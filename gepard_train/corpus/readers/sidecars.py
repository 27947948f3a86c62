"""Audio with its transcript in a file of the same name: beside it, in a parallel folder, or in VCTK's tree."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from gepard_train.audio.decoding import seconds_of
from gepard_train.corpus.config import AudioConfig, ReaderConfig
from gepard_train.corpus.readers import pairing, timed
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.readers.folder import Folder, is_notes, stem_of
from gepard_train.corpus.readers.records import as_segment, with_labels
from gepard_train.corpus.readers.text_files import code_page_of, read_lines
from gepard_train.errors import GepardError
from gepard_train.prompt import primary_language

_SPLIT = re.compile(r"(train|dev|test|eval|val|valid|validation)([-_].*)?", re.IGNORECASE)
# A start and an end in samples or in 100 ns, as TIMIT and HTS write them. Nothing in the file says which.
_UNKNOWN_TIMES = re.compile(r"\d+(\.\d+)?\s+(\d{5,}|\d+\.\d{3,})\s")
# What subtitles show for a sound that is not speech: [Music], (applause), or notes.
_ONLY_A_SOUND = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|[\u266a\u266b].*")


def transcript_files(folder: Folder) -> set[Path]:
    return {path for own in pairing.transcripts_of(folder).values() for path in own}


def speakers_by_folder(paths: list[Path], default: str) -> list[str]:
    """The first level of folders that tells the files apart, other than a level of splits such as dev-clean."""
    parents = [path.parent.parts for path in paths]
    for level in range(max(map(len, parents), default=0)):
        names = {parts[level] if level < len(parts) else default for parts in parents}
        if len(names) > 1 and not all(map(_SPLIT.fullmatch, names)):
            return [parts[level] if level < len(parts) else default for parts in parents]
    return [default] * len(paths)


def _cut(whole: Clip, cues: list[timed.Cue], transcript: Path) -> Iterator[Clip]:
    for cue in cues:
        clip = replace(whole, file=str(transcript), line=cue.line, id=f"{whole.id}@{cue.start:g}", text=cue.text)
        clip = as_segment(replace(clip, speaker=cue.speaker or whole.speaker), cue.start, cue.end)
        yield (
            clip.rejected("not speech", f"its text is '{cue.text[:40]}'") if _ONLY_A_SOUND.fullmatch(cue.text) else clip
        )


class _Reader:
    def __init__(self, folder: Folder, config: ReaderConfig, transcripts: Iterable[Path]) -> None:
        self._folder = folder
        self._config = config
        readable = (path for path in transcripts if path.stat().st_size <= pairing.LARGEST_TRANSCRIPT)
        self._code_page = None if config.encoding else code_page_of(readable, folder.root)

    def _chosen(self, audio: Path, transcripts: list[Path]) -> Path:
        """A clip takes its plain transcript. A recording that is too long for a clip takes one with times."""
        with_times = [path for path in transcripts if pairing.ending_of(path) not in pairing.PLAIN_ENDINGS]
        if with_times and transcripts[0] not in with_times and (seconds_of(audio) or 0) > AudioConfig().max_seconds:
            transcripts = with_times
        by_language = {pairing.language_of(path, audio): path for path in reversed(transcripts)}
        if len(by_language) == 1 or pairing.language_of(transcripts[0], audio) is None:
            return transcripts[0]
        if (wanted := primary_language(self._config.language or "")) in by_language:
            return by_language[wanted]
        raise GepardError("it has subtitles in several languages; remove the translations, or add language=")

    def _read(self, whole: Clip, transcript: Path) -> list[Clip]:
        if transcript.stat().st_size > pairing.LARGEST_TRANSCRIPT:
            return [whole.rejected("text too long", "over 64 MB; cut the recording into clips")]
        lines = read_lines(transcript, self._config.encoding, self._code_page)
        if (cues := timed.read_cues(lines, transcript)) is not None:
            return list(_cut(whole, cues, transcript)) or [whole]
        if (ending := pairing.ending_of(transcript)) == ".json":
            return [with_labels(whole, json.loads("\n".join(lines)), self._config)]
        filled = [line.strip() for line in lines if line.strip()]
        if ending not in pairing.PLAIN_ENDINGS:
            raise GepardError("no times were found in it; export it again")
        if filled and all(map(_UNKNOWN_TIMES.match, filled)):
            raise GepardError("it holds times; keep only the words")
        return [replace(whole, text=clean(" ".join(filled)))]

    def clips(self, audio: Path, transcripts: list[Path], speaker: str) -> list[Clip]:
        name = stem_of(self._folder.relative(audio))
        if not transcripts:
            alone = Clip(str(audio), None, name, "", speaker, audio)
            return [alone.rejected("no transcript", "write one in a .txt of the same name")]
        transcript = transcripts[0]
        try:
            transcript = self._chosen(audio, transcripts)
            self._folder.used.add(transcript)
            return self._read(Clip(str(audio), None, name, "", speaker, audio), transcript)
        except GepardError as error:
            return [Clip(str(transcript), 1, name).rejected("malformed row", str(error))]


def _orphans(transcripts: Iterable[Path]) -> Iterator[Clip]:
    for path in transcripts:
        if not is_notes(path):
            yield Clip(str(path), None, path.stem).rejected("missing audio", "no recording has this transcript's name")


def read_sidecars(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    transcripts = pairing.transcripts_of(folder)
    paired = transcript_files(folder)
    reader = _Reader(folder, config, (own[0] for own in transcripts.values()))
    speakers = speakers_by_folder(folder.audio, folder.root.resolve().name)
    for audio, speaker in zip(folder.audio, speakers, strict=True):
        yield from reader.clips(audio, transcripts.get(audio, []), speaker)
    alone = [path for path in folder.files if pairing.ending_of(path) in pairing.PLAIN_ENDINGS and path not in paired]
    # A LibriTTS clip has two transcripts, and is one row.
    yield from _orphans(
        {str(path).lower().removesuffix(pairing.ending_of(path) or ""): path for path in alone}.values()
    )


def is_vctk(folder: Folder) -> bool:
    """`txt/SPEAKER/ID.txt`, with the audio in a tree of its own."""
    return any(path.parent.parent.name == "txt" and path.suffix == ".txt" for path in folder.files)


def read_vctk(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    transcripts = {
        f"{p.parent.name}/{p.stem}": p for p in folder.files if p.parent.parent.name == "txt" and p.suffix == ".txt"
    }
    unused, stems = dict(transcripts), {f"{path.parent.name}/{path.stem}" for path in folder.audio}
    reader = _Reader(folder, config, transcripts.values())
    for audio in folder.audio:
        name = re.sub(r"_mic[12]$", "", f"{audio.parent.name}/{audio.stem}")
        unused.pop(name, None)
        is_second_take = audio.stem.endswith("_mic2") and f"{name}_mic1" in stems
        for clip in reader.clips(audio, [transcripts[name]] if name in transcripts else [], audio.parent.name):
            yield clip.rejected("duplicate", "the second microphone's copy") if is_second_take else clip
    yield from _orphans(unused.values())
