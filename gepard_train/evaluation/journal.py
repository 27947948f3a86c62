"""What an unfinished evaluation has spoken and heard, so that the same command goes on from there."""

import hashlib
import json
from pathlib import Path
from typing import Any

from gepard_train import files

FORMAT_VERSION = 1


class Journal:
    """JSON Lines beside the evaluation's folder. The first line names the evaluation, and each other has one result."""

    def __init__(self, out: Path, inputs: dict[str, Any]) -> None:
        self._path = files.beside(out, "progress.jsonl")
        self._entries: dict[str, Any] = {}
        header = json.dumps({"format_version": FORMAT_VERSION, "inputs": inputs}, sort_keys=True)
        lines = self._path.read_text(encoding="ascii", errors="replace").splitlines() if self._path.is_file() else []
        kept = [header]
        for line in lines[1:] if lines[:1] == kept else ():
            try:
                self._entries.update(json.loads(line))
                kept.append(line)
            except (ValueError, TypeError):  # A kill can leave half a line.
                continue
        files.write_text(self._path, "\n".join(kept) + "\n")

    def __len__(self) -> int:
        return len(self._entries)

    @staticmethod
    def _name(key: tuple[object, ...]) -> str:
        return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]

    def get(self, key: tuple[object, ...]) -> Any:
        """What an earlier command found, or None."""
        return self._entries.get(self._name(key))

    def add(self, key: tuple[object, ...], value: Any) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write(json.dumps({self._name(key): value}) + "\n")

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
