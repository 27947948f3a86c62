"""The models that can be heard side by side, and the commands that make one speak or export it."""

import shutil
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gepard_train import files
from gepard_train.audio.writing import write_wav
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import RUN_FILE, Source, saved_steps, step_of
from gepard_train.studio import calls
from gepard_train.studio.recipe_call import RecipeCall
from gepard_train.studio.workspace import EXPORTS_FOLDER, Voice, Workspace, checked_name
from gepard_train.training.history import read_history

_REFERENCE_FILE = "reference.wav"


@lru_cache(maxsize=256)
def _fingerprint(folder: Path, modified: int) -> str:
    return Source(str(folder), folder).fingerprint


@dataclass(frozen=True)
class Contender:
    label: str
    checkpoint: str
    clones: Voice | None = None  # The base model speaks in a voice only by cloning it.

    @property
    def identity(self) -> str:
        """By its weights, so that votes follow a run that is set aside, and do not pass to the one in its place."""
        folder = Path(self.checkpoint)
        if self.clones:
            return f"{self.checkpoint} cloning {self.clones.folder.name}"
        return _fingerprint(folder, folder.stat().st_mtime_ns)

    def _reference(self, key: str) -> list[str]:
        if self.clones is None:
            return []
        path = self.clones.folder / _REFERENCE_FILE
        if not path.is_file():
            proofreading = self.clones.proofreading()
            write_wav(path, proofreading.audio(proofreading.reference()))
        return [f"{key}={path}"]

    def speaking(self, text: str, seed: int) -> list[str]:
        return ["speak", f"checkpoint={self.checkpoint}", *self._reference("reference"), f"text={text}", f"seed={seed}"]

    def merging(self, out: Path) -> list[str]:
        return ["merge", f"checkpoint={self.checkpoint}", *self._reference("voice"), f"out={out}"]


def _of_run(workspace: Workspace, run: Path) -> list[Contender]:
    """Its result, and its other saved steps, newest first."""
    heard = {one.step: f": {one}" for one in read_history(run).steps}
    name = workspace.label(run)
    chosen = read_metadata(run / "final").get("global_step") if (run / "final").is_dir() else None
    found = [Contender(f"{name}, result (step {chosen}){heard.get(chosen, '')}", str(run / "final"))] if chosen else []
    others = [folder for folder in reversed(saved_steps(run)) if step_of(folder) != chosen]
    return found + [Contender(f"{name}, step {step_of(one)}{heard.get(step_of(one), '')}", str(one)) for one in others]


def contenders(workspace: Workspace, voice: Voice | None) -> list[Contender]:
    """The base, the voice's own models, and then the rest of the workspace's."""
    found = [one for run in workspace.runs() for one in _of_run(workspace, run)]
    exports = [folder for folder in workspace.checkpoints() if not (folder.parent / RUN_FILE).is_file()]
    found += [Contender(f"{workspace.label(folder)}, exported", str(folder)) for folder in exports]
    if voice is None:
        return found
    present = {str(run) for run in voice.runs()}
    found.sort(
        key=lambda one: (
            not Path(one.checkpoint).is_relative_to(voice.folder),
            str(Path(one.checkpoint).parent) not in present,
        )
    )
    if not voice.has_corpus:
        return found
    base = RecipeCall.last_of(voice).base
    return [Contender(f"Base model ({base}), cloning with no training", base, voice), *found]


@dataclass(frozen=True)
class Export:
    folder: Path
    archive: Path
    verdict: str
    commands: list[str]


def export(workspace: Workspace, winner: Contender, name: str) -> Export:
    wanted = workspace.folder / EXPORTS_FOLDER / checked_name(name).replace(".", "-")
    out = files.unused_path(wanted)
    commands = [winner.merging(out), ["verify", f"checkpoint={out}"]]
    _, verified = map(calls.call, commands)
    archive = shutil.make_archive(str(workspace.scratch / out.name), "zip", out.parent, out.name)
    return Export(out, Path(archive), verified.summary, list(map(calls.shown, commands)))
