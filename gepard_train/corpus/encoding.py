"""Checking and encoding audio, on every core or GPU."""

import hashlib
import os
import signal
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from gepard_train import fsq
from gepard_train.audio import levels
from gepard_train.audio.codecs import BUILTIN_ID, Codec, check_available, load_codec
from gepard_train.audio.reading import BadAudio, Recording, read_recording
from gepard_train.cores import usable_cores
from gepard_train.corpus.config import AudioConfig
from gepard_train.corpus.store import Encoded
from gepard_train.processes import Spawning, exit_with_parent

# NeMo takes over a gigabyte in each process.
_MOST_NEMO_WORKERS_ON_CPU = 8
# Under this many clips, starting workers takes longer than encoding.
_FEWEST_FOR_WORKERS = 40
_device = "cpu"


@dataclass(frozen=True)
class Task:
    key: str
    audio: Path | bytes
    start: float
    end: float | None
    channel: int | None


def content_digest(audio: Path | bytes) -> bytes:
    if isinstance(audio, bytes):
        return hashlib.sha256(audio).digest()
    with audio.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@cache
def _codec(identity: str, device: str) -> Codec:
    return load_codec(identity, device)


def checked_recording(
    audio: Path | bytes, start: float, end: float | None, config: AudioConfig, channel: int | None = None
) -> Recording:
    """As it will be encoded. Raises `BadAudio` for a clip that a corpus would reject."""
    # Trimming can only shorten it, so a clip may be read somewhat past the limit first.
    recording = read_recording(audio, start, end, config.max_seconds + 30, channel)
    samples = recording.samples
    if not len(samples) or levels.is_silent(samples):
        raise BadAudio("silent", f"it never rises above {levels.SILENT_DB:g} dBFS")
    if recording.clipped_share > config.max_clipped_share:
        detail = f"{recording.clipped_share:.1%} of its samples are at full scale; audio.max_clipped_share allows more"
        raise BadAudio("clipped", detail)
    if config.trim_silence:
        samples = levels.trimmed(samples)
    elif config.max_silence is not None:
        samples = levels.without_long_silence(samples, config.max_silence)
    if config.loudness is not None:
        samples = levels.at_level(samples, config.loudness)
    if problem := duration_problem(len(samples) / fsq.SAMPLE_RATE, config):
        raise BadAudio(*problem)
    return replace(recording, samples=samples)


def _check_and_encode(task: Task, codec_id: str, config: AudioConfig, device: str) -> Encoded:
    recording = checked_recording(task.audio, task.start, task.end, config, task.channel)
    samples = recording.samples
    tokens = fsq.pack(_codec(codec_id, device).encode(samples))
    speech_db, noise_db = levels.speech_level(samples), levels.noise_level(samples)
    flaws = levels.is_narrowband(samples), levels.ends_abruptly(samples)
    return Encoded(tokens, task.key, recording.original_rate, speech_db, noise_db, *flaws)


def duration_problem(seconds: float, config: AudioConfig) -> tuple[str, str] | None:
    if seconds < config.min_seconds or not seconds:
        return "too short", f"{seconds:.2f} s, under audio.min_seconds={config.min_seconds:g}"
    if seconds > config.max_seconds + 1 / fsq.FRAME_RATE:
        return "too long", f"{seconds:.1f} s, over audio.max_seconds={config.max_seconds:g}"
    return None


def _encode(task: Task, codec_id: str, config: AudioConfig, device: str | None = None) -> Encoded | BadAudio:
    try:
        return _check_and_encode(task, codec_id, config, device or _device)
    except BadAudio as problem:
        return problem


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
    if usable := gpus().usable:  # Two each, so that one reads audio while the other computes.
        return [str(usable[number % len(usable)]) for number in range(workers or 2 * len(usable))]
    return ["cpu"] * (workers or min(usable_cores(), _MOST_NEMO_WORKERS_ON_CPU))


class Encoder:
    """Starts nothing until the first task, so that tokenised sources need no codec."""

    def __init__(self, codec_id: str, config: AudioConfig, workers: int | None, expected: int | None) -> None:
        self._codec_id, self._config = codec_id, config
        self._workers = 1 if workers is None and expected is not None and expected < _FEWEST_FOR_WORKERS else workers
        self._devices: list[str] = []
        self._pool: ProcessPoolExecutor | None = None

    @property
    def backlog(self) -> int:
        """How many tasks to keep under way."""
        return 16 * len(self._devices)

    def _start(self) -> None:
        check_available(self._codec_id)
        self._devices = _worker_devices(self._codec_id, self._workers)
        if len(self._devices) > 1:
            context = Spawning()
            queue = context.SimpleQueue()
            for device in self._devices:
                queue.put(device)
            self._pool = ProcessPoolExecutor(len(self._devices), context, _start_worker, (queue,))

    def submit(self, task: Task) -> "Future[Encoded | BadAudio]":
        if not self._devices:
            self._start()
        if self._pool:
            return self._pool.submit(_encode, task, self._codec_id, self._config)
        done: Future[Encoded | BadAudio] = Future()
        done.set_result(_encode(task, self._codec_id, self._config, self._devices[0]))
        return done

    def close(self) -> None:
        """A later task starts the workers again."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._devices = None, []
        _codec.cache_clear()  # It may be on the GPU, which a later stage needs.
