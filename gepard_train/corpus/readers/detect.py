"""Telling what kind of thing a source is, and reading it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from gepard_train import hub
from gepard_train.corpus.config import ReaderConfig, SourceConfig
from gepard_train.corpus.readers import (
    accounting,
    archives,
    documents,
    hub_datasets,
    huggingface,
    labels,
    manifests,
    mending,
    pairing,
    remote,
    sidecars,
    timed,
    webdataset,
)
from gepard_train.corpus.readers.clip import Clip, Part, Reading, Unaligned
from gepard_train.corpus.readers.folder import Folder, is_audio
from gepard_train.corpus.readers.shards import on_disk
from gepard_train.corpus.readers.text_files import suffix_of
from gepard_train.errors import require, some


def _is_dataset(path: Path, folder: Folder, config: ReaderConfig) -> bool:
    if path.is_file():
        return path.suffix in (".parquet", ".arrow")
    if config.layout != "auto":
        return config.layout == "huggingface"
    return huggingface.is_saved_dataset(path) or any(file.suffix == ".parquet" for file in folder.files)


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
    if not webdataset.is_webdataset(on_disk(folder.root / packed[0])):
        return None
    chosen = hub_datasets.chosen_files(packed, config, config.path, notes)
    folder.used.update(folder.root / name for name in chosen)
    return webdataset.reading_of([on_disk(folder.root / name) for name in chosen], config)


def _with_unused_files(reading: Reading, folder: Folder, reason: str) -> Reading:
    """For tables and shards. They are streamed, so which recordings their rows name is known only at the end."""
    unused = {str(path): reason for path in folder.files if path not in folder.used}

    def clips() -> Iterator[Clip]:
        for clip in reading.clips:
            if isinstance(clip.audio, Path):
                unused.pop(str(clip.audio), None)
            yield clip

    return replace(reading, clips=clips(), unused=unused)


def _read_file(path: Path, folder: Folder, config: SourceConfig, notes: list[str]) -> Reading:
    """A recording, a transcript, a manifest, or a document with the words of the recordings beside it."""
    alone = _with_its_transcripts(path)
    if alone.audio:
        reading = accounting.read_folder(alone, config, notes)
        return replace(reading, untranscribed=[replace(one, speaker=path.stem) for one in reading.untranscribed])
    is_manifest = manifests.is_manifest(path, folder, config)
    require(
        is_manifest or suffix_of(path) not in timed.ONLY_TIMED,
        f"{path} has no recording beside it. Give it the recording's name, as in talk.wav and talk.srt.",
    )
    if not is_manifest and folder.audio and not config.columns and documents.is_document(path):
        passages = labels.passages_of(documents.read_document(path, config.encoding), path)
        recordings = sidecars.whole_recordings(folder, folder.audio)
        return Reading(accounting.TO_ALIGN, [], 0, unaligned=[Unaligned(recordings, passages)])
    folder.manifest_folders = {path.parent}
    clips = labels.without_labels(mending.with_own_channels(accounting.read_rows(path, folder, config, notes)))
    return Reading("manifest", clips, len(clips))


def _read_local(path: Path, folder: Folder, config: SourceConfig, workspace: Path, notes: list[str]) -> Reading:
    own_source = "it lies beside {}; give it as a source of its own"
    if path.is_file() and archives.is_archive(path):
        folder = Folder(path.parent, only=[path])
    has_archives = (path.is_dir() or archives.is_archive(path)) and any(map(archives.is_archive, folder.files))
    if has_archives and not any(
        one.suffix in (".parquet", ".arrow") and one.stem != "metadata" for one in folder.files
    ):
        if not folder.audio and (shards := _read_shards(folder, config, notes)):
            return _with_unused_files(shards, folder, own_source.format("the shards that were read"))
        folder = archives.unpacked(folder, workspace)
        path = folder.root
    if _is_dataset(path, folder, config):
        tables = huggingface.read_local(path, folder, config)
        if path.is_file() or huggingface.is_saved_dataset(path) or config.limit:
            return tables
        return _with_unused_files(tables, folder, own_source.format("the tables that were read"))
    require(
        not config.split and not config.subset,
        f"split= and subset= choose among tables, and {config.path} is files. Name that part's manifest or folder.",
    )
    if path.is_file():
        return _read_file(path, folder, config, notes)
    reading = accounting.read_folder(folder, config, notes)
    if reading.layout == "untranscribed" != config.layout:
        above = sorted(path.resolve().parent.glob("metadata.*"))
        require(
            not above,
            f"{some(above, 2)} may hold the transcripts of {path}. Give that as source=, or add layout=untranscribed "
            "to have the recordings transcribed anew.",
        )
    return reading


def _read(config: SourceConfig, workspace: Path, notes: list[str]) -> Reading:
    if remote.is_url(config.path):
        copy = remote.fetch(config.path, config, workspace, notes)
        if isinstance(copy, Reading):
            return copy
        path = copy.root / remote.path_in(config.path).name
        return _read_local(path if path.is_file() else copy.root, copy, config, workspace / ".archives", notes)
    path = Path(config.path).expanduser()
    if config.path and path.exists():
        return _read_local(path, Folder(path if path.is_dir() else path.parent), config, workspace, notes)
    is_a_file = is_audio(path) or archives.is_archive(path) or path.suffix.lower() in manifests.SUFFIXES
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


def with_given_labels(clip: Clip, config: SourceConfig) -> Clip:
    clip = sidecars.labelled(clip, config.pattern) if config.pattern else clip
    return replace(clip, speaker=config.speaker, is_speaker_guessed=False) if config.speaker else clip


def _first_rows(parts: list[Part], count: int) -> Iterator[Clip]:
    return islice((clip for part in parts for clip in part.read()), count)


def _as_one_part(parts: Callable[[], list[Part]], count: int) -> list[Part]:
    """Which shards hold the first rows is known only by reading them in turn."""
    every = parts()
    return [Part(repr(([part.identity for part in every], count)), partial(_first_rows, every, count))]


def read_source(config: SourceConfig, workspace: Path = Path("runs/unpacked")) -> Reading:
    """Archives are unpacked into `workspace`."""
    notes: list[str] = []
    reading = _read(config, workspace, notes)
    clips: Iterable[Clip] = islice(reading.clips, config.limit)
    if "manifest" in reading.layout or reading.layout == "huggingface":
        clips = mending.without_source_times(clips, notes)

    def labelled(recordings: list[Clip]) -> list[Clip]:
        return [with_given_labels(one, config) for one in recordings[: config.limit]]

    return replace(
        reading,
        clips=(with_given_labels(clip, config) for clip in clips),
        count=min(filter(None, (reading.count, config.limit)), default=reading.count) if reading.count != 0 else 0,
        notes=[*reading.notes, *notes],
        unaligned=[replace(one, recordings=labelled(one.recordings)) for one in reading.unaligned[: config.limit]],
        untranscribed=labelled(reading.untranscribed),
        parts=partial(_as_one_part, reading.parts, config.limit) if reading.parts and config.limit else reading.parts,
    )
