"""Encoding on this machine, on every core or GPU. Each clip's codes are kept as soon as they are made."""

import errno
import json
import os
import signal
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from gepard_train import files, fsq
from gepard_train.audio.codecs import BUILTIN_ID, check_available
from gepard_train.audio.reading import BadAudio
from gepard_train.cores import usable_cores
from gepard_train.corpus.config import SourceConfig
from gepard_train.corpus.edits import Edits
from gepard_train.corpus.encoding import GPU_BATCH, Encoding, Task, Tasks, release_models
from gepard_train.corpus.readers.clip import Clip, Reading
from gepard_train.corpus.screening import Outcome, Screening
from gepard_train.corpus.selection import Hearing, TranscriptChecker, held
from gepard_train.corpus.store import Corpus, Encoded
from gepard_train.corpus.workers import MOST_MODELS_ON_CPUS
from gepard_train.errors import GepardError
from gepard_train.processes import Spawning, exit_with_parent

# Under this many clips, starting workers takes longer than encoding.
_FEWEST_FOR_WORKERS = 40
# For each worker, so that none waits while the oldest batch is finished.
_CLIPS_AHEAD_ON_A_CPU, _BATCHES_AHEAD_ON_A_GPU = 16, 2
_device = "cpu"
Result = Encoded | BadAudio


class EncodedBefore:
    """The codes in the corpus that is being replaced, and in a journal of what was encoded since."""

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
        with self._disk_errors():
            row = self._journal.execute("SELECT * FROM encoded WHERE key = ?", (key,)).fetchone()
        if row:
            return Encoded(np.frombuffer(row[1], "<u2").reshape(fsq.GROUPS, -1), key, *json.loads(row[2]))
        return self._previous.encoded(self._rows[key]) if self._previous and key in self._rows else None

    def add(self, clip: Encoded) -> None:
        tokens, key, *measurements = vars(clip).values()
        row = (key, tokens.astype("<u2").tobytes(), json.dumps(measurements))
        with self._disk_errors():
            self._journal.execute("INSERT OR REPLACE INTO encoded VALUES (?, ?, ?)", row)

    def keep_only(self, keys: set[str | None]) -> None:
        if not keys:
            self.discard()
            return
        with self._disk_errors():
            self._journal.create_function("is_kept", 1, keys.__contains__)
            self._journal.executescript("DELETE FROM encoded WHERE NOT is_kept(key); VACUUM")

    def close(self) -> None:
        if hasattr(self, "_journal"):
            self._journal.close()

    def discard(self) -> None:
        self.close()
        for ending in ("", "-wal"):
            Path(f"{self._path}{ending}").unlink(missing_ok=True)


def _encode(encoding: Encoding, tasks: list[Task], device: str | None = None) -> list[Result]:
    return list(encoding.results(tasks, device or _device))


def _start_worker(devices: Any) -> None:
    global _device
    _device = devices.get()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer.
    exit_with_parent()
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)


def _worker_devices(codec_id: str, workers: int | None) -> list[str]:
    if codec_id == BUILTIN_ID:
        return ["cpu"] * (workers or usable_cores())
    import torch

    from gepard_train.devices import announce, choose_device, gpus

    announce("The codec", choose_device(), torch.float32)
    if usable := gpus().usable:  # Two each, so that one computes while the other waits for its first clips.
        return [str(usable[number % len(usable)]) for number in range(workers or 2 * len(usable))]
    return ["cpu"] * (workers or min(usable_cores(), MOST_MODELS_ON_CPUS))


class _Batch:
    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.results: Future[list[Result]] | None = None


class _Encoder:
    """Starts nothing until the first task, so that tokenised sources need no codec."""

    def __init__(self, encoding: Encoding, workers: int | None) -> None:
        self._encoding, self._workers = encoding, workers
        self._devices: list[str] = []
        self._pool: ProcessPoolExecutor | None = None
        self._open = _Batch()

    @property
    def backlog(self) -> int:
        """How many tasks to keep under way."""
        each = _CLIPS_AHEAD_ON_A_CPU if "cpu" in self._devices else _BATCHES_AHEAD_ON_A_GPU * GPU_BATCH
        return each * len(self._devices)

    def _start(self) -> None:
        check_available(self._encoding.codec_id)
        self._devices = _worker_devices(self._encoding.codec_id, self._workers)
        if len(self._devices) > 1:
            context = Spawning()
            queue = context.SimpleQueue()
            for device in self._devices:
                queue.put(device)
            self._pool = ProcessPoolExecutor(len(self._devices), context, _start_worker, (queue,))

    def _send(self) -> None:
        batch, self._open = self._open, _Batch()
        if self._pool:
            batch.results = self._pool.submit(_encode, self._encoding, batch.tasks)
        else:
            batch.results = Future()
            batch.results.set_result(_encode(self._encoding, batch.tasks, self._devices[0]))

    def submit(self, task: Task) -> tuple[_Batch, int]:
        """Returns what `result` needs."""
        if not self._devices:
            self._start()
        batch = self._open
        batch.tasks.append(task)
        if "cpu" in self._devices or len(batch.tasks) == GPU_BATCH:
            self._send()
        return batch, len(batch.tasks) - 1

    def result(self, batch: _Batch, place: int) -> Result:
        if batch is self._open:
            self._send()
        assert batch.results
        return batch.results.result()[place]

    def close(self) -> None:
        """A later task starts the workers again."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._devices = None, []
        release_models()


class Machine:
    """Gives the rows of a corpus their codes without a cluster. `finished.Shards` does so with one."""

    def __init__(
        self, encoding: Encoding, out: Path, previous: Corpus | None, workers: int | None, rows: int | None
    ) -> None:
        self._rates, self._tasks = encoding.rates, Tasks(encoding)
        is_small = rows is not None and rows < _FEWEST_FOR_WORKERS
        self._encoder = _Encoder(encoding, 1 if workers is None and is_small else workers)
        self._before = EncodedBefore(out, previous)
        self._set_aside: set[str | None] = set()
        self.screening = Screening(encoding.config)
        self.newly_encoded = 0

    def _begin(self, clip: Clip) -> Result | tuple[_Batch, int] | None:
        if clip.problem or clip.tokens is not None:
            return None
        if isinstance(task := self._tasks.of(clip), BadAudio):
            return task
        earlier = self._before.get(task.key)
        if earlier and (earlier.dnsmos is not None or not self._rates):
            return earlier
        return self._encoder.submit(task._replace(earlier=earlier))

    def _finish(self, clip: Clip, work: Result | tuple[_Batch, int] | None) -> Outcome:
        if not isinstance(work, tuple):
            return self.screening.after(clip, work)
        batch, place = work
        if isinstance(result := self._encoder.result(batch, place), Encoded):
            self._before.add(result)
            self.newly_encoded += batch.tasks[place].earlier is None
        return self.screening.after(clip, result)

    def _in_order(self, clips: Iterable[Clip]) -> Iterator[Outcome]:
        """However the workers finish, so that the corpus is always the same."""
        pending: deque[tuple[Clip, Result | tuple[_Batch, int] | None]] = deque()
        try:
            for clip in map(self.screening.before, clips):
                pending.append((clip, self._begin(clip)))
                while len(pending) > self._encoder.backlog:
                    yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())
        except BrokenProcessPool as error:
            raise GepardError(
                "An encoding process died, perhaps for want of memory. Give the command again with fewer workers=; "
                "it continues where it was."
            ) from error

    def outcomes(
        self, name: str, source: SourceConfig, reading: Reading, edits: Edits, is_heard_next: bool
    ) -> Iterable[Outcome]:
        found = self._in_order(edits.applied(name, reading.clips))
        if not is_heard_next:
            return found
        # The next model needs the memory that the codec's processes have.
        rows = held(found)
        self._encoder.close()
        return rows

    def heard(self, outcomes: Iterable[Outcome], checker: TranscriptChecker, hearing: Hearing) -> Iterator[Outcome]:
        return checker.heard(list(outcomes), hearing)

    def set_aside(self, encoded: Encoded) -> None:
        """The corpus will not hold these codes and their score, and another threshold may want them."""
        if encoded.audio_key:
            self._before.add(encoded)
            self._set_aside.add(encoded.audio_key)

    def tidy(self) -> None:
        """Call it once the corpus is in place."""
        self._before.keep_only(self._set_aside)

    def close(self) -> None:
        self._encoder.close()
        self._before.close()
