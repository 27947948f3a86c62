"""Encoding on a cluster. A worker reads a part of a source, and leaves a finished shard with its rows and their codes.

A shard is named by all that it depends on, so one that exists is never made again. What DNSMOS and a recogniser made
of its rows lies in files beside it. The driver reads these in order, and writes the corpus as one machine would.
"""

import hashlib
import json
import os
import platform
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gepard_train import console, files, fsq
from gepard_train.audio.codecs import BUILTIN_ID, check_available
from gepard_train.audio.reading import BadAudio
from gepard_train.corpus.config import SourceConfig
from gepard_train.corpus.edits import Edits, digest_of_row, with_edit
from gepard_train.corpus.encoding import Encoding, Task, Tasks
from gepard_train.corpus.readers.clip import Clip, Part, Reading
from gepard_train.corpus.readers.detect import with_given_labels
from gepard_train.corpus.screening import Outcome, Screening
from gepard_train.corpus.selection import CHECKING, Hearing, TranscriptChecker
from gepard_train.corpus.store import Encoded
from gepard_train.corpus.workers import Step, Tick, Workers
from gepard_train.errors import GepardError, first_line, require

FORMAT_VERSION = 1
# A list of recordings is cut after rows that their names choose, so that a new row changes only its own part.
_USUAL_ROWS, _MOST_ROWS = 64, 256
_ROWS_TO_TELL = 30
# Ray's driver hands out about 50 jobs a second, so beyond this many, a job is several shards.
_ENOUGH_JOBS = 2_048
_SCHEMA = pa.schema(
    [("clip", pa.large_string()), ("result", pa.large_string()), ("tokens", pa.large_binary())],
    {"format_version": str(FORMAT_VERSION)},
)
_BLANK = vars(Clip("", None))
# What a worker needs of a listed row: its audio, start, end and channel, or its tokens.
_Listed = tuple[str | bytes | None, float, float | None, int | None, np.ndarray | None]
_Row = tuple[Clip | None, Encoded | BadAudio | None]


def _has_work(clip: Clip) -> bool:
    """An edit may give a clip the transcript that it lacks."""
    return clip.audio is not None and (not clip.problem or clip.problem[0] == "no transcript")


def _listed_clips(rows: list[_Listed]) -> Iterator[Clip]:
    for audio, start, end, channel, tokens in rows:
        where = Path(audio) if isinstance(audio, str) else audio
        yield Clip("", None, audio=where, start=start, end=end, channel=channel, tokens=tokens)


def _mark(row: _Listed) -> object:
    """It changes when the row's audio does. A file is known by its size and date, since the driver reads none."""
    audio, *span, tokens = row
    if not isinstance(audio, str):
        return span, hashlib.sha256(audio or b"" if tokens is None else tokens.tobytes()).hexdigest()
    try:
        found = os.stat(audio)
    except OSError:
        return audio, span
    return audio, span, found.st_size, found.st_mtime_ns, found.st_mode


def _listed_parts(clips: list[Clip]) -> Iterator[Part]:
    rows: list[_Listed] = []
    for place, clip in enumerate(clips, 1):
        audio = str(clip.audio) if isinstance(clip.audio, Path) else clip.audio
        rows.append((audio if _has_work(clip) else None, clip.start, clip.end, clip.channel, clip.tokens))
        is_chosen = zlib.crc32(clip.id.encode(errors="replace")) % _USUAL_ROWS == 0
        if is_chosen or len(rows) == _MOST_ROWS or place == len(clips):
            yield Part(hashlib.sha256(ascii(list(map(_mark, rows))).encode()).hexdigest(), partial(_listed_clips, rows))
            rows = []


def _stored_clip(clip: Clip) -> str:
    """What differs from a blank one, without the audio and the tokens."""
    own = vars(clip) | {"audio_digest": digest_of_row(clip), "tokens": None}
    own["audio"] = str(clip.audio) if isinstance(clip.audio, Path) else None
    return json.dumps({name: value for name, value in own.items() if value != _BLANK[name]})


def _stored_result(result: Encoded | BadAudio) -> str:
    if isinstance(result, BadAudio):
        return json.dumps({"reason": result.reason, "detail": result.detail})
    return json.dumps(list(vars(result).values())[1:])


def _write_shard(path: Path, columns: dict[str, list[Any]]) -> None:
    with files.atomic_file(path) as scratch, pa.ipc.new_file(str(scratch), _SCHEMA) as writer:
        writer.write_table(pa.table(columns, _SCHEMA))


def _columns(path: Path, *names: str) -> Iterator[tuple[Any, ...]]:
    try:
        with pa.OSFile(str(path)) as file:
            table = pa.ipc.open_file(file).read_all()
    except (pa.ArrowException, OSError) as error:
        raise GepardError(
            f"{path} cannot be read ({first_line(error)}). Delete it, and give the command again."
        ) from error
    return zip(*(table[name].to_pylist() for name in names), strict=True)


def _tokens(stored: bytes) -> np.ndarray:
    return np.frombuffer(stored, "<u2").reshape(fsq.GROUPS, -1)


def _rows(path: Path) -> Iterator[_Row]:
    for stored, measured, tokens in _columns(path, "clip", "result", "tokens"):
        clip = result = None
        if measured:
            found = json.loads(measured)
            result = BadAudio(**found) if isinstance(found, dict) else Encoded(_tokens(tokens), *found)
        if stored:
            own = json.loads(stored)
            own |= {name: kind(own[name]) for name, kind in (("audio", Path), ("problem", tuple)) if name in own}
            clip = Clip(
                **{"file": "", "line": None} | own, tokens=None if measured or tokens is None else _tokens(tokens)
            )
        yield clip, result


def _beside(shard: Path, kind: str) -> Path:
    return shard.with_suffix(f".{kind}.json")


def _write_values(path: Path, values: list[Any]) -> None:
    files.write_text(path, json.dumps({"format_version": FORMAT_VERSION, "rows": values}))


def _values(path: Path) -> list[Any]:
    """One for each row of its shard."""
    return files.read_stamped(path, FORMAT_VERSION)["rows"]


def _device_for(codec_id: str) -> str:
    if codec_id == BUILTIN_ID:
        return "cpu"
    from gepard_train.devices import choose_device

    return str(choose_device())


def _task_of(clip: Clip, tasks: Tasks) -> Task | BadAudio:
    """A shard is kept for good, so a fault of this node or of the moment must not reject a row in it."""
    task = tasks.of(clip)
    if isinstance(task, BadAudio) and isinstance(path := clip.audio, Path):
        is_the_files_own = not os.access(path, os.R_OK) if os.path.exists(path) else os.path.islink(path)
        require(
            is_the_files_own,
            f"The node {platform.node()} cannot read {path}. All nodes must see the sources under the same paths. "
            "The same command continues where it was.",
        )
    return task


def _make_each(make: Callable[[Path, Any], int], job: list[tuple[Path, Any]], tick: Tick) -> int:
    # A job is repeated whole if its worker is lost, even after its last file.
    count = sum(make(path, given) for path, given in job if not path.is_file())
    tick(len(job))
    return count


def _encode(encoding: Encoding, keeps_clips: bool, shard: Path, part: Part) -> int:
    """Returns how many clips it encoded."""
    columns: dict[str, list[Any]] = {name: [] for name in _SCHEMA.names}
    waiting: deque[int] = deque()
    tasks = Tasks(encoding)

    def every_task() -> Iterator[Task | BadAudio]:
        for place, clip in enumerate(part.read()):
            columns["clip"].append(_stored_clip(clip) if keeps_clips else None)
            columns["result"].append(None)
            columns["tokens"].append(None if clip.tokens is None else clip.tokens.astype("<u2").tobytes())
            if _has_work(clip):
                waiting.append(place)
                yield _task_of(clip, tasks)

    encoded = 0
    for result in encoding.results(every_task(), _device_for(encoding.codec_id)):
        place = waiting.popleft()
        columns["result"][place] = _stored_result(result)
        if isinstance(result, Encoded):
            columns["tokens"][place] = result.tokens.astype("<u2").tobytes()
            encoded += 1
    _write_shard(shard, columns)
    return encoded


def _rate(encoding: Encoding, path: Path, given: tuple[Path, Part]) -> int:
    shard, part = given
    scores: list[float | None] = []
    for clip, (_, result) in zip(part.read(), _rows(shard), strict=True):
        if isinstance(result, Encoded) and clip.audio is not None:
            (result,) = encoding.results([Task("", clip.audio, clip.start, clip.end, clip.channel, result)])
            require(isinstance(result, Encoded), "A recording changed while it was read. Give the command again.")
        scores.append(result.dnsmos if isinstance(result, Encoded) else None)
    _write_values(path, scores)
    return len(scores)


def _hear(hearing: Hearing, path: Path, shard: Path) -> int:
    stored = [tokens for (tokens,) in _columns(shard, "tokens")]
    texts = iter(hearing.texts([_tokens(tokens) for tokens in stored if tokens], lambda _: None))
    _write_values(path, [next(texts) if tokens else None for tokens in stored])
    return len(stored)


def _emptying(clips: list[Clip]) -> Iterator[Clip]:
    """In order. A million rows take a gigabyte, which writing the corpus can then use."""
    clips.reverse()
    while clips:
        yield clips.pop()


def _with_edits(clip: Clip, source: str, edits: Edits) -> Clip:
    """As `Edits.applied`, for a clip that has only the digest of its audio."""
    edit = edits.of(source, clip.id, clip.text, lambda: clip.audio_digest)
    clip = replace(clip, text_as_read=clip.text)
    return with_edit(clip, edit) if edit else clip


class Shards:
    """Gives the rows of a corpus their codes through `workers`. `machine.Machine` does so without a cluster."""

    def __init__(self, encoding: Encoding, out: Path, workers: Workers, is_whole: bool) -> None:
        """`is_whole` says that all of every source is read, so that any other shard is of no more use."""
        self._encoding, self._workers, self._is_whole = encoding, workers, is_whole
        self._folder = files.beside(out.resolve(), "shards")
        self._folder.mkdir(exist_ok=True)
        self._current: list[Path] = []  # Of the source whose turn it is.
        self._used: set[str] = set()
        self.screening = Screening(encoding.config)
        self.newly_encoded = 0

    def _make(self, step: Step, make: Callable[[Path, Any], int], missing: dict[Path, Any]) -> int:
        """Has each file made from its input. Returns the sum of what `make` returns."""
        every, size = list(missing.items()), max(len(missing) // _ENOUGH_JOBS, 1)
        jobs = [every[start : start + size] for start in range(0, len(every), size)]
        step = step._replace(unit="shards", total=len(every))
        return sum(count for _, count in self._workers.results(step, partial(_make_each, make), jobs))

    def _finish(self, name: str, parts: Iterable[Part], keeps_clips: bool, has_audio: bool) -> list[Path]:
        """Has the workers make what is missing. Returns the shards in order."""
        recipe = f"{FORMAT_VERSION} {self._encoding.recipe} "
        names = ((hashlib.sha256((recipe + part.identity).encode()).hexdigest()[:32], part) for part in parts)
        every = [(self._folder / f"{name}.arrow", part) for name, part in names]
        self._used |= {shard.stem for shard, _ in every}
        distinct, present = dict(every), set(os.listdir(self._folder))
        missing = {shard: part for shard, part in distinct.items() if shard.name not in present}
        if len(missing) < len(distinct):
            console.say(
                f"{len(distinct) - len(missing):,} of the {len(distinct):,} shards of {name} were finished before."
            )
        needs_a_model = has_audio and self._encoding.codec_id != BUILTIN_ID
        if missing and needs_a_model:
            check_available(self._encoding.codec_id)
        work = partial(_encode, replace(self._encoding, rates=False), keeps_clips)
        self.newly_encoded += self._make(Step("encoding", "shards", uses_gpu=needs_a_model), work, missing)
        if self._encoding.rates:
            # A step of its own, on CPUs: a GPU would wait for it, and a new threshold would have to encode again.
            scores = {_beside(shard, "dnsmos"): (shard, part) for shard, part in every}
            unrated = {path: given for path, given in scores.items() if path.name not in present}
            self._make(Step("rating", "shards", has_model=True), partial(_rate, self._encoding), unrated)
        return [shard for shard, _ in every]

    def _finished_rows(self, shards: list[Path]) -> Iterator[_Row]:
        for shard in shards:
            if not self._encoding.rates:
                yield from _rows(shard)
                continue
            for (clip, result), score in zip(_rows(shard), _values(_beside(shard, "dnsmos")), strict=True):
                yield clip, replace(result, dnsmos=score) if isinstance(result, Encoded) else result

    def outcomes(
        self, name: str, source: SourceConfig, reading: Reading, edits: Edits, is_heard_next: bool
    ) -> Iterator[Outcome]:
        rest = iter(reading.clips)
        head = list(islice(rest, _ROWS_TO_TELL))
        has_audio = all(clip.tokens is None for clip in head)
        # A table that names files is only a list of them, and does not change when they do.
        is_packed = reading.layout == "webdataset" or not has_audio or any(isinstance(c.audio, bytes) for c in head)
        if is_packed and reading.parts:
            self._current = self._finish(name, reading.parts(), True, has_audio)
            rows = self._finished_rows(self._current)
            pairs = ((_with_edits(with_given_labels(clip, source), name, edits), found) for clip, found in rows if clip)
        else:
            require(
                not is_packed or reading.layout != "huggingface",
                f"A cluster cannot share out the rows of {source.path} by that name. Name its Parquet files, as in "
                f"source=hf://datasets/{source.path}/data, or leave out ray=.",
            )
            clips = [*head, *rest]
            self._current = self._finish(name, _listed_parts(clips), False, has_audio)
            results = (result for _, result in self._finished_rows(self._current))
            pairs = (pair for pair in zip(edits.applied(name, _emptying(clips)), results, strict=True))
        return (self.screening.after(self.screening.before(clip), result) for clip, result in pairs)

    def heard(self, outcomes: Iterable[Outcome], checker: TranscriptChecker, hearing: Hearing) -> Iterator[Outcome]:
        """Every row of the last source's shards is heard, so that no threshold and no edit needs another hearing."""
        kind = "heard-" + hashlib.sha256(repr((hearing.recogniser, hearing.language)).encode()).hexdigest()[:12]
        unheard = {_beside(shard, kind): shard for shard in self._current if not _beside(shard, kind).is_file()}
        self._make(CHECKING, partial(_hear, hearing), unheard)
        texts = (text for shard in self._current for text in _values(_beside(shard, kind)))
        for (clip, encoded), text in zip(outcomes, texts, strict=True):
            yield replace(clip, heard=text) if encoded else clip, encoded

    def set_aside(self, encoded: Encoded) -> None:
        """Its shard has it."""

    def tidy(self) -> None:
        """Call it once the corpus is in place."""
        for path in self._folder.iterdir():
            if path.suffix == ".partial" or (self._is_whole and path.name.partition(".")[0] not in self._used):
                path.unlink(missing_ok=True)

    def close(self) -> None:
        """It holds nothing open."""
