"""A voice file: a speaker prefix that `enrol` has fitted to one model."""

import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gepard_train import files, fsq
from gepard_train.errors import GepardError, require

FORMAT_VERSION = 1
SUFFIX = ".voice"
CANNOT_BE_TRAINED_WITH = (
    "is an enrolled voice, which fits only the model as it is now. Give a recording, or first make it the default "
    "voice with `gepard-train merge voice=`."
)
_KIND = "gepard-train voice"
_HEAD_BYTES = 256
# A full-size one has about 0.1 MB.
_MOST_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class EnrolledVoice:
    name: str
    prefix: np.ndarray  # [K, width], float32
    model_name: str
    model_fingerprint: str  # `Gepard.decoder_fingerprint`
    # Codes [T, 32]: the clip that the fit started from, and other speech of the speaker for judges to compare with.
    reference: np.ndarray
    speech: np.ndarray

    def check_fits(self, decoder_fingerprint: str | None) -> None:
        require(
            decoder_fingerprint == self.model_fingerprint,
            f"The voice '{self.name}' was fitted to {self.model_name}, and this model has other weights. Use that "
            "model, or run `gepard-train enrol` again with this one.",
        )

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.prefix.tobytes()).hexdigest()[:16]

    def record(self) -> dict[str, Any]:
        return {
            "kind": _KIND,
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "model": {"name": self.model_name, "fingerprint": self.model_fingerprint},
            "slots": len(self.prefix),
            "prefix": base64.b64encode(self.prefix.astype("<f4").tobytes()).decode(),
            "reference": fsq.to_digits(self.reference),
            "speech": fsq.to_digits(self.speech),
        }


def is_voice_file(content: Path | bytes) -> bool:
    """By what it holds, since a user may name it anything and an upload has no name to trust."""
    if isinstance(content, Path):
        if not content.is_file():
            return False
        if content.suffix.lower() == SUFFIX:
            return True
        with content.open("rb") as file:
            content = file.read(_HEAD_BYTES)
    return json.dumps(_KIND).encode() in content[:_HEAD_BYTES]


def from_record(record: dict[str, Any], origin: Path) -> EnrolledVoice:
    files.check_version(record, origin, FORMAT_VERSION)
    try:
        prefix = np.frombuffer(base64.b64decode(record["prefix"]), "<f4").reshape(record["slots"], -1)
        if not prefix.size or not np.isfinite(prefix).all():
            raise ValueError("the prefix is not numbers")
        return EnrolledVoice(
            str(record["name"]),
            prefix.astype(np.float32),
            str(record["model"]["name"]),
            str(record["model"]["fingerprint"]),
            fsq.from_digits(record["reference"]),
            fsq.from_digits(record["speech"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(origin) from error


def _damaged(origin: Path) -> GepardError:
    return GepardError(
        f"{origin} is not a sound voice file. Copy it again, or make it again with `gepard-train enrol`."
    )


def read_voice(content: Path | bytes, origin: object = None) -> EnrolledVoice:
    """`origin` names an upload in errors."""
    place = Path(str(origin or content))
    if isinstance(content, Path):
        with content.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    require(len(content) <= _MOST_BYTES, f"{place} is over 4 MB, and so is no voice file. Give one that `enrol` wrote.")
    try:
        record = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _damaged(place) from error
    if not isinstance(record, dict):
        raise _damaged(place)
    return from_record(record, place)


def write_voice(voice: EnrolledVoice, path: Path) -> None:
    files.write_json(path, voice.record())
