"""Datasets on the Hugging Face Hub. Tables and WebDataset shards are streamed, and other files are downloaded."""

import glob
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa

from gepard_train import hub
from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import huggingface, webdataset
from gepard_train.corpus.readers.archives import is_archive
from gepard_train.corpus.readers.clip import Clip, Reading
from gepard_train.corpus.readers.folder import Folder, is_audio
from gepard_train.corpus.readers.shards import Shard, in_file_system
from gepard_train.corpus.store import CORPUS_FILE
from gepard_train.errors import GepardError, first_line, require, some

_SPLITS = ("train", "validation", "valid", "val", "dev", "test", "eval")


def _is_in(split: str, name: str) -> bool:
    return bool(re.search(rf"(^|[-_./]){re.escape(split)}[-_./]", name))


def chosen_files(names: list[str], config: ReaderConfig, origin: object, notes: list[str]) -> list[str]:
    """Those of `subset=` and of `split=`, by their folders and names."""
    if config.subset:
        folders = sorted({part for name in names for part in name.split("/")[:-1]})
        require(config.subset in folders, f"{origin} has no folder for subset={config.subset}. It has {some(folders)}.")
        names = [name for name in names if config.subset in name.split("/")[:-1]]
    split = config.split or "train"
    chosen = [name for name in names if _is_in(split, name)]
    present = [one for one in _SPLITS if any(_is_in(one, name) for name in names)]
    # Files that name no split are all for training, as on the Hub.
    require(
        chosen or not config.split or (split == "train" and not present),
        f"{origin} has no split '{split}'. " + (f"Choose one of {some(present)}." if present else "Leave split= out."),
    )
    if chosen and len(chosen) < len(names):
        notes.append(
            f"Read the {len(chosen):,} of {len(names):,} files in the split '{split}'; split= chooses another."
        )
    return chosen or names


def _streamed_table(name: str, config: ReaderConfig) -> Reading:
    """So that `limit=` fetches only the first rows, and nothing is kept twice."""
    import datasets

    repo, revision = hub.split_revision(name)
    split = config.split or "train"
    with hub.download_errors(name):
        try:
            builder = datasets.load_dataset_builder(repo, config.subset, revision=revision)
        except ValueError as error:
            if not re.search("BuilderConfig|Config name", str(error)):
                raise
            subsets = datasets.get_dataset_config_names(repo, revision=revision)
            raise GepardError(
                f"{name}: {first_line(error)}. Choose one of {some(subsets, 12)} with subset=."
            ) from error
        # The builder has only listed the files. Opening a stream reads from them.
        splits = [str(one) for one in builder.config.data_files]
        require(split in splits, f"{name} has no split '{split}'. Choose one of {some(splits, 12)} with split=.")
        stream = builder.as_streaming_dataset(split)
    stated = (stream.info.splits or {}).get(split)

    def batches() -> Iterator[pa.RecordBatch]:
        with hub.download_errors(name):
            # As Arrow, audio stays undecoded bytes.
            for table in stream.with_format("arrow").iter(huggingface.BATCH_ROWS):
                yield from table.to_batches()

    clips = huggingface.clips_in(batches(), name, Folder(Path(name)), config)
    return Reading("huggingface", clips, (stated and stated.num_examples) or None)


def _streamed_shards(name: str, shards: list[Shard], config: ReaderConfig) -> Reading:
    reading = webdataset.reading_of(shards, config)

    def clips() -> Iterator[Clip]:
        with hub.download_errors(name):
            yield from reading.clips

    return replace(reading, clips=clips())


def fetch(name: str, config: ReaderConfig, notes: list[str]) -> Reading | Folder:
    """The rows, or a folder with the files of the chosen split. A wrong split is refused before any download."""
    from huggingface_hub import HfFileSystem, list_repo_files, snapshot_download

    repo, revision = hub.split_revision(name)
    with hub.download_errors(name):
        names = list_repo_files(repo, repo_type="dataset", revision=revision)
        if CORPUS_FILE in names:  # A corpus of ours names its codec in that file.
            return Folder(Path(snapshot_download(repo, repo_type="dataset", revision=revision)))
        tables = [one for one in names if one.endswith((".parquet", ".arrow")) and Path(one).stem != "metadata"]
        recordings = [one for one in names if is_audio(one) or is_archive(one)]
        if tables or not recordings:
            return _streamed_table(name, config)
        chosen = chosen_files(recordings, config, name, notes)
        if all(one.endswith(webdataset.ENDINGS) for one in chosen):
            system, top = HfFileSystem(), f"datasets/{repo}" + (f"@{quote(revision, safe='')}" if revision else "")
            shards = [in_file_system(f"{name}/{one}", system, f"{top}/{one}") for one in chosen]
            if webdataset.is_webdataset(shards[0]):
                return _streamed_shards(name, shards, config)
        # The manifests that may be this split's are in its recordings' folders, or above them.
        folders = {parent for one in chosen for parent in Path(one).parents}
        others = set(names) - set(recordings)
        foreign = [one for one in _SPLITS if len(chosen) < len(recordings) and not _is_in(one, chosen[0])]
        wanted = [one for one in others if not any(_is_in(split, one) for split in foreign)]
        if config.subset:
            wanted = [one for one in wanted if Path(one).parent in folders or config.subset in Path(one).parts]
        patterns = None if len(chosen) == len(recordings) else [glob.escape(one) for one in (*chosen, *wanted)]
        root = Path(snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=patterns))
        # The cache may hold another split from an earlier command.
        return Folder(root, only=[root / one for one in sorted([*chosen, *wanted]) if not one.startswith(".")])
