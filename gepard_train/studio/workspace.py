"""What is where in the workspace. A voice is the ordinary `out=` folder of a recipe."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from gepard_train.corpus.clip_list import built_at
from gepard_train.corpus.proofreading import Proofreading, Totals, totals_of
from gepard_train.corpus.store import CORPUS_FILE
from gepard_train.errors import require
from gepard_train.model.config import GEPARD_FILE
from gepard_train.model.sources import RUN_FILE
from gepard_train.pipeline.records import COMMAND_FILE, stored_result, write_command

FILES_ROUTE = "/files"
EXPORTS_FOLDER = "exports"
# By the figure that the recipe's last stage returns.
_HANDED_OVER = {
    "base": "the base model, without the fine-tune",
    "enrolment": "the base model, with the enrolled voice",
    "fine-tune": "the fine-tune",
}
_NAME = re.compile(r"\w([\w .-]{0,58}\w)?")
# As deep as VOICE/earlier/dpo/round-1. Folders of recordings can be huge, and hold no model.
_DEEPEST = 4
_WITHOUT_MODELS = re.compile(r"\..*|.*-clips|corpus|uploads|recorded|checkpoint-\d+|adapter|replay|previews")


def checked_name(name: str) -> str:
    require(
        _NAME.fullmatch(name.strip()),
        "A name has 1 to 60 letters and digits, with any spaces, dots and hyphens between them. Type one.",
    )
    return name.strip()


def _folders_with(marks: tuple[str, ...], folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    if any((folder / mark).is_file() for mark in marks):
        yield folder
    with os.scandir(folder) as entries:
        inner = sorted(one.name for one in entries if one.is_dir() and not _WITHOUT_MODELS.fullmatch(one.name))
    for name in inner if depth else ():
        yield from _folders_with(marks, folder / name, depth - 1)


def _changed_at(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


@lru_cache(maxsize=4)
def _proofreading(corpus: Path, built: tuple[int, ...]) -> Proofreading:
    return Proofreading(corpus)


@dataclass(frozen=True)
class HandedOver:
    folder: Path
    what: str
    remarks: list[str]  # Why it is not the trained model, and what to do about that.


@dataclass(frozen=True)
class Voice:
    folder: Path

    @property
    def is_only_a_corpus(self) -> bool:
        """As `dataset out=` leaves one. It can be proofread, but a recipe needs a folder around it."""
        return (self.folder / CORPUS_FILE).is_file()

    @property
    def corpus(self) -> Path:
        return self.folder if self.is_only_a_corpus else self.folder / "corpus"

    @property
    def uploads(self) -> Path:
        return self.folder / "uploads"

    @property
    def recorded(self) -> Path:
        return self.folder / "recorded"

    @property
    def lists(self) -> Path:
        """The terms and phrases that were typed."""
        return self.folder / "lists"

    @property
    def downloads(self) -> Path:
        """A ZIP of each export."""
        return self.folder / "downloads"

    @property
    def removal_mark(self) -> Path:
        """It is touched when the user removes uploads."""
        return self.folder / ".removed"

    @property
    def has_lost_uploads(self) -> bool:
        """Whether the corpus may hold clips that the user has removed since."""
        return _changed_at(self.removal_mark) > max(built_at(self.corpus), default=math.inf)

    @property
    def has_unprepared_changes(self) -> bool:
        """Whether uploads or takes have come or gone since a job last began."""
        return max(map(_changed_at, (self.uploads, self.recorded))) > _changed_at(self.folder / COMMAND_FILE)

    @property
    def enrolled(self) -> Path:
        return self.folder / "enrolled.voice"

    def handed_over(self) -> HandedOver | None:
        """The recipe's result. It need not be the model that was trained."""
        if (result := stored_result(self.folder / "final")) is None:
            return None
        kind = result.figures.get("handed_over", "")
        remarks = [] if kind == "fine-tune" else result.closing.splitlines()
        return HandedOver(self.folder / "final", _HANDED_OVER.get(kind, "the trained model"), remarks)

    @property
    def has_corpus(self) -> bool:
        return (self.corpus / CORPUS_FILE).is_file()

    def proofreading(self) -> Proofreading:
        require(self.has_corpus, "This voice has no clips yet. Add recordings under Data, and prepare them.")
        return _proofreading(self.corpus, built_at(self.corpus))

    def totals(self) -> Totals:
        """Without the speech that a recipe mixes in by its share."""
        proofreading = self.proofreading()
        own = {source["name"] for source in proofreading.corpus.sources if not source["share"]}
        return totals_of([one for one in proofreading.clips if one.listed.source in own or not own])

    def stage_of(self, run: Path) -> Path:
        """The folder of the stage that a run belongs to. A stage may have several phases or rounds."""
        return self.folder.joinpath(*run.relative_to(self.folder).parts[:1])

    @property
    def has_an_unfinished_run(self) -> bool:
        """Only the newest counts. An older one may be of a job that the user has turned away from."""
        return any(not (self.stage_of(run) / "final").is_dir() for run in self.runs()[-1:])

    def runs(self) -> list[Path]:
        """Its present runs, oldest first, without those that the recipe has set aside."""
        found = [run for run in _folders_with((RUN_FILE,), self.folder) if not self._is_earlier(run)]
        return sorted(found, key=lambda run: (run / RUN_FILE).stat().st_mtime)

    def _is_earlier(self, path: Path) -> bool:
        return path.relative_to(self.folder).as_posix().startswith("earlier")


@dataclass(frozen=True)
class Workspace:
    folder: Path
    scratch: Path  # Inside it, and gone when the studio stops.

    def names(self) -> list[str]:
        """The voice that was last worked on comes first."""
        marks = (COMMAND_FILE, CORPUS_FILE, f"corpus/{CORPUS_FILE}")
        shown = (path for path in self.folder.iterdir() if not path.name.startswith("."))
        found = [path for path in shown if any(os.path.isfile(path / mark) for mark in marks)]
        return [path.name for path in sorted(found, key=lambda path: -path.stat().st_mtime)]

    def voice(self, name: str) -> Voice:
        require(name, "There is no voice yet. Type a name at the top, and press Create.")
        require(name in self.names(), f"{self.folder} has no voice '{name}'. Reload the page.")
        return Voice(self.folder / name)

    def create(self, name: str) -> str:
        name = checked_name(name)
        folder = self.folder / name
        is_ours = name in (EXPORTS_FOLDER, "null") or _WITHOUT_MODELS.fullmatch(name)
        require(not folder.exists() and not is_ours, f"The name '{name}' is taken. Choose another.")
        write_command(folder, "voice", {"speaker": name})
        return name

    def runs(self) -> list[Path]:
        return list(_folders_with((RUN_FILE,), self.folder))

    def checkpoints(self) -> list[Path]:
        """Whole models: runs' results and exports."""
        return list(_folders_with((GEPARD_FILE,), self.folder))

    def label(self, path: Path) -> str:
        return Path(os.path.relpath(path.absolute(), self.folder.absolute())).as_posix()

    def url(self, path: Path) -> str:
        """With the file's date, so that a browser does not keep what a later run has replaced."""
        inside = path.relative_to(self.scratch.parent if path.is_relative_to(self.scratch) else self.folder)
        return f"{FILES_ROUTE[1:]}/{quote(os.fsencode(inside.as_posix()))}?{path.stat().st_mtime_ns}"
