"""The corpus on disk: an Arrow table that `datasets.load_from_disk` opens, and a small index beside it."""

import hashlib
import re
import unicodedata
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gepard_train import files, fsq
from gepard_train.audio.codecs import short_name
from gepard_train.errors import GepardError, first_line, require

_USUAL_SHARE, _MOST_ROWS, _FEWEST_ROWS = 0.05, 2_000, 20
# `eval` needs 8 texts for a verdict, and which are held out is a matter of chance.
_ENOUGH_ROWS, _LARGEST_SHARE = 14, 0.15
FORMAT_VERSION = 1
CORPUS_FILE, REPORT_FILE = "corpus.json", "report.json"
LAYERS = tuple(f"nano_layer_{number}" for number in range(1, fsq.GROUPS + 1))
NO_SPEAKER = -1
# A speaker with fewer clips gives no references.
FEWEST_CLIPS = 3
_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("id", "text", "speaker", "source", "language", "split", "audio_key")]
    + [("sample_rate", pa.int32()), ("speech_db", pa.float32()), ("noise_db", pa.float32())]
    + [("is_narrowband", pa.bool_()), ("ends_abruptly", pa.bool_())]
    + [("dnsmos", pa.float32()), ("disagreement", pa.float32())]
    + [("encoded_len", pa.int32()), *((layer, pa.list_(pa.uint16())) for layer in LAYERS)]
)
# What sampling needs of every row, so that it never scans the table.
_INDEX = np.dtype([("frames", "<u2"), ("speaker", "<i4"), ("source", "<u2"), ("validation", "?")])
_BATCH_ROWS, _SHARD_BATCHES = 2_048, 128


def text_key(text: str) -> str:
    """The same for texts that differ only in case, spacing or punctuation. Empty if there is nothing to say."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def default_share(rows: int | None) -> float:
    """It falls as a corpus grows, which only ever moves texts from validation to training."""
    if rows is not None and rows < _FEWEST_ROWS:
        return 0.0
    share = min(max(_USUAL_SHARE, _ENOUGH_ROWS / (rows or 1_000_000)), _LARGEST_SHARE)
    while share * (rows or 1_000_000) > _MOST_ROWS:
        share /= 2
    return share


def is_held_out(text: str, share: float) -> bool:
    return int.from_bytes(hashlib.blake2b(text_key(text).encode(), digest_size=8).digest()) < share * 2**64


@dataclass(frozen=True)
class Encoded:
    """A clip's tokens, and what was measured on its audio if it came as audio."""

    tokens: np.ndarray  # [8, T]
    audio_key: str | None = None
    sample_rate: int | None = None
    speech_db: float | None = None
    noise_db: float | None = None
    is_narrowband: bool | None = None
    ends_abruptly: bool | None = None
    dnsmos: float | None = None


@dataclass(frozen=True)
class Entry:
    id: str
    text: str
    speaker: str | None
    source: str
    language: str | None
    split: str
    encoded: Encoded
    disagreement: float | None = None  # Between its text and what the transcript check heard.


_OWN_COLUMNS = [field.name for field in fields(Entry) if field.name != "encoded"]
_MEASURED_COLUMNS = [field.name for field in fields(Encoded)][1:]


def owns(name: str) -> bool:
    """Whether a file in a corpus's folder is the corpus's own, as opposed to one that a user put there."""
    own = (CORPUS_FILE, REPORT_FILE, "index.npy", "state.json", "dataset_info.json")
    return name in own or (name.startswith(("data-", "cache-")) and name.endswith(".arrow"))


class CorpusWriter:
    """Holds one batch of rows and nine bytes for each of the others."""

    def __init__(self, folder: Path, codec_id: str, sources: list[dict[str, Any]]) -> None:
        self._folder, self._codec_id, self.sources = folder, codec_id, sources
        self._source_numbers = {source["name"]: number for number, source in enumerate(sources)}
        self._speakers: dict[str, int] = {}
        self._pending: list[Entry] = []
        self._index = array("B")
        self._shards: list[str] = []
        self._batches = 0
        self._stream: Any = None
        self._fingerprint = hashlib.sha256(repr((codec_id, [source["share"] for source in sources])).encode())
        # A model remembers this even if no text was changed by it.
        self._fingerprint.update("".join(str(source.get("normalise", "")) for source in sources).encode())

    def add(self, entry: Entry) -> None:
        self._pending.append(entry)
        if len(self._pending) == _BATCH_ROWS:
            self._flush()

    def _speaker_number(self, speaker: str | None) -> int:
        return NO_SPEAKER if speaker is None else self._speakers.setdefault(speaker, len(self._speakers))

    def _flush(self) -> None:
        entries, self._pending = self._pending, []
        if not entries:
            return
        tokens = np.concatenate([entry.encoded.tokens for entry in entries], axis=1).astype("<u2")
        lengths = [entry.encoded.tokens.shape[1] for entry in entries]
        offsets = pa.array(np.cumsum([0, *lengths]), pa.int32())
        columns = {name: [getattr(entry, name) for entry in entries] for name in _OWN_COLUMNS}
        columns |= {name: [getattr(entry.encoded, name) for entry in entries] for name in _MEASURED_COLUMNS}
        columns |= {layer: pa.ListArray.from_arrays(offsets, row) for layer, row in zip(LAYERS, tokens, strict=True)}
        if self._batches % _SHARD_BATCHES == 0:
            self._close_shard()
            self._shards.append(f"data-{len(self._shards):05d}.arrow")
            self._stream = pa.ipc.new_stream(str(self._folder / self._shards[-1]), _SCHEMA)
        self._stream.write_batch(pa.record_batch(columns | {"encoded_len": lengths}, schema=_SCHEMA))
        self._batches += 1
        rows = [
            (length, self._speaker_number(e.speaker), self._source_numbers[e.source], e.split == "validation")
            for e, length in zip(entries, lengths, strict=True)
        ]
        index = np.array(rows, _INDEX).tobytes()
        self._index.frombytes(index)
        for part in (index, tokens.tobytes(), ascii((columns["text"], columns["language"])).encode()):
            self._fingerprint.update(part)

    def _close_shard(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def finish(self) -> None:
        self._flush()
        self._close_shard()
        index = np.frombuffer(self._index, _INDEX)
        np.save(self._folder / "index.npy", index)
        fingerprint = self._fingerprint.hexdigest()[:16]
        state = {"_data_files": [{"filename": name} for name in self._shards], "_fingerprint": fingerprint}
        unformatted: dict[str, Any] = {
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
        }
        files.write_json(self._folder / "state.json", state | unformatted | {"_split": None})
        files.write_json(self._folder / "dataset_info.json", {"description": f"Speech as {self._codec_id} tokens."})
        summary = {"rows": len(index), "frames": int(index["frames"].sum()), "speakers": len(self._speakers)}
        files.write_json(
            self._folder / CORPUS_FILE,
            {"format_version": FORMAT_VERSION, "codec_id": self._codec_id, "fingerprint": fingerprint}
            | summary
            | {"sources": self.sources, "shards": self._shards},
        )


class Corpus:
    """Memory-mapped: opening one reads only its headers."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        files.restore_folder(self.folder)
        make = f"Make one with `gepard-train dataset source={folder if self.folder.exists() else 'RECORDINGS'}`."
        require(self.folder.exists(), f"corpus={folder} does not exist. {make}")
        require(
            (self.folder / CORPUS_FILE).is_file(), f"corpus={folder} is not a corpus: it has no {CORPUS_FILE}. {make}"
        )
        self.description = files.read_stamped(self.folder / CORPUS_FILE, FORMAT_VERSION)
        try:
            self.codec_id: str = self.description["codec_id"]
            self.fingerprint: str = self.description["fingerprint"]
            self.sources: list[dict[str, Any]] = self.description["sources"]
            self.index = np.load(self.folder / "index.npy", mmap_mode="r", allow_pickle=False)
            shards = [pa.memory_map(str(self.folder / name)) for name in self.description["shards"]]
            self._batches = [batch for shard in shards for batch in pa.ipc.open_stream(shard)]
            self._starts = np.cumsum([0, *(len(batch) for batch in self._batches)])
            if not self._starts[-1] == len(self.index) == self.description["rows"]:
                raise ValueError("rows are missing")
        except (OSError, ValueError, KeyError, EOFError) as error:
            raise GepardError(f"The corpus {folder} is damaged ({first_line(error)}). Make it again.") from error

    def __len__(self) -> int:
        return len(self.index)

    def check_codec(self, codec_id: str, checkpoint: str) -> None:
        require(
            self.codec_id == codec_id,
            f"Codec mismatch: the corpus {self.folder} holds codes of {self.codec_id}, but {checkpoint} speaks "
            f"{codec_id}. Make the corpus again with codec={short_name(codec_id)}.",
        )

    @cached_property
    def training_rows(self) -> np.ndarray:
        return np.flatnonzero(~self.index["validation"]).astype(np.int32)

    @cached_property
    def validation_rows(self) -> np.ndarray:
        return np.flatnonzero(self.index["validation"]).astype(np.int32)

    def _locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        return self._batches[number], int(row - self._starts[number])

    def value(self, row: int, column: str) -> Any:
        batch, offset = self._locate(row)
        return batch.column(column)[offset].as_py()

    def tokens(self, row: int) -> np.ndarray:
        batch, offset = self._locate(row)
        return np.stack([batch.column(layer)[offset].values.to_numpy() for layer in LAYERS])

    def codes(self, row: int) -> np.ndarray:
        return fsq.unfold(self.tokens(row))

    def encoded(self, row: int) -> Encoded:
        """A corpus of an earlier release has fewer measurements."""
        stored = self._batches[0].schema.names
        return Encoded(
            self.tokens(row), **{name: self.value(row, name) for name in _MEASURED_COLUMNS if name in stored}
        )

    def columns(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """Every row's values, in order."""
        for batch in self._batches:
            yield from zip(*(batch.column(name).to_pylist() for name in names), strict=True)
