"""Telling how a source is arranged, and reading it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from gepard_train import hub
from gepard_train.corpus.config import ReaderConfig, SourceConfig
from gepard_train.corpus.readers import (
    archives,
    hub_datasets,
    huggingface,
    mending,
    names,
    pairing,
    research,
    sidecars,
    timed,
    webdataset,
)
from gepard_train.corpus.readers.clip import Clip, Reading, Untranscribed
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
    "names": (lambda folder: folder.audio, names.read_names),
}
_ONLY_TIMED = tuple(ending for ending in timed.ENDINGS if ending not in (".json", ".tsv"))
_TEXT_SUFFIXES = (".txt", ".lab", ".data", ".list", ".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods", *_ONLY_TIMED)


def _manifests_in(folder: Folder, config: ReaderConfig, notes: list[str]) -> list[Path]:
    """Those nearest the top. Of several in a folder, one with a well-known name stands for the others."""
    transcripts = sidecars.transcript_files(folder)
    beside = [
        audio
        for audio, own in pairing.transcripts_of(folder).items()
        if own[0].parent == audio.parent and pairing.ending_of(own[0]) in pairing.PLAIN_ENDINGS
    ]
    if len(beside) > len(folder.audio) / 2:  # Beside transcripts, a table is as likely to be an index of them.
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
        rows = mending.from_a_renamed_folder(rows, folder, path, notes)
        # LJSpeech's and Piper's formats have no speaker column because they hold one voice.
        if not any(clip.speaker for clip in rows) and _is_pipe_file(path):
            rows = [replace(clip, speaker=path.resolve().parent.name) for clip in rows]
        clips += rows
    return clips


def _note_what_is_unused(folder: Folder, clips: list[Clip], notes: list[str]) -> None:
    listed = {Path(clip.file) for clip in clips} | {clip.audio for clip in clips if isinstance(clip.audio, Path)}
    if unlisted := [folder.relative(path) for path in folder.audio if path not in listed]:
        notes.append(f"{len(unlisted):,} audio files are in no usable row: {some(unlisted, 3)}.")
    texts = sidecars.transcript_files(folder) | {p for p in folder.files if pairing.ending_of(p) in _ONLY_TIMED}
    if unused := sorted(map(folder.relative, texts - listed - folder.used)):
        notes.append(f"{len(unused):,} transcript files were not used: {some(unused, 3)}.")


def _read_folder(folder: Folder, config: ReaderConfig, notes: list[str]) -> Reading | None:
    layout: str = "names" if "{text}" in (config.pattern or "") else config.layout
    if layout == "auto":
        matches = (
            name for name, (detect, _) in _FOLDER_READERS.items() if name not in ("sidecar", "names") and detect(folder)
        )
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
        notes.append(f"Took {some(speakers)} for speakers. If it is one person, add speaker=NAME.")
    if not config.limit:
        _note_what_is_unused(folder, clips, notes)
    return Reading(layout, clips, len(clips))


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


def _with_its_transcripts(path: Path) -> Folder:
    """One recording, or one file of subtitles, with the files that share its name."""
    start = path.name.partition(".")[0].lower()
    alike = sorted(one for one in path.parent.iterdir() if one.is_file() and one.name.lower().startswith(start))
    for audio, own in pairing.transcripts_of(Folder(path.parent, only=alike)).items():
        if path == audio or path in own:
            return Folder(path.parent, only=[audio, *own] if path == audio else [audio, path])
    return Folder(path.parent, only=[path])


def _read_shards(folder: Folder, config: SourceConfig, notes: list[str]) -> Reading | None:
    packed = [folder.relative(path) for path in folder.files if archives.is_archive(path)]
    if not all(name.lower().endswith(webdataset.ENDINGS) for name in packed):
        return None
    if not webdataset.is_webdataset(webdataset.on_disk(folder.root / packed[0])):
        return None
    chosen = hub_datasets.chosen_files(packed, config, config.path, notes)
    return Reading(
        "webdataset", webdataset.read_shards([webdataset.on_disk(folder.root / n) for n in chosen], config), None
    )


def _read_local(
    path: Path, folder: Folder, config: SourceConfig, workspace: Path, notes: list[str]
) -> Reading | Folder:
    if path.is_file() and archives.is_archive(path):
        folder = Folder(path.parent, only=[path])
    packed = (
        [one for one in folder.files if archives.is_archive(one)] if path.is_dir() or archives.is_archive(path) else []
    )
    has_tables = packed and any(one.suffix in (".parquet", ".arrow") and one.stem != "metadata" for one in folder.files)
    if packed and not folder.audio and not has_tables:
        if shards := _read_shards(folder, config, notes):
            return shards
        folder = archives.unpacked(folder, workspace)
        path = folder.root
    elif packed:
        notes.append(f"Did not unpack {some(map(folder.relative, packed), 3)}; source= can name an archive.")
    if _is_dataset(path, folder, config):
        return huggingface.read_local(path, folder, config)
    require(
        not config.split and not config.subset,
        f"split= and subset= choose among tables, and {config.path} is files. Name that part's manifest or folder.",
    )
    if path.is_file():
        alone = _with_its_transcripts(path)
        if not alone.audio:
            require(
                pairing.ending_of(path) not in _ONLY_TIMED,
                f"{path} has no recording beside it. Give it the recording's name, as in talk.wav and talk.srt.",
            )
            clips = _read_manifests([path], folder, config, notes)
            return Reading("manifest", clips, len(clips))
        folder = alone
    if config.layout == "untranscribed":
        if unused := sorted(sidecars.transcript_files(folder)):
            notes.append(f"Did not use the transcripts {some(unused, 3)}, because of layout=untranscribed.")
        return folder
    if reading := _read_folder(folder, config, notes):
        return reading
    if path.is_dir():
        _check_untranscribed(folder, config)
    return folder


def _read(config: SourceConfig, workspace: Path, notes: list[str]) -> Reading | Folder:
    path = Path(config.path).expanduser()
    if config.path and path.exists():
        return _read_local(path, Folder(path if path.is_dir() else path.parent), config, workspace, notes)
    is_a_file = is_audio(path) or archives.is_archive(path) or path.suffix.lower() in (".csv", ".tsv", ".txt", ".jsonl")
    require(
        hub.is_hub_name(config.path) and not is_a_file,
        f"source={config.path} does not exist. Give a folder of recordings, a manifest or a Hub dataset's name.",
    )
    fetched = hub_datasets.fetch(config.path, config, notes)
    if isinstance(fetched, Reading):
        return fetched
    # Only the chosen split's files were fetched.
    return _read_local(
        fetched.root, fetched, config.model_copy(update={"split": None, "subset": None}), workspace, notes
    )


def read_source(config: SourceConfig, workspace: Path = Path("runs/unpacked")) -> Reading | Untranscribed:
    """Archives are unpacked into `workspace`."""
    notes: list[str] = []
    reading = _read(config, workspace, notes)
    if isinstance(reading, Folder):
        return Untranscribed(reading.audio, notes)
    clips: Iterable[Clip] = islice(reading.clips, config.limit)
    if reading.layout in ("manifest", "huggingface"):
        clips = mending.without_source_times(clips, notes)
    if pattern := config.pattern:
        clips = (names.labelled(clip, pattern) for clip in clips)
    if config.speaker:
        clips = (replace(clip, speaker=config.speaker) for clip in clips)
    count = min(filter(None, (reading.count, config.limit)), default=reading.count)
    return replace(reading, clips=clips, count=count, notes=[*reading.notes, *notes])
