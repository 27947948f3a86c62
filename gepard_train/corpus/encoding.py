"""The work on a clip's audio: decoding, checking, encoding and rating it. One machine and a cluster share this."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gepard_train import fsq
from gepard_train.audio import levels
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.audio.reading import BadAudio, Recording, read_recording
from gepard_train.corpus.config import AudioConfig
from gepard_train.corpus.readers.clip import Clip
from gepard_train.corpus.store import Encoded

if TYPE_CHECKING:
    from gepard_train.audio.quality import Dnsmos

# While a GPU encodes so many clips, these threads decode as many more.
GPU_BATCH, _DECODING_THREADS = 64, 4
_NO_TOKENS = np.zeros((fsq.GROUPS, 0), np.uint16)


class Task(NamedTuple):
    key: str
    audio: Path | bytes
    start: float
    end: float | None
    channel: int | None
    earlier: Encoded | None = None  # Its codes, if it only has to be rated.


def content_digest(audio: Path | bytes) -> bytes:
    if isinstance(audio, bytes):
        return hashlib.sha256(audio).digest()
    with audio.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@cache
def _codec(identity: str, device: str) -> Codec:
    return load_codec(identity, device)


@cache
def _judge() -> "Dnsmos":
    from gepard_train.audio.quality import Dnsmos

    return Dnsmos()


def release_models() -> None:
    """The codec may be on the GPU, which a later stage needs."""
    _codec.cache_clear()
    _judge.cache_clear()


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


def duration_problem(seconds: float, config: AudioConfig) -> tuple[str, str] | None:
    if seconds < config.min_seconds or not seconds:
        return "too short", f"{seconds:.2f} s, under audio.min_seconds={config.min_seconds:g}"
    if seconds > config.max_seconds + 1 / fsq.FRAME_RATE:
        return "too long", f"{seconds:.1f} s, over audio.max_seconds={config.max_seconds:g}"
    return None


class _Prepared(NamedTuple):
    result: Encoded | BadAudio
    samples: np.ndarray | None = None  # If the result still lacks its tokens.


@dataclass(frozen=True)
class Encoding:
    codec_id: str
    config: AudioConfig
    rates: bool = False  # Whether each clip gets a score for its quality.

    @property
    def recipe(self) -> str:
        """All that a clip's codes depend on, but for its audio."""
        return repr((self.codec_id, sorted(self.config.model_dump().items())))

    def _prepared(self, task: Task | BadAudio) -> _Prepared:
        """All that a CPU does for a clip."""
        if isinstance(task, BadAudio):
            return _Prepared(task)
        try:
            recording = checked_recording(task.audio, task.start, task.end, self.config, task.channel)
        except BadAudio as problem:
            return _Prepared(problem.with_traceback(None))  # The traceback would hold on to the audio.
        samples = recording.samples
        # As a corpus stores it, so that a stored score and a new one fall on the same side of a threshold.
        dnsmos = float(np.float32(_judge().rate(samples))) if self.rates else None
        if task.earlier:
            return _Prepared(replace(task.earlier, dnsmos=dnsmos))
        speech_db, noise_db = levels.speech_level(samples), levels.noise_level(samples)
        flaws = levels.is_narrowband(samples), levels.ends_abruptly(samples)
        measured = Encoded(_NO_TOKENS, task.key, recording.original_rate, speech_db, noise_db, *flaws, dnsmos)
        return _Prepared(measured, samples)

    def _encoded(self, batch: list[_Prepared], device: str) -> Iterator[Encoded | BadAudio]:
        clips = [one.samples for one in batch if one.samples is not None]
        codes: Iterator[np.ndarray] = iter(())
        if clips:
            codec = _codec(self.codec_id, device)
            codes = map(codec.encode, clips) if device == "cpu" else iter(codec.encode_together(clips))
        for result, samples in batch:
            if samples is not None and isinstance(result, Encoded):
                result = replace(result, tokens=fsq.pack(next(codes)))
            yield result

    def results(self, tasks: Iterable[Task | BadAudio], device: str = "cpu") -> Iterator[Encoded | BadAudio]:
        """In the order of the tasks. A CPU gains nothing from batches, and has no core to spare for decoding."""
        if device == "cpu":
            for task in tasks:
                yield from self._encoded([self._prepared(task)], device)
            return
        with ThreadPoolExecutor(_DECODING_THREADS) as threads:
            ahead: deque[Future[_Prepared]] = deque()
            for task in tasks:
                ahead.append(threads.submit(self._prepared, task))
                if len(ahead) == 2 * GPU_BATCH:
                    yield from self._encoded([ahead.popleft().result() for _ in range(GPU_BATCH)], device)
            while ahead:
                # Halves, so that the device starts before the last clip is decoded.
                count = max(len(ahead) // 2, min(len(ahead), GPU_BATCH // 2))
                yield from self._encoded([ahead.popleft().result() for _ in range(count)], device)


class Tasks:
    """Gives each clip the key by which its codes are known, whatever its file is called."""

    def __init__(self, encoding: Encoding) -> None:
        self._recipe = encoding.recipe.encode()
        self._digest = lru_cache(maxsize=4)(content_digest)  # Segments of one recording come together.

    def of(self, clip: Clip) -> Task | BadAudio:
        assert clip.audio is not None
        try:
            content = self._digest(clip.audio)
        except OSError as error:
            return BadAudio("unreadable", f"{error.strerror}; check the file")
        part = (clip.start, clip.end, clip.channel)
        return Task(hashlib.sha256(content + self._recipe + repr(part).encode()).hexdigest()[:24], clip.audio, *part)
