"""Hugging Face datasets, with audio or tokenised: saved to disk, or as Parquet files."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from gepard_train import files
from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers.clip import Clip, Part, Reading
from gepard_train.corpus.readers.folder import Folder
from gepard_train.corpus.readers.records import CHANNELS, SCORE, TIMES, choose_columns, clip_of
from gepard_train.corpus.readers.shards import Shard, on_disk
from gepard_train.corpus.store import CORPUS_FILE, LAYERS
from gepard_train.errors import GepardError, first_line, require, some

# In a Parquet file's metadata, the codec that made its tokens.
CODEC_KEY = b"gepard_codec_id"
BATCH_ROWS = 256
_ROWS_IN_A_PART = 1_000


def _values(column: pa.Array, is_layer: bool) -> list[Any]:
    """Codes stay in numpy: as Python integers they would take most of the time."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    is_whole = is_list and pa.types.is_integer(column.type.value_type) and not column.values.null_count
    if not (is_layer and is_whole) or column.null_count:
        return column.to_pylist()
    return np.split(column.values.to_numpy(), column.offsets.to_numpy())[1:-1]


def clips_in(
    batches: Iterable[pa.RecordBatch], origin: str, folder: Folder, config: ReaderConfig, rows_before: int = 0
) -> Iterator[Clip]:
    number = rows_before
    # An audiofolder's metadata.parquet names the recordings from its own folder.
    beside = Path(origin).parent if Path(origin).stem == "metadata" else folder.root
    for batch in batches:
        names = batch.schema.names
        columns = choose_columns(names, config, origin)
        wanted = {columns.text, columns.audio, columns.speaker, "id", "encoded_len", SCORE, *LAYERS, *TIMES, *CHANNELS}
        values = {name: _values(batch.column(name), name in LAYERS) for name in names if name in wanted}
        for row in zip(*values.values(), strict=True):
            number += 1
            yield clip_of(dict(zip(values, row, strict=True)), columns, origin, number, folder, beside)


@contextmanager
def _table_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise GepardError(f"{name} is damaged or cut off ({first_line(error)}). Copy or download it again.") from error


class _Rows(NamedTuple):
    """An Arrow file, or some row groups of a Parquet file."""

    shard: Shard
    groups: list[int] | None
    before: int  # How many rows of the file come earlier.
    length: int

    def batches(self) -> Iterator[pa.RecordBatch]:
        with _table_errors(self.shard.name):
            if self.groups is None:
                for batch in pa.ipc.open_stream(pa.memory_map(self.shard.name)):
                    yield from (batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))
                return
            with self.shard.open() as file:
                table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
                # Arrow's threads can outlive a Python file, and then end the process.
                yield from table.iter_batches(BATCH_ROWS, self.groups, use_threads=False)

    def clips(self, folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
        return clips_in(self.batches(), self.shard.name, folder, config, self.before)


def _measure(shard: Shard) -> tuple[list[_Rows], str | None]:
    """Its rows, and its codec if it says. Of a Parquet file only the footer is read."""
    if not shard.name.endswith(".parquet"):
        whole = _Rows(shard, None, 0, 0)
        return [whole._replace(length=sum(map(len, whole.batches())))], None
    with _table_errors(shard.name), shard.open() as file:
        metadata = parquet.read_metadata(file)
    found: list[_Rows] = []
    groups: list[int] = []
    before = length = 0
    for group in range(metadata.num_row_groups):
        groups.append(group)
        length += metadata.row_group(group).num_rows
        if length >= _ROWS_IN_A_PART or group == metadata.num_row_groups - 1:
            found.append(_Rows(shard, groups, before, length))
            groups, before, length = [], before + length, 0
    return found, (metadata.metadata or {}).get(CODEC_KEY, b"").decode() or None


def read_tables(shards: list[Shard], folder: Folder, config: ReaderConfig, codec_id: str | None = None) -> Reading:
    measured = list(map(_measure, shards))
    codecs = {codec_id, *(stamp for _, stamp in measured)} - {None}
    require(len(codecs) <= 1, f"{folder.root} mixes the codecs {some(codecs)}. Keep one codec's files.")
    every = [rows for own, _ in measured for rows in own]

    def parts() -> list[Part]:
        bare = Folder(folder.root)  # Without its list of files, which every part would carry.
        return [
            Part(f"{rows.shard.identity(config)} {rows.groups}", partial(rows.clips, bare, config)) for rows in every
        ]

    clips = (clip for rows in every for clip in rows.clips(folder, config))
    return Reading("huggingface", clips, sum(rows.length for rows in every), [], next(iter(codecs), None), parts=parts)


def is_saved_dataset(root: Path) -> bool:
    return (root / "dataset_dict.json").is_file() or ((root / "state.json").is_file() and any(root.glob("*.arrow")))


def _saved_files(root: Path, config: ReaderConfig, notes: list[str]) -> list[Path]:
    if (root / "dataset_dict.json").is_file():
        splits = files.read_json(root / "dataset_dict.json").get("splits", [])
        split = config.split or (splits[0] if len(splits) == 1 else "train")
        require(split in splits, f"{root} has no split '{split}'. Choose one of {some(splits)} with split=.")
        if len(splits) > 1:
            notes.append(f"Read the split '{split}' of {some(splits)}; split= chooses another.")
        root = root / split
    return [root / entry["filename"] for entry in files.read_json(root / "state.json").get("_data_files", [])]


def _parquet_files(folder: Folder, config: ReaderConfig, notes: list[str]) -> list[Path]:
    paths, split = [path for path in folder.files if path.suffix == ".parquet"], config.split or "train"
    if config.subset:
        paths = [path for path in paths if config.subset in Path(folder.relative(path)).parts[:-1]]
        require(paths, f"{folder.root} has no folder of Parquet files for subset={config.subset}. Correct it.")
    chosen = [path for path in paths if re.search(rf"(^|/){re.escape(split)}[-_./]", folder.relative(path))]
    require(chosen or not config.split, f"No Parquet file in {folder.root} belongs to split={split}. Correct it.")
    if chosen and len(chosen) < len(paths):
        notes.append(
            f"Read the {len(chosen)} of {len(paths)} Parquet files in the split '{split}'; split= chooses another."
        )
    return chosen or paths


def read_local(path: Path, folder: Folder, config: ReaderConfig) -> Reading:
    notes: list[str] = []
    if path.is_file():
        paths = [path]
    else:
        paths = _saved_files(path, config, notes) if is_saved_dataset(path) else _parquet_files(folder, config, notes)
    require(paths, f"{path} holds no Parquet files and no saved dataset. Check the path, or leave layout= out.")
    codec_id = files.read_json(path / CORPUS_FILE).get("codec_id") if (path / CORPUS_FILE).is_file() else None
    folder.used.update(paths)
    return replace(read_tables(list(map(on_disk, paths)), folder, config, codec_id), notes=notes)
