"""Audio with its transcript in a file of the same name: beside it, or in VCTK's parallel tree."""

import re
from collections.abc import Iterator
from pathlib import Path

from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.readers.folder import Folder, is_notes, stem_of
from gepard_train.corpus.readers.text_files import numbered_lines

_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")
_LARGEST_TRANSCRIPT = 1 << 20
_SPLIT = re.compile(r"(train|dev|test|eval|val|valid|validation)([-_].*)?", re.IGNORECASE)
# A start and an end, in samples or seconds: TIMIT, HTS and Audacity labels.
_TIMED = re.compile(r"\d+(\.\d+)?\s+(\d{5,}|\d+\.\d{3,})\s")


def _transcripts(folder: Folder) -> dict[str, Path]:
    """By their path without the ending, in lower case. Where there are several, the first of `_ENDINGS` wins."""
    found: dict[str, tuple[int, Path]] = {}
    for path in folder.files:
        name = str(path).lower()
        if endings := [ending for ending in _ENDINGS if name.endswith(ending)]:
            ending = max(endings, key=len)
            key, entry = stem_of(name.removesuffix(ending)), (_ENDINGS.index(ending), path)
            found[key] = min(found.get(key, entry), entry)
    return {key: path for key, (_, path) in found.items()}


def transcript_files(folder: Folder) -> set[Path]:
    transcripts = _transcripts(folder)
    return {transcripts[key] for path in folder.audio if (key := stem_of(str(path).lower())) in transcripts}


def speakers_by_folder(paths: list[Path], default: str) -> list[str]:
    """The first level of folders that tells the files apart, other than a level of splits such as dev-clean."""
    parents = [path.parent.parts for path in paths]
    for level in range(max(map(len, parents), default=0)):
        names = {parts[level] if level < len(parts) else default for parts in parents}
        if len(names) > 1 and not all(map(_SPLIT.fullmatch, names)):
            return [parts[level] if level < len(parts) else default for parts in parents]
    return [default] * len(paths)


def _clip(audio: Path, transcript: Path | None, speaker: str, folder: Folder, config: ReaderConfig) -> Clip:
    name = stem_of(folder.relative(audio))
    if transcript is None:
        return Clip(str(audio), None, name).rejected("no transcript", "write one in a .txt of the same name")
    if transcript.stat().st_size > _LARGEST_TRANSCRIPT:
        return Clip(str(transcript), None, name).rejected("text too long", "over 1 MB; cut the recording into clips")
    lines = [line for _, line in numbered_lines(transcript, config.encoding)]
    if lines and all(map(_TIMED.match, lines)):
        return Clip(str(transcript), 1, name).rejected("malformed row", "it holds times; keep only the words")
    return Clip(str(audio), None, name, clean(" ".join(lines)), speaker, audio)


def _orphans(transcripts: dict[str, Path]) -> Iterator[Clip]:
    for path in transcripts.values():
        if not is_notes(path):
            yield Clip(str(path), None, path.stem).rejected("missing audio", "no recording has this transcript's name")


def read_sidecars(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    transcripts = _transcripts(folder)
    unused = dict(transcripts)
    speakers = speakers_by_folder(folder.audio, folder.root.resolve().name)
    for audio, speaker in zip(folder.audio, speakers, strict=True):
        key = stem_of(str(audio).lower())
        unused.pop(key, None)
        yield _clip(audio, transcripts.get(key), speaker, folder, config)
    yield from _orphans(unused)


def is_vctk(folder: Folder) -> bool:
    """`txt/SPEAKER/ID.txt`, with the audio in a tree of its own."""
    return any(path.parent.parent.name == "txt" and path.suffix == ".txt" for path in folder.files)


def read_vctk(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    transcripts = {
        f"{p.parent.name}/{p.stem}": p for p in folder.files if p.parent.parent.name == "txt" and p.suffix == ".txt"
    }
    unused, stems = dict(transcripts), {f"{path.parent.name}/{path.stem}" for path in folder.audio}
    for audio in folder.audio:
        name = re.sub(r"_mic[12]$", "", f"{audio.parent.name}/{audio.stem}")
        unused.pop(name, None)
        clip = _clip(audio, transcripts.get(name), audio.parent.name, folder, config)
        is_second_take = audio.stem.endswith("_mic2") and f"{name}_mic1" in stems
        yield clip.rejected("duplicate", "the second microphone's copy") if is_second_take else clip
    yield from _orphans(unused)
