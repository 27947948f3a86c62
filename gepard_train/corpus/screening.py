"""Each row's fate: the tokens that it already has, new ones, or the reason it is rejected."""

import errno
import hashlib
import json
import re
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import ftfy
import numpy as np

from gepard_train import files, fsq
from gepard_train.audio.reading import BadAudio
from gepard_train.corpus.config import AudioConfig
from gepard_train.corpus.encoding import Encoder, Task, content_digest, duration_problem
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.store import Corpus, Encoded, text_key
from gepard_train.errors import GepardError

MAX_TEXT_CHARACTERS = 4_000
# What a conversion leaves for characters that it cannot write: U+FFFD, a surrogate, or question marks within words.
_LOST_CHARACTERS = re.compile(r"[\ufffd\ud800-\udfff]|(?<!\S)\?{2,}[.,!]? \?{2,}|[a-z]\?[a-z].*[a-z]\?[a-z]")
Outcome = tuple[Clip, Encoded | None]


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
            "CREATE TABLE IF NOT EXISTS encoded (key PRIMARY KEY, tokens, measurements)"
        )

    def get(self, key: str) -> Encoded | None:
        if self._previous and key in self._rows:
            return self._previous.encoded(self._rows[key])
        with self._disk_errors():
            row = self._journal.execute("SELECT * FROM encoded WHERE key = ?", (key,)).fetchone()
        return row and Encoded(np.frombuffer(row[1], "<u2").reshape(fsq.GROUPS, -1), key, *json.loads(row[2]))

    def add(self, clip: Encoded) -> None:
        tokens, key, *measurements = vars(clip).values()
        row = (key, tokens.astype("<u2").tobytes(), json.dumps(measurements))
        with self._disk_errors():
            self._journal.execute("INSERT OR REPLACE INTO encoded VALUES (?, ?, ?)", row)

    def close(self) -> None:
        if hasattr(self, "_journal"):
            self._journal.close()

    def discard(self) -> None:
        self.close()
        for ending in ("", "-wal"):
            Path(f"{self._path}{ending}").unlink(missing_ok=True)


def text_problem(text: str) -> tuple[str, str] | None:
    if not text:
        return "empty text", "write its transcript, or remove the row"
    if len(text) > MAX_TEXT_CHARACTERS:
        return "text too long", f"{len(text):,} characters, over {MAX_TEXT_CHARACTERS:,}; cut the clip into sentences"
    if not text_key(text):
        return "no words", f"the transcript is '{text[:40]}'; write what is said, or remove the row"
    if _LOST_CHARACTERS.search(text):
        return "garbled text", "it holds characters that were lost in an earlier conversion; type them again"
    return None


class Screening:
    def __init__(self, codec_id: str, config: AudioConfig, encoder: Encoder, before: EncodedBefore) -> None:
        self._config, self._encoder, self._before = config, encoder, before
        self._recipe = repr((codec_id, sorted(config.model_dump().items()))).encode()
        self._digest = lru_cache(maxsize=4)(content_digest)  # Segments of one recording come together.
        self._kept: set[int] = set()
        self.newly_encoded = 0
        self.repaired: list[Clip] = []

    def outcomes(self, clips: Iterable[Clip]) -> Iterator[Outcome]:
        """In the order of `clips`, however the workers finish, so that the corpus is always the same."""
        pending: deque[tuple[Clip, Encoded | Future[Encoded | BadAudio] | None]] = deque()
        try:
            for clip in clips:
                pending.append(self._begin(clip))
                while len(pending) > self._encoder.backlog:
                    yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())
        except BrokenProcessPool as error:
            raise GepardError(
                "An encoding process died, perhaps for want of memory. Give the command again with fewer workers=; "
                "it continues where it was."
            ) from error

    def rest(self) -> None:
        """Ends the codec's processes, whose memory the next model needs."""
        self._encoder.close()

    def _begin(self, clip: Clip) -> tuple[Clip, "Encoded | Future[Encoded | BadAudio] | None"]:
        # UTF-8 that some program read as another encoding, and saved again.
        if not clip.text.isascii() and (text := clean(ftfy.fix_encoding(clip.text))) != clip.text:
            clip = replace(clip, text=text)
            self.repaired.append(replace(clip, audio=None, tokens=None))
        if problem := clip.problem or text_problem(clip.text):
            return clip.rejected(*problem), None
        if clip.tokens is not None:
            problem = duration_problem(clip.tokens.shape[1] / fsq.FRAME_RATE, self._config)
            return (clip.rejected(*problem), None) if problem else (clip, Encoded(clip.tokens))
        assert clip.audio is not None
        try:
            content = self._digest(clip.audio)
        except OSError as error:
            return clip.rejected("unreadable", f"{error.strerror}; check the file"), None
        part = (clip.start, clip.end, clip.channel)
        key = hashlib.sha256(content + self._recipe + repr(part).encode()).hexdigest()[:24]
        return clip, self._before.get(key) or self._encoder.submit(Task(key, clip.audio, *part))

    def _finish(self, clip: Clip, work: "Encoded | Future[Encoded | BadAudio] | None") -> Outcome:
        result = work.result() if isinstance(work, Future) else work
        if result is None:
            return clip, None
        if isinstance(result, BadAudio):
            return clip.rejected(result.reason, result.detail), None
        if isinstance(work, Future):
            self._before.add(result)
            self.newly_encoded += 1
        content = result.audio_key.encode() if result.audio_key else result.tokens.tobytes()
        identity = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
        if identity in self._kept:
            return clip.rejected("duplicate", "an earlier row has the same audio"), None
        self._kept.add(identity)
        return clip, result
