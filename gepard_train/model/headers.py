"""What a safetensors file holds, read without torch."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from gepard_train.errors import GepardError, first_line

# A float is infinite or not a number when every bit of its exponent is set.
EXPONENTS = {"BF16": ("<u2", 0x7F80), "F16": ("<u2", 0x7C00), "F32": ("<u4", 0x7F80_0000)}
_CHUNK_BYTES = 1 << 24


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    span: tuple[int, int]  # Of bytes in the file.


def read_header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy"):  # It checks the header, and the file's length against it.
            pass
    except SafetensorError as error:
        raise GepardError(f"{path} is damaged or cut off ({first_line(error)}). Copy or download it again.") from error
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    entries.pop("__metadata__", None)
    return {
        name: Stored(e["dtype"], tuple(e["shape"]), (start + e["data_offsets"][0], start + e["data_offsets"][1]))
        for name, e in entries.items()
    }


def is_finite(path: Path, tensor: Stored) -> bool:
    kind, exponent = EXPONENTS[tensor.dtype]
    start, end = tensor.span
    with path.open("rb") as file:
        file.seek(start)
        chunks = (file.read(min(_CHUNK_BYTES, end - at)) for at in range(start, end, _CHUNK_BYTES))
        return not any(((np.frombuffer(chunk, kind) & exponent) == exponent).any() for chunk in chunks)
