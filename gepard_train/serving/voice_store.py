"""Uploaded voices on disk, one file each. A recording is kept as codes, so it outlives a change of model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gepard_train import files, fsq
from gepard_train.errors import GepardError, require
from gepard_train.model.enrolled_voice import EnrolledVoice, from_record

# Version 2 adds "enrolled".
FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False)
class Upload:
    id: str
    name: str
    description: str
    language: str | None
    created_at: float
    codes: np.ndarray  # [T, 32]
    enrolled: EnrolledVoice | None = None


class VoiceStore:
    def __init__(self, folder: Path, codec_id: str) -> None:
        self._folder, self._codec_id = folder, codec_id
        require(not folder.is_file(), f"voice_store={folder} is a file. Give a folder.")
        # A folder that cannot be written is better found now than at the first upload.
        files.write_text(folder / ".writable", "")
        (folder / ".writable").unlink(missing_ok=True)

    def _read(self, path: Path) -> Upload:
        record = files.read_stamped(path, FORMAT_VERSION)
        try:
            codes = fsq.from_digits(record["frames"])
            require(
                record["codec_id"] == self._codec_id,
                f"{path} holds codes of {record['codec_id']}, and this checkpoint speaks {self._codec_id}. Give it a "
                "voice_store= of its own.",
            )
            enrolled = from_record(record["enrolled"], path) if record.get("enrolled") else None
            described = (str(record["name"]), str(record["description"]), record["language"])
            return Upload(path.stem, *described, float(record["created_at"]), codes, enrolled)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise GepardError(f"{path} is damaged. Restore it, or remove it and upload the voice again.") from error

    def __iter__(self) -> Iterator[Upload]:
        """Oldest first."""
        return iter(sorted(map(self._read, self._folder.glob("voice_*.json")), key=lambda one: one.created_at))

    def save(self, upload: Upload) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "codec_id": self._codec_id,
            **{key: getattr(upload, key) for key in ("name", "description", "language", "created_at")},
            "frames": fsq.to_digits(upload.codes),
            "enrolled": upload.enrolled and upload.enrolled.record(),
        }
        files.write_json(self._folder / f"{upload.id}.json", record)
        files.sync(self._folder)

    def delete(self, identity: str) -> None:
        (self._folder / f"{identity}.json").unlink(missing_ok=True)
        files.sync(self._folder)
