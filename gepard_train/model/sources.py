"""Whatever `checkpoint=` may name: a servable folder or Hub repo, a run, one of its steps, or an adapter."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gepard_train import files, hub, migrations
from gepard_train.errors import GepardError, require
from gepard_train.files import shipped
from gepard_train.model import upstream
from gepard_train.model.config import (
    GEPARD_FILE,
    WEIGHTS_FILE,
    GepardConfig,
    read_config,
    read_metadata,
    trained_languages,
)
from gepard_train.prompt import primary_language

FORMAT_VERSION = 1
# In a folder that holds only what training changed, this says what it was changed from.
BASE_FILE = "base.json"
# Only a step of a run has this.
STATE_FILE = "state.json"
RUN_FILE = "run.json"
# A folder of DPO has a plan, or several rounds that each have one.
PLAN_FILE = "dpo.json"
ROUNDS_FILE = "rounds.json"
# The name of the small model that ships with the package.
BUILTIN = "builtin"
RUN_FORMAT_VERSION = 2
# A fine-tune's second phase is a run of its own, in this folder of the first.
DISTIL_FOLDER = "distil"
DESCRIPTIONS = ("*.json", "*.txt", "*.jinja")


@dataclass(frozen=True)
class Source:
    """Reading one costs no torch import, so that a mistake is reported at once."""

    name: str
    folder: Path

    @cached_property
    def config(self) -> GepardConfig:
        return self.config_on(self.base()) if self.is_upstream_lora else read_config(self.folder)

    def config_on(self, parent: "Source") -> GepardConfig:
        """An upstream LoRA checkpoint has its parent's config, but for the repetition that it was trained with."""
        return replace(parent.config, repetition=upstream.read_settings(self.folder).repetition)

    @cached_property
    def is_upstream_lora(self) -> bool:
        return upstream.holds_adapters(self.folder / WEIGHTS_FILE)

    @property
    def is_adapter(self) -> bool:
        return (self.folder / BASE_FILE).is_file() or self.is_upstream_lora

    @property
    def is_merged(self) -> bool:
        return not self.is_adapter and not (self.folder / STATE_FILE).is_file()

    @cached_property
    def fingerprint(self) -> str:
        return files.digest(sorted(self.folder.glob("*.safetensors")))

    @property
    def hub_name(self) -> str | None:
        """The name under which any machine finds it: its name on the Hub, or "builtin"."""
        if self.is_builtin:
            return BUILTIN
        return None if Path(self.name).expanduser().exists() else self.name

    @property
    def is_builtin(self) -> bool:
        return self.folder.resolve() == builtin_folder().resolve()

    @cached_property
    def languages(self) -> list[str]:
        return trained_languages(self.config.language, read_metadata(self.folder))

    def knows(self, language: str | None) -> bool:
        """False for a tag that it was never given. Every model speaks English without one."""
        return primary_language(language or "en") in {"en", *map(primary_language, self.languages)}

    @property
    def english_tag(self) -> str:
        """What it was given before English text in training: a replayed corpus has its own tag, or none."""
        return next((tag for tag in self.languages if primary_language(tag) == "en"), "")

    def for_strength(self, strength: float) -> "Source":
        """A run's final/ has its adapter folded in, so another strength needs the adapter that lies beside it."""
        require(0 <= strength <= 2, f"strength={strength} is out of range. Give a number from 0 to 2.")
        if strength == 1 or self.is_adapter:
            return self
        adapter = self.folder.with_name("adapter")
        require(
            self.folder.name == "final" and (adapter / BASE_FILE).is_file(),
            f"strength= scales an adapter, and {self.name} has none. Name the LoRA run that it came from.",
        )
        return Source(str(adapter), adapter)

    @property
    def as_parent(self) -> str:
        """How a child's metadata names it. That may be published, so it gives no path away."""
        return self.hub_name or f"local checkpoint {self.fingerprint}"

    def check_outside(self, out: Path) -> None:
        require(
            not self.folder.resolve().is_relative_to(out.resolve()),
            f"out={out} holds the checkpoint {self.name}, which writing there would replace. Choose another out=.",
        )

    def check_can_start(self, out: Path) -> None:
        """A run needs what it started from for as long as it lives, so that must not be something replaceable."""
        self.check_outside(out)
        require(
            self.is_merged,
            f"{self.name} is a step or an adapter, which its own run may delete or replace. Export it first, with "
            f"`gepard-train merge checkpoint={self.name} out=...`, and start from that.",
        )

    def as_base_of(self, folder: Path) -> dict[str, Any]:
        """What `folder` records, in order to find this checkpoint again even after both have moved together."""
        here = self.folder.resolve()
        if self.is_builtin:
            places = [BUILTIN]
        elif self.hub_name:
            # The cache names a snapshot by its commit, which stays put when the repo's main branch moves.
            places = [f"{hub.split_revision(self.hub_name)[0]}@{here.name}"]
        else:
            places = [os.path.relpath(here, folder.resolve()), str(here)]
        return {
            "format_version": FORMAT_VERSION,
            "on_hub": bool(self.hub_name),
            "places": places,
            "fingerprint": self.fingerprint,
        }

    def base(self, given: str | None = None) -> "Source":
        if self.is_upstream_lora:  # It records no fingerprint: loading compares the frozen weights instead.
            parent = find_checkpoint(given or upstream.parent_name(self.folder), "base")
            require(parent.is_merged, f"{parent.name} is itself unmerged. Merge it, and name the result with base=.")
            return parent
        record = files.read_stamped(self.folder / BASE_FILE, FORMAT_VERSION)
        base = find_checkpoint(given, "base") if given else recorded_source(record, self.folder)
        if base is None or base.fingerprint != record["fingerprint"]:
            raise GepardError(self._without_its_base(record["places"][-1], given))
        return base

    def _without_its_base(self, place: str, given: str | None) -> str:
        trained_on = f"{self.name} is an adapter that was trained on {place}"
        merged = self.folder.parent / "final"
        other_way = f" {merged} is the run's merged result, and needs no base." if merged.is_dir() else ""
        if given:
            return f"{trained_on}, not on {given}. Give base= the one that it was trained on.{other_way}"
        if Path(place).exists():
            return (
                f"{trained_on}, which has since been replaced by other weights. Restore the earlier ones, or run "
                f"`gepard-train merge` with base= naming a copy of them.{other_way}"
            )
        return f"{trained_on}, which has moved. Run `gepard-train merge` with base= naming its new place.{other_way}"


def builtin_folder() -> Path:
    return shipped("data", "builtin")


def locate(name: str | Path, key: str, patterns: Sequence[str]) -> Path:
    """The word "builtin" means the model that ships, unless a checkpoint or a run of that name lies here."""
    is_here = any(Path(BUILTIN, marker).is_file() for marker in (GEPARD_FILE, RUN_FILE, ROUNDS_FILE))
    return builtin_folder() if str(name) == BUILTIN and not is_here else hub.locate(name, key, patterns)


def recorded_source(record: dict[str, Any], folder: Path) -> Source | None:
    """The checkpoint that `as_base_of(folder)` described, if it can still be found."""
    if record["on_hub"]:
        return find_checkpoint(record["places"][0])
    places = dict.fromkeys((folder / place).resolve() for place in record["places"])
    # A run that is trained further keeps its earlier result as final-N.
    folders = [path for place in places for path in (place, *place.parent.glob("final-*")) if path.is_dir()]
    sources = (Source(str(path), path) for path in folders)
    return next((source for source in sources if source.fingerprint == record["fingerprint"]), None)


def saved_steps(run: Path) -> list[Path]:
    """Oldest first."""
    steps = [path for path in run.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(steps, key=step_of)


def read_run(run: Path) -> dict[str, Any] | None:
    """The record of a run that has saved a step. One that has not starts afresh."""
    if not ((run / RUN_FILE).is_file() and saved_steps(run)):
        return None
    return migrations.run_record(files.read_stamped(run / RUN_FILE, RUN_FORMAT_VERSION))


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def within_run(source: Source) -> Source:
    """A run stands for its result or, until it has one, for its newest step."""
    if not any((source.folder / name).is_file() for name in (RUN_FILE, ROUNDS_FILE)):
        return source
    found = [folder for folder in (*saved_steps(source.folder), source.folder / "final") if folder.is_dir()]
    require(found, f"The run {source.name} has not saved a checkpoint yet. Let it train further.")
    return Source(str(found[-1]), found[-1])


def find_checkpoint(name: str | Path, key: str = "checkpoint") -> Source:
    source = within_run(Source(str(name), locate(name, key, (*DESCRIPTIONS, "*.safetensors"))))
    require(source.folder.is_dir(), f"{key}={name} is a file. Give the folder that holds it.")
    require(
        (source.folder / GEPARD_FILE).is_file() or source.is_upstream_lora,
        f"{key}={name} is not a Gepard checkpoint: it has no {GEPARD_FILE}. Give a run's final/ folder, one of its "
        "checkpoint-N/ folders, or a Hub name such as nineninesix/gepard-1.0.",
    )
    return source
