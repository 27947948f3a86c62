"""The one stored table of samples and their scores, in Parquet. A row that is not scored yet lacks those columns."""

from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from gepard_train import files, fsq
from gepard_train.scoring.panel import Score, Scored
from gepard_train.synthesis.samples import Sample

# Version 1 has no stamp. It is DPO's: rollouts without their text, and scores with only `heard` and `similarity`.
# Version 2 lacks pauses and pitch, and has a score for every rollout of DPO.
FORMAT_VERSION = 3
_VERSION_KEY = b"format_version"
_CUSTOM = "custom/"
Row = dict[str, Any]


def packed(codes: np.ndarray) -> np.ndarray:
    """[T, 32] to the codec's 8 tokens of each frame, one frame after another."""
    return fsq.pack(codes).T.ravel()


def unpacked(tokens: list[int]) -> np.ndarray:
    return fsq.unfold(np.array(tokens).reshape(-1, fsq.GROUPS).T)


def sample_row(sample: Sample) -> Row:
    prompt = sample.prompt
    return {
        "text": prompt.text,
        # A file's name need not be valid Unicode, and Arrow's strings must be.
        "voice": prompt.voice and prompt.voice.name.encode(errors="replace").decode(),
        "guided": prompt.sampling.is_guided,
        "stopped": sample.stopped,
        "codes": packed(sample.codes),
    }


def score_row(score: Score) -> Row:
    found = asdict(score)
    custom = {_CUSTOM + name: value for name, value in found.pop("custom").items()}
    return found | custom


def scored_row(scored: Scored) -> Row:
    return sample_row(scored.sample) | score_row(scored.score) | {"wer": scored.errors.rate, "outcome": scored.outcome}


def score_of(row: Row) -> Score:
    found: Row = {field.name: row[field.name] for field in fields(Score) if field.name in row}
    custom = {name.removeprefix(_CUSTOM): value for name, value in row.items() if name.startswith(_CUSTOM)}
    return Score(**found) if "custom" in found else Score(**found, custom=custom)


def write(rows: Iterable[Row], path: Path) -> None:
    table = pa.Table.from_pylist(list(rows)).replace_schema_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
    with files.atomic_file(path) as scratch:
        parquet.write_table(table, scratch)


def read(path: Path) -> list[Row]:
    table = parquet.read_table(path)
    version = int((table.schema.metadata or {}).get(_VERSION_KEY, 1))
    files.check_version({"format_version": version}, path, FORMAT_VERSION)
    return table.to_pylist()
