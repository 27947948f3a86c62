"""The models that can be heard side by side, the commands that make one speak or export it, and the blind votes."""

import hashlib
import shutil
from dataclasses import dataclass, replace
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
_MARKS_OF_A_STEP = ("saved_at", "stage", "global_step")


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
    is_own: bool = True  # Whether it belongs to the voice that is open.

    @property
    def identity(self) -> str:
        """By its weights, so that votes follow a run that is set aside, and do not pass to the one in its place."""
        folder = Path(self.checkpoint)
        if self.clones:
            return f"{self.checkpoint} cloning {self.clones.folder.name}"
        if self.enrolled:
            return files.digest([self.enrolled])
        return _fingerprint(folder, folder.stat().st_mtime_ns)

    def is_a_copy_of(self, other: "Contender") -> bool:
        """A step and its exports have other files, but speak alike unless the export changed the strength or voice."""
        if self.identity == other.identity:
            return True
        if any(one.clones or one.enrolled for one in (self, other)):
            return False
        ours, theirs = both = [read_metadata(Path(one.checkpoint)) for one in (self, other)]
        is_one_step = ours.get("saved_at") and all(ours.get(key) == theirs.get(key) for key in _MARKS_OF_A_STEP)
        is_whole = all(one.get("export", {}).get("strength", 1) == 1 for one in both)
        voices = [one.get("voice") for one in both if "export" in one]
        return bool(is_one_step and is_whole and voices[:1] == voices[-1:])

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
    history, name = read_history(run), workspace.label(run)
    # A guided step's figures are not of the one pass in which it speaks here.
    heard = {} if history.is_guided else {one.step: f": {one}" for one in history.steps}
    unheard = ", before distillation" if history.is_guided else ""
    chosen = read_metadata(run / "final").get("global_step") if (run / "final").is_dir() else None
    found = []
    if chosen:
        which = "its choice" if history.is_guided else f"step {chosen} (its choice){heard.get(chosen, '')}"
        found.append(Contender(f"{name}, {which}", str(run / "final")))
    others = [folder for folder in reversed(saved_steps(run)) if history.is_guided or step_of(folder) != chosen]
    return found + [
        Contender(f"{name}, step {step_of(one)}{heard.get(step_of(one), unheard)}", str(one)) for one in others
    ]


def downloads(voice: Voice) -> list[Path]:
    """Newest first."""
    return sorted(voice.downloads.glob("[!.]*.zip"), key=lambda path: -path.stat().st_mtime_ns)


def contenders(workspace: Workspace, voice: Voice) -> list[Contender]:
    """The base, the recipe's result, the voice's other models, and then the rest of the workspace's."""
    result = voice.handed_over()
    found = [one for run in workspace.runs() for one in _of_run(workspace, run)]
    exports = [folder for folder in workspace.checkpoints() if not (folder.parent / RUN_FILE).is_file()]
    exports = [folder for folder in exports if not (result and folder == result.folder)]
    for folder in exports:
        is_anothers = folder.name == "final" and not folder.is_relative_to(voice.folder)
        what = "another voice's result" if is_anothers else "exported"
        found.append(Contender(f"{workspace.label(folder)}, {what}", str(folder)))
    homes = [voice.folder, *(workspace.folder / EXPORTS_FOLDER / path.stem for path in downloads(voice))]
    found = [
        one if any(map(Path(one.checkpoint).is_relative_to, homes)) else replace(one, is_own=False) for one in found
    ]
    newest_first = [str(run) for run in reversed(voice.runs())]
    places = {run: place for place, run in enumerate(newest_first)}
    found.sort(key=lambda one: (not one.is_own, places.get(str(Path(one.checkpoint).parent), len(places))))
    base = RecipeCall.last_of(voice).base
    first = [Contender(f"Base model ({base}), cloning with no training", base, voice)] if voice.has_corpus else []
    if result:
        first.append(Contender(f"{workspace.label(result.folder)}, the result: {result.what}", str(result.folder)))
    if voice.enrolled.is_file():
        first.append(Contender(f"{workspace.label(voice.enrolled)}, on the base model", base, enrolled=voice.enrolled))
    return first + found


@dataclass(frozen=True)
class Export:
    verdict: str
    commands: list[str]


def export(workspace: Workspace, voice: Voice, winner: Contender, name: str) -> Export:
    """The model goes to the workspace's exports, and its ZIP to the voice's downloads."""
    wanted = workspace.folder / EXPORTS_FOLDER / checked_name(name).replace(".", "-")
    out = files.unused_path(wanted)
    commands = [winner.merging(out), ["verify", f"checkpoint={out}"]]
    _, verified = map(calls.call, commands)
    archive = shutil.make_archive(str(workspace.scratch / out.name), "zip", out.parent, out.name)
    with files.atomic_file(files.unused_path(voice.downloads / Path(archive).name)) as scratch:
        shutil.move(archive, scratch)
    return Export(verified.summary, list(map(calls.shown, commands)))


@dataclass(frozen=True)
class Standing:
    contender: Contender
    wins: int
    ties: int  # Rounds in which the listener could not tell.
    rounds: int


def stored_rounds(workspace: Path) -> list[dict[str, Any]]:
    path = workspace / _VOTES_FILE
    return files.read_stamped(path, FORMAT_VERSION)["rounds"] if path.is_file() else []


def add_vote(workspace: Path, voice: str, text: str, heard: list[Contender], winner: Contender | None) -> None:
    """No winner means that the listener could not tell."""
    labels = {one.identity: one.label for one in heard}
    vote = {"voice": voice, "text": text, "heard": labels, "winner": winner and winner.identity}
    with FileLock(files.beside(workspace / _VOTES_FILE, "lock")):
        rounds = [*stored_rounds(workspace), vote]
        files.write_json(workspace / _VOTES_FILE, {"format_version": FORMAT_VERSION, "rounds": rounds})


def tally(workspace: Path, voice: str, contenders: list[Contender]) -> list[Standing]:
    """Of the voice's own rounds. The model that won the largest share comes first."""
    # A model that met only its own copy has beaten nothing.
    rounds = [vote for vote in stored_rounds(workspace) if vote.get("voice", voice) == voice and len(vote["heard"]) > 1]
    # A recipe's result is also a step of its run. It gets one row, under its first name.
    distinct: dict[str, Contender] = {}
    for one in contenders if rounds else ():
        distinct.setdefault(one.identity, one)
    own = {identity for identity, one in distinct.items() if one.is_own}
    rounds = [vote for vote in rounds if "voice" in vote or own >= vote["heard"].keys()]
    standings = []
    for identity, one in distinct.items():
        if winners := [vote["winner"] for vote in rounds if identity in vote["heard"]]:
            standings.append(Standing(one, winners.count(identity), winners.count(None), len(winners)))
    return sorted(standings, key=lambda standing: (-standing.wins / standing.rounds, -standing.rounds))


def leader(standings: list[Standing]) -> Contender | None:
    """None if no model has won a larger share than every other."""
    shares = [one.wins / one.rounds for one in standings]
    return standings[0].contender if shares and shares[0] > max(shares[1:], default=0) else None
