"""What the stages leave for one another in `out`. Each file is written whole, so a kill loses at most one chunk."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gepard_train import files, fsq, migrations
from gepard_train.errors import GepardError, first_line, require
from gepard_train.methods.dpo.config import DpoConfig, SampleConfig
from gepard_train.model.sources import PLAN_FILE, Source, find_checkpoint, recorded_source, saved_steps
from gepard_train.scoring import table
from gepard_train.scoring.config import Duration
from gepard_train.scoring.panel import Scored
from gepard_train.settings import differences
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.synthesis.voices import ReferenceVoice

FORMAT_VERSION = 2
GROUPS_PER_CHUNK = 32


class NoPairs(GepardError):
    """The rollouts hold nothing to learn from."""


class NothingFails(NoPairs):
    """Which is no fault where DPO is only to mend what an earlier stage has left."""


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
class Pair:
    group: int
    gap: float
    chosen: Rollout
    rejected: Rollout
    # The frozen model's log-likelihoods.
    chosen_reference: float = 0.0
    rejected_reference: float = 0.0


def _stored(rollout: Rollout) -> dict[str, Any]:
    return asdict(rollout) | {"codes": table.packed(rollout.codes)}


def _rollout(row: dict[str, Any]) -> Rollout:
    return Rollout(row["group"], row["guided"], row["stopped"], table.unpacked(row["codes"]))


def _read(path: Path, stage: str) -> list[dict[str, Any]]:
    require(path.is_file(), f"{path} is not there yet. Run `gepard-train {stage}` with the same out= first.")
    try:
        return table.read(path)
    except (pa.ArrowException, OSError) as error:
        raise GepardError(f"{path} is damaged ({first_line(error)}). Delete it, and run `{stage}` again.") from error


class Workspace:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.pairs_file, self.pairs_report = out / "pairs.parquet", out / "pairs.json"
        self.judges_file = out / "scores" / "judges.json"

    def create(self, source: Source, settings: dict[str, Any], groups: list[Group], voices: list[np.ndarray]) -> None:
        table.write([{"codes": table.packed(codes)} for codes in voices], self.out / "voices.parquet")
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
        return [table.unpacked(row["codes"]) for row in _read(self.out / "voices.parquet", "dpo-sample")]

    @cached_property
    def duration(self) -> Duration:
        return Duration(**self.plan["settings"]["duration"])

    @cached_property
    def references(self) -> list[ReferenceVoice]:
        """With no file, a voice is heard through the codec like the rollouts, whose colouring then does not count."""
        return [ReferenceVoice(str(number), codes) for number, codes in enumerate(self.voices)]

    def voice_of(self, group: int) -> ReferenceVoice | None:
        number = self.groups[group].voice
        return None if number is None else self.references[number]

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

    def prompts_in(self, chunk: int) -> list[tuple[int, Prompt]]:
        """With the number of each one's group."""
        settings = SampleConfig(**self.plan["settings"]["sample"])
        prompts = []
        for number in self.groups_in(chunk):
            text = self.groups[number].text
            for place, sampling in enumerate(settings.samplings(self.duration.expected(text))):
                prompts.append((number, Prompt(text, self.voice_of(number), (settings.seed, number, place), sampling)))
        return prompts

    def write_samples(self, chunk: int, samples: list[Sample]) -> None:
        self.chunk_file("scores", chunk).unlink(missing_ok=True)
        both = zip(self.prompts_in(chunk), samples, strict=True)
        rows = ({"group": group} | table.sample_row(sample) for (group, _), sample in both)
        table.write(rows, self.chunk_file("rollouts", chunk))

    def samples(self, chunk: int) -> list[Sample]:
        rows = _read(self.chunk_file("rollouts", chunk), "dpo-sample")
        return [
            Sample(prompt, table.unpacked(row["codes"]), row["stopped"])
            for (_, prompt), row in zip(self.prompts_in(chunk), rows, strict=True)
        ]

    def write_scores(self, chunk: int, scored: dict[int, Scored]) -> None:
        """By each rollout's place in the chunk. Not all need have been heard."""
        groups = [group for group, _ in self.prompts_in(chunk)]
        rows = ({"group": groups[place], "place": place} | table.scored_row(scored[place]) for place in sorted(scored))
        table.write(rows, self.chunk_file("scores", chunk))

    def scored_groups(self) -> Iterator[tuple[int, list[Scored]]]:
        judges = files.read_json(self.judges_file).get("judges", {}) if self.judges_file.is_file() else {}
        language = judges.get("language") or "en"
        for chunk in self.chunks:
            rows = _read(self.chunk_file("scores", chunk), "dpo-score")
            groups: dict[int, list[Scored]] = {group: [] for group in self.groups_in(chunk)}
            prompts, samples = self.prompts_in(chunk), self.samples(chunk)
            for row in migrations.score_rows(rows):
                (group, prompt), sample = prompts[row["place"]], samples[row["place"]]
                score = table.score_of({"seconds": sample.seconds} | row)
                groups[group].append(Scored(sample, score, self.duration.expected(prompt.text), language))
            yield from groups.items()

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
        table.write(
            [vars(p) | {"chosen": _stored(p.chosen), "rejected": _stored(p.rejected)} for p in pairs], self.pairs_file
        )

    def pairs(self) -> list[Pair]:
        rows = _read(self.pairs_file, "dpo-pairs")
        return [Pair(chosen=_rollout(row.pop("chosen")), rejected=_rollout(row.pop("rejected")), **row) for row in rows]
