"""Clips that need no encoding again: those of the corpus being replaced, and those of a run that was killed."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from gepard_train import files, fsq
from gepard_train.corpus.store import Corpus, Encoded


class EncodedBefore:
    def __init__(self, out: Path, previous: Corpus | None) -> None:
        self._previous = previous
        keys = previous.columns("audio_key") if previous else ()
        self._rows = {key: row for row, (key,) in enumerate(keys) if key}
        self._path = files.beside(out.resolve(), "encoded")
        with self._disk_errors():
            try:
                self._open()
            except sqlite3.DatabaseError:  # A power cut can damage it, and it is only a cache.
                self.discard()
                self._open()

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        """SQLite reports a full disk in several ways, and never as an OSError."""
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OSError(errno.ENOSPC, f"it cannot be written ({error})", str(self._path)) from error

    def _open(self) -> None:
        self._journal = sqlite3.connect(self._path, isolation_level=None)
        # An exclusive lock lets the write-ahead log work without shared memory, which network disks lack.
        self._journal.executescript(
            "PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;"
            "CREATE TABLE IF NOT EXISTS clips (key PRIMARY KEY, tokens, sample_rate, speech_db, noise_db)"
        )

    def get(self, key: str) -> Encoded | None:
        if self._previous and key in self._rows:
            return self._previous.encoded(self._rows[key])
        with self._disk_errors():
            row = self._journal.execute("SELECT * FROM clips WHERE key = ?", (key,)).fetchone()
        return row and Encoded(np.frombuffer(row[1], "<u2").reshape(fsq.GROUPS, -1), key, *row[2:])

    def add(self, clip: Encoded) -> None:
        row = (clip.audio_key, clip.tokens.astype("<u2").tobytes(), clip.sample_rate, clip.speech_db, clip.noise_db)
        with self._disk_errors():
            self._journal.execute("INSERT OR REPLACE INTO clips VALUES (?, ?, ?, ?, ?)", row)

    def close(self) -> None:
        if hasattr(self, "_journal"):
            self._journal.close()

    def discard(self) -> None:
        self.close()
        for ending in ("", "-wal"):
            Path(f"{self._path}{ending}").unlink(missing_ok=True)
