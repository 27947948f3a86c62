"""The one interface to both codecs, and how they are named."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from gepard_train import hub
from gepard_train.errors import GepardError, missing_extra, require, suggestion

NANOCODEC_ID = "nvidia/nemo-nano-codec-22khz-1.89kbps-21.5fps"
BUILTIN_ID = "gepard-train/builtin-v1"
# Names a local .nemo to load in place of whichever NeMo codec a corpus or checkpoint names.
FILE_VARIABLE = "GEPARD_CODEC_FILE"
_SHORT_NAMES = {"nanocodec": NANOCODEC_ID, "builtin": BUILTIN_ID}


class CodecStream(Protocol):
    """Decodes one clip as its frames arrive. End to end, the parts are what `decode` gives."""

    # Above 1, it has a `decode_ahead` for the chunks of so many streams.
    most_together: int

    def push(self, codes: np.ndarray) -> np.ndarray:
        """One or more further frames [T, 32], to the samples that are now final."""

    def finish(self) -> np.ndarray:
        """The samples that were still held back."""


class Codec(Protocol):
    def encode(self, audio: np.ndarray) -> np.ndarray:
        """Mono float32 at 22,050 Hz to codes [ceil(samples / 1024), 32]."""

    def encode_together(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """What `encode` gives for each, in fewer passes where that is faster."""

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Codes [T, 32] to 1024 * T samples."""

    def stream(self) -> CodecStream: ...


def codec_id(name: str) -> str:
    """What corpora and checkpoints record for `codec=name`."""
    if name.endswith(".nemo"):
        path = Path(name).expanduser()
        require(path.is_file(), f"codec={name} does not exist. Give the path of a .nemo file.")
        return str(path.resolve())
    require(
        name in _SHORT_NAMES or hub.is_hub_name(name),
        f"codec={name} is not a codec.{suggestion(name, _SHORT_NAMES)} "
        "Use nanocodec, builtin, a Hub name or a .nemo file.",
    )
    return _SHORT_NAMES.get(name, name)


def short_name(identity: str) -> str:
    return next((name for name, known in _SHORT_NAMES.items() if known == identity), identity)


def _nemo_file(identity: str) -> Path:
    name = os.environ.get(FILE_VARIABLE) or identity
    if hub.is_hub_name(name) and not name.endswith(".nemo"):
        return hub.download_file(name, hub.split_revision(name)[0].rpartition("/")[2] + ".nemo")
    require(Path(name).is_file(), f"The codec {name} is not there. Set {FILE_VARIABLE} to the .nemo file's path.")
    return Path(name)


def check_available(identity: str) -> None:
    """Fetches what `load_codec` will need, so that a fault shows before the work and not in a worker."""
    if identity == BUILTIN_ID:
        return
    if identity.startswith("gepard-train/"):
        raise GepardError(f"The codec {identity} comes from a later release. Upgrade gepard-train.")
    if importlib.util.find_spec("nemo") is None:
        raise missing_extra("nemo", "NanoCodec runs through NeMo; codec=builtin needs nothing")
    _nemo_file(identity)


def load_codec(identity: str, device: str = "cpu") -> Codec:
    check_available(identity)
    if identity == BUILTIN_ID:
        from gepard_train.audio.builtin import BuiltinCodec

        return BuiltinCodec()
    from gepard_train.audio.nanocodec import NanoCodec

    return NanoCodec(_nemo_file(identity), device)
