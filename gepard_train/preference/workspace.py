"""What the stages leave for one another in `out`. Each file is written whole, so a kill loses at most one chunk."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from gepard_train import files, fsq
from gepard_train.errors import GepardError, first_line, require
from gepard_train.evaluation.config import Duration
from gepard_train.model.sources import Source, find_checkpoint, recorded_source, saved_steps
from gepard_train.preference.config import DpoConfig
from gepard_train.settings import differences

FORMAT_VERSION = 1
PLAN_FILE = "dpo.json"
GROUPS_PER_CHUNK = 32


class NoPairs(GepardError):
    """The rollouts hold nothing to learn from."""


@dataclass(frozen=True)
class Group:
    text: str
    voice: int | None  # None is the null prefix.


@dataclass(frozen=True)
class Rollout:
    group: int
    guided: bool
    stopped: bool
    codes: np.ndarray

    @property
    def seconds(self) -> float:
        return len(self.codes) / fsq.FRAME_RATE


@dataclass(frozen=True)
class Score:
    heard: str
    similarity: float | None


@dataclass(frozen=True)
class Pair:
    group: int
    gap: float
    chosen: Rollout
    rejected: Rollout
    # The frozen model's log-likelihoods.
    chosen_reference: float = 0.0
    rejected_reference: float = 0.0


def _stored(rollout: Rollout) -> dict[str, Any]:
    return asdict(rollout) | {"codes": fsq.pack(rollout.codes).T.ravel()}


def _unfolded(tokens: list[int]) -> np.ndarray:
    return fsq.unfold(np.array(tokens).reshape(-1, fsq.GROUPS).T)


def _rollout(row: dict[str, Any]) -> Rollout:
    return Rollout(row["group"], row["guided"], row["stopped"], _unfolded(row["codes"]))


def _write(rows: list[dict[str, Any]], path: Path) -> None:
    with files.atomic_file(path) as scratch:
        parquet.write_table(pa.Table.from_pylist(rows), scratch)


def _read(path: Path, stage: str) -> list[dict[str, Any]]:
    require(path.is_file(), f"{path} is not there yet. Run `gepard-train {stage}` with the same out= first.")
    try:
        return parquet.read_table(path).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise GepardError(f"{path} is damaged ({first_line(error)}). Delete it, and run `{stage}` again.") from error


class Workspace:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.pairs_file, self.pairs_report = out / "pairs.parquet", out / "pairs.json"
        self.judges_file = out / "scores" / "judges.json"

    def create(self, source: Source, settings: dict[str, Any], groups: list[Group], voices: list[np.ndarray]) -> None:
        _write([{"codes": fsq.pack(codes).T.ravel()} for codes in voices], self.out / "voices.parquet")
        plan = {"checkpoint": source.as_base_of(self.out), "settings": settings, "groups": list(map(asdict, groups))}
        files.write_json(self.out / PLAN_FILE, {"format_version": FORMAT_VERSION} | plan)

    @property
    def exists(self) -> bool:
        return (self.out / PLAN_FILE).is_file()

    @cached_property
    def plan(self) -> dict[str, Any]:
        require(self.exists, f"out={self.out} holds no rollouts. Run `gepard-train dpo-sample` with that out= first.")
        return files.read_stamped(self.out / PLAN_FILE, FORMAT_VERSION)

    @cached_property
    def groups(self) -> list[Group]:
        return [Group(**group) for group in self.plan["groups"]]

    @cached_property
    def voices(self) -> list[np.ndarray]:
        return [_unfolded(row["codes"]) for row in _read(self.out / "voices.parquet", "dpo-sample")]

    @cached_property
    def duration(self) -> Duration:
        return Duration(**self.plan["settings"]["duration"])

    def reference(self, group: int) -> np.ndarray | None:
        voice = self.groups[group].voice
        return None if voice is None else self.voices[voice]

    def source(self, checkpoint: str | None) -> Source:
        """The checkpoint that the rollouts came from."""
        record = self.plan["checkpoint"]
        source = find_checkpoint(checkpoint) if checkpoint else recorded_source(record, self.out)
        if source is None or source.fingerprint != record["fingerprint"]:
            raise GepardError(
                f"The rollouts in {self.out} come from {record['places'][-1]}, "
                f"{'not from ' + checkpoint if checkpoint else 'which has moved or changed'}. Name that model with "
                "checkpoint=, or choose another out=."
            )
        return source

    @property
    def chunks(self) -> range:
        return range(-(-len(self.groups) // GROUPS_PER_CHUNK))

    def groups_in(self, chunk: int) -> range:
        return range(len(self.groups))[chunk * GROUPS_PER_CHUNK : (chunk + 1) * GROUPS_PER_CHUNK]

    def chunk_file(self, kind: str, chunk: int) -> Path:
        return self.out / kind / f"chunk-{chunk:05d}.parquet"

    def missing(self, kind: str) -> list[int]:
        return [chunk for chunk in self.chunks if not self.chunk_file(kind, chunk).is_file()]

    def remove_scratch_files(self) -> None:
        """What a killed process was writing. Call it only while holding the lock."""
        for path in self.out.glob("*/.chunk-*.partial"):
            path.unlink()

    def write_rollouts(self, chunk: int, rollouts: list[Rollout]) -> None:
        self.chunk_file("scores", chunk).unlink(missing_ok=True)
        _write(list(map(_stored, rollouts)), self.chunk_file("rollouts", chunk))

    def rollouts(self, chunk: int) -> list[Rollout]:
        return list(map(_rollout, _read(self.chunk_file("rollouts", chunk), "dpo-sample")))

    def write_scores(self, chunk: int, scores: list[Score]) -> None:
        _write(list(map(asdict, scores)), self.chunk_file("scores", chunk))

    def scored_groups(self) -> Iterator[tuple[int, list[tuple[Rollout, Score]]]]:
        for chunk in self.chunks:
            scores = [Score(**row) for row in _read(self.chunk_file("scores", chunk), "dpo-score")]
            scored = list(zip(self.rollouts(chunk), scores, strict=True))
            for group in self.groups_in(chunk):
                yield group, [(rollout, score) for rollout, score in scored if rollout.group == group]

    def pair_inputs(self, config: DpoConfig) -> dict[str, Any]:
        scores = [self.chunk_file("scores", chunk) for chunk in self.chunks]
        fingerprint = files.digest(path for path in scores if path.is_file())
        return config.model_dump(include={"reward", "pairs"}) | {"the scores' fingerprint": fingerprint}

    def check_pairs_are_of(self, config: DpoConfig) -> None:
        require(self.pairs_file.is_file(), f"out={self.out} holds no pairs. Run `gepard-train dpo-pairs` first.")
        changes = differences(files.read_json(self.pairs_report)["settings"], self.pair_inputs(config))
        fix = "run `gepard-train dpo-pairs` again"
        if saved_steps(self.out):
            fix = "(since training has begun) copy dpo.json, voices.parquet, rollouts/ and scores/ to a new out="
        require(
            not changes, f"The pairs in {self.out} were made otherwise: {'; '.join(changes)}. Restore that, or {fix}."
        )

    def write_pairs(self, pairs: list[Pair]) -> None:
        _write(
            [vars(p) | {"chosen": _stored(p.chosen), "rejected": _stored(p.rejected)} for p in pairs], self.pairs_file
        )

    def pairs(self) -> list[Pair]:
        rows = _read(self.pairs_file, "dpo-pairs")
        return [Pair(chosen=_rollout(row.pop("chosen")), rejected=_rollout(row.pop("rejected")), **row) for row in rows]
