"""Telling how a source is arranged, and reading it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from gepard_train import hub
from gepard_train.corpus.config import ReaderConfig, SourceConfig
from gepard_train.corpus.readers import huggingface, research, sidecars
from gepard_train.corpus.readers.clip import Clip, Reading
from gepard_train.corpus.readers.folder import Folder, is_audio, is_notes
from gepard_train.corpus.readers.manifests import is_manifest, read_manifest
from gepard_train.errors import require, some

# By layout: whether a folder is in it, and its reader. layout=auto tries them in this order. "sidecar" would match
# most of the others too, so it is tried last, and only if the folder has no manifest.
_FOLDER_READERS: dict[str, tuple[Callable[[Folder], object], Callable[[Folder, ReaderConfig], Iterator[Clip]]]] = {
    "kaldi": (research.kaldi_folders, research.read_kaldi),
    "an4": (research.an4_lists, research.read_an4),
    "librispeech": (research.librispeech_lists, research.read_librispeech),
    "vctk": (sidecars.is_vctk, sidecars.read_vctk),
    "sidecar": (sidecars.transcript_files, sidecars.read_sidecars),
}
_TEXT_SUFFIXES = (".txt", ".lab", ".data", ".list", ".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods")


def _manifests_in(folder: Folder, config: ReaderConfig, notes: list[str]) -> list[Path]:
    """Those nearest the top. Of several in a folder, one with a well-known name stands for the others."""
    transcripts = sidecars.transcript_files(folder)
    if len(transcripts) > len(folder.audio) / 2:  # Beside transcripts, a table is as likely to be an index of them.
        candidates = [path for path in folder.files if path.stem.lower() == "metadata"]
    else:
        candidates = [path for path in folder.files if path not in transcripts]
    for depth in (0, 1, 2):
        level = [path for path in candidates if folder.relative(path).count("/") == depth]
        if found := [path for path in level if is_manifest(path, folder, config)]:
            break
    chosen = []
    for parent in dict.fromkeys(path.parent for path in found):
        siblings = [path for path in found if path.parent == parent]
        chosen += [path for path in siblings if path.stem.lower() in ("validated", "metadata")][:1] or siblings
    if len(chosen) > 1:
        notes.append(f"Read all of {some(map(folder.relative, chosen))}. To leave a test set out, name one as source=.")
    if len(chosen) < len(found):
        notes.append(
            f"Did not read {some(folder.relative(p) for p in found if p not in chosen)}; source= can name one."
        )
    return chosen


def _is_pipe_file(path: Path) -> bool:
    with path.open("rb") as file:
        lines = [line for line in file.read(1 << 14).splitlines() if line.strip(b" \0")]
    return sum(b"|" in line for line in lines) >= len(lines) / 2


def _read_manifests(paths: list[Path], folder: Folder, config: ReaderConfig, notes: list[str]) -> list[Clip]:
    clips: list[Clip] = []
    folder.manifest_folders = {path.parent for path in paths}
    for path in paths:
        rows = list(islice(read_manifest(path, folder, config), config.limit))
        # LJSpeech's and Piper's formats have no speaker column because they hold one voice.
        if not any(clip.speaker for clip in rows) and _is_pipe_file(path):
            rows = [replace(clip, speaker=path.resolve().parent.name) for clip in rows]
        clips += rows
    return clips


def _read_folder(folder: Folder, config: ReaderConfig) -> Reading | None:
    notes: list[str] = []
    layout: str = config.layout
    if layout == "auto":
        matches = (name for name, (detect, _) in _FOLDER_READERS.items() if name != "sidecar" and detect(folder))
        layout = next(matches, layout)
    if layout in ("auto", "manifest") and (paths := _manifests_in(folder, config, notes)):
        layout, clips = "manifest", _read_manifests(paths, folder, config, notes)
    else:
        layout = "sidecar" if layout == "auto" else layout
        if layout not in _FOLDER_READERS or not _FOLDER_READERS[layout][0](folder):
            require(
                config.layout == "auto", f"{folder.root} is not in layout={layout}. Leave layout= out to detect it."
            )
            return None
        clips = list(islice(_FOLDER_READERS[layout][1](folder, config), config.limit))
    if layout == "sidecar" and len(speakers := dict.fromkeys(clip.speaker for clip in clips if clip.speaker)) > 1:
        notes.append(f"Took the folders {some(speakers)} for speakers. If it is one person, add speaker=NAME.")
    listed = {Path(clip.file) for clip in clips} | {clip.audio for clip in clips if isinstance(clip.audio, Path)}
    if not config.limit and (unlisted := [folder.relative(path) for path in folder.audio if path not in listed]):
        notes.append(f"{len(unlisted):,} audio files are in no usable row: {some(unlisted, 3)}.")
    return Reading(layout, clips, len(clips), notes)


def _is_dataset(path: Path, folder: Folder, config: ReaderConfig) -> bool:
    if path.is_file():
        return path.suffix in (".parquet", ".arrow")
    if config.layout != "auto":
        return config.layout == "huggingface"
    return huggingface.is_saved_dataset(path) or any(file.suffix == ".parquet" for file in folder.files)


def _check_untranscribed(folder: Folder, config: ReaderConfig) -> None:
    """Sooner an error now than hours of transcribing, to get worse transcripts than the user has."""
    require(folder.audio, f"{folder.root} holds no recordings and no manifest. Name a folder of audio files.")
    texts = [path for path in folder.files if path.suffix.lower() in _TEXT_SUFFIXES and not is_notes(path)]
    texts += folder.root.resolve().parent.glob("metadata.*")
    require(
        not texts,
        f"{some(texts, 2)} may hold transcripts, but not in a place or form that is known. Name the manifest itself as "
        "source=, or add layout=untranscribed to have the recordings transcribed anew.",
    )


def _read(config: SourceConfig) -> Reading | None:
    path = Path(config.path).expanduser()
    if not config.path or not path.exists():
        require(
            hub.is_hub_name(config.path) and path.suffix.lower() not in (".csv", ".tsv", ".txt", ".jsonl", ".wav"),
            f"source={config.path} does not exist. Give a folder of recordings, a manifest or a Hub dataset's name.",
        )
        downloaded = huggingface.loose_files(config.path)
        if downloaded is None:
            return huggingface.read_hub(config.path, config)
        path = downloaded
    folder = Folder(path if path.is_dir() else path.parent)
    if _is_dataset(path, folder, config):
        return huggingface.read_local(path, folder, config)
    require(
        not config.split and not config.subset,
        f"split= and subset= choose among tables, and {config.path} is files. Name that part's manifest or folder.",
    )
    if config.layout == "untranscribed" or (path.is_file() and is_audio(path)):
        return None
    if path.is_file():
        clips = _read_manifests([path], folder, config, [])
        return Reading("manifest", clips, len(clips))
    reading = _read_folder(folder, config)
    if reading is None:
        _check_untranscribed(folder, config)
    return reading


def read_source(config: SourceConfig) -> Reading | None:
    """None for recordings that have no transcripts yet."""
    reading = _read(config)
    if reading is None:
        return None
    clips: Iterable[Clip] = islice(reading.clips, config.limit)
    if config.speaker:
        clips = (replace(clip, speaker=config.speaker) for clip in clips)
    count = min(filter(None, (reading.count, config.limit)), default=reading.count)
    return replace(reading, clips=clips, count=count)
