"""The models that can be heard side by side, the commands that make one speak or export it, and the blind votes."""

import hashlib
import shutil
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from gepard_train import files
from gepard_train.audio.writing import write_wav
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import RUN_FILE, Source, saved_steps, step_of
from gepard_train.studio import calls
from gepard_train.studio.recipe_call import RecipeCall
from gepard_train.studio.workspace import EXPORTS_FOLDER, Voice, Workspace, checked_name
from gepard_train.training.history import read_history

_REFERENCES_FOLDER = "references"
_VOTES_FILE = "votes.json"
FORMAT_VERSION = 1


@lru_cache(maxsize=256)
def _fingerprint(folder: Path, modified: int) -> str:
    return Source(str(folder), folder).fingerprint


@dataclass(frozen=True)
class Contender:
    label: str
    checkpoint: str
    # The base model speaks in a voice only by cloning it, or from a file that `enrol` has fitted.
    clones: Voice | None = None
    enrolled: Path | None = None

    @property
    def identity(self) -> str:
        """By its weights, so that votes follow a run that is set aside, and do not pass to the one in its place."""
        folder = Path(self.checkpoint)
        if self.clones:
            return f"{self.checkpoint} cloning {self.clones.folder.name}"
        if self.enrolled:
            return files.digest([self.enrolled])
        return _fingerprint(folder, folder.stat().st_mtime_ns)

    def _reference(self, key: str) -> list[str]:
        if self.clones is None:
            return [f"{key}={self.enrolled}"] if self.enrolled else []
        proofreading = self.clones.proofreading()
        samples = proofreading.audio(proofreading.reference())
        # Named by its sound, so that a clip which has been dropped since is not cloned again.
        path = self.clones.folder / _REFERENCES_FOLDER / f"{hashlib.sha256(samples.tobytes()).hexdigest()[:8]}.wav"
        if not path.is_file():
            write_wav(path, samples)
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
    found = (
        [Contender(f"{name}, step {chosen} (its choice){heard.get(chosen, '')}", str(run / "final"))] if chosen else []
    )
    others = [folder for folder in reversed(saved_steps(run)) if step_of(folder) != chosen]
    return found + [Contender(f"{name}, step {step_of(one)}{heard.get(step_of(one), '')}", str(one)) for one in others]


def contenders(workspace: Workspace, voice: Voice | None) -> list[Contender]:
    """The base, the recipe's result, the voice's other models, and then the rest of the workspace's."""
    result = voice.handed_over() if voice else None
    found = [one for run in workspace.runs() for one in _of_run(workspace, run)]
    exports = [folder for folder in workspace.checkpoints() if not (folder.parent / RUN_FILE).is_file()]
    exports = [folder for folder in exports if not (result and folder == result.folder)]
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
    base = RecipeCall.last_of(voice).base
    first = [Contender(f"Base model ({base}), cloning with no training", base, voice)] if voice.has_corpus else []
    if result:
        first.append(Contender(f"{workspace.label(result.folder)}, the result: {result.what}", str(result.folder)))
    if voice.enrolled.is_file():
        first.append(Contender(f"{workspace.label(voice.enrolled)}, on the base model", base, enrolled=voice.enrolled))
    return first + found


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


@dataclass(frozen=True)
class Standing:
    contender: Contender
    wins: int
    rounds: int


def _rounds(workspace: Path) -> list[dict[str, Any]]:
    path = workspace / _VOTES_FILE
    return files.read_stamped(path, FORMAT_VERSION)["rounds"] if path.is_file() else []


def add_vote(workspace: Path, text: str, heard: list[Contender], winner: Contender | None) -> None:
    """No winner means that the listener could not tell."""
    labels = {one.identity: one.label for one in heard}
    vote = {"text": text, "heard": labels, "winner": winner and winner.identity}
    with FileLock(files.beside(workspace / _VOTES_FILE, "lock")):
        rounds = [*_rounds(workspace), vote]
        files.write_json(workspace / _VOTES_FILE, {"format_version": FORMAT_VERSION, "rounds": rounds})


def tally(workspace: Path, contenders: list[Contender]) -> list[Standing]:
    """Of those that have been in a round, the one that won the largest share first."""
    rounds = _rounds(workspace)
    standings = []
    # A recipe's result is also a step of its run. It gets one row, under its first name.
    distinct: dict[str, Contender] = {}
    for one in contenders if rounds else ():
        distinct.setdefault(one.identity, one)
    for identity, one in distinct.items():
        if own := [vote for vote in rounds if identity in vote["heard"]]:
            standings.append(Standing(one, sum(vote["winner"] == identity for vote in own), len(own)))
    return sorted(standings, key=lambda standing: (-standing.wins / standing.rounds, -standing.rounds))
