"""The layouts of speech research: LibriSpeech, Kaldi and AN4."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.readers.folder import Folder
from gepard_train.corpus.readers.records import as_segment, channel_in
from gepard_train.corpus.readers.text_files import numbered_lines
from gepard_train.errors import require


def _keyed_lines(path: Path, folder: Folder, config: ReaderConfig) -> list[tuple[int, str, str]]:
    """Line number, first word, and the rest. Nothing for a file that is not there."""
    folder.used.add(path)
    lines = numbered_lines(path, config.encoding) if path.is_file() else []
    return [(number, line.split()[0], line[len(line.split()[0]) :].strip()) for number, line in lines]


def librispeech_lists(folder: Folder) -> list[Path]:
    return [path for path in folder.files if path.name.endswith(".trans.txt")]


def read_librispeech(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    for path in librispeech_lists(folder):
        for number, name, text in _keyed_lines(path, folder, config):
            yield folder.attach_audio(Clip(str(path), number, name, clean(text), name.split("-")[0]), name, path.parent)


def kaldi_folders(folder: Folder) -> list[Path]:
    return [path.parent for path in folder.files if path.name == "wav.scp"]


def _kaldi_audio(clip: Clip, entry: tuple[int, str] | None, data: Path, folder: Folder) -> Clip:
    if entry is None:
        return clip.rejected("missing audio", "wav.scp has no line for its recording")
    number, name = entry
    if name.endswith("|") or name.startswith("|"):
        detail = "commands are never run; convert the audio to files, and list their paths"
        return Clip(str(data / "wav.scp"), number, clip.id).rejected("command in wav.scp", detail)
    # Kaldi's paths start at the recipe's folder, two above data/train.
    beside = next((place for place in (data, data.parent.parent) if folder.find(name, place)), data)
    return folder.attach_audio(clip, name, beside)


def _kaldi_clips(data: Path, folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    require((data / "text").is_file(), f"{data} has a wav.scp but no `text` file. Add it, with `ID TEXT` on each line.")
    recordings, segments, speakers = (
        {key: (number, rest) for number, key, rest in _keyed_lines(data / name, folder, config)}
        for name in ("wav.scp", "segments", "utt2spk")
    )
    unused = dict(segments or recordings)
    for number, name, text in _keyed_lines(data / "text", folder, config):
        unused.pop(name, None)
        clip, recording = Clip(str(data / "text"), number, name, clean(text), speakers.get(name, (0, None))[1]), name
        if segments:
            try:
                recording, start, end, *channel = segments[name][1].split()
                clip = replace(clip, channel=channel_in(*channel[:1]) if channel else None)
                clip = as_segment(clip, float(start), None if float(end) == -1 else float(end))
            except (KeyError, ValueError):
                clip = clip.rejected("malformed row", "`segments` needs a line `ID RECORDING START END` for it")
        yield _kaldi_audio(clip, recordings.get(recording), data, folder)
    for name, (number, _) in unused.items():
        listing = data / ("segments" if segments else "wav.scp")
        yield Clip(str(listing), number, name).rejected("no transcript", "`text` has no line for it")


def read_kaldi(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    for data in kaldi_folders(folder):
        yield from _kaldi_clips(data, folder, config)


def an4_lists(folder: Folder) -> list[Path]:
    return [p for p in folder.files if p.suffix == ".fileids" and p.with_suffix(".transcription").is_file()]


def read_an4(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    for listing in an4_lists(folder):
        # The two files run in the same order, which settles a name that two speakers share.
        listed: dict[str, deque[tuple[int, str]]] = defaultdict(deque)
        for number, path in numbered_lines(listing, config.encoding):
            listed[path.rpartition("/")[2]].append((number, path))
        transcription = listing.with_suffix(".transcription")
        folder.used |= {listing, transcription}
        for number, line in numbered_lines(transcription, config.encoding):
            text, _, name = line.removesuffix(")").rpartition("(")
            clip = Clip(str(transcription), number, name[:200], clean(re.sub(r"</?s>", " ", text)))
            if not (paths := listed[name.rpartition("/")[2]]):
                yield clip.rejected("malformed row", f"it should end in (NAME), with a NAME that {listing.name} lists")
                continue
            _, path = paths.popleft()
            yield folder.attach_audio(
                replace(clip, speaker=Path(path).parent.name or None), path, listing.parent.parent
            )
        for number, path in sorted(entry for paths in listed.values() for entry in paths):
            yield Clip(str(listing), number, path).rejected("no transcript", f"{transcription.name} has no line for it")
