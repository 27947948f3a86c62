"""Writing speech that is codes already, in the columns of the tokenised corpora on the Hub, which `dataset` reads."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from gepard_train import files
from gepard_train.corpus.readers.huggingface import CODEC_KEY
from gepard_train.corpus.store import LAYERS


class Clip(NamedTuple):
    speaker: str | None
    text: str
    tokens: np.ndarray  # [8, T]


def write_parquet(clips: Iterable[Clip], codec_id: str, path: Path) -> None:
    rows = [
        {"text": text, "speaker": speaker, "encoded_len": tokens.shape[1], **dict(zip(LAYERS, tokens, strict=True))}
        for speaker, text, tokens in clips
    ]
    table = pa.Table.from_pylist(rows).replace_schema_metadata({CODEC_KEY: codec_id.encode()})
    with files.atomic_file(path) as scratch:
        parquet.write_table(table, scratch, compression="zstd", compression_level=19)
