"""`votes.json` in the workspace: every blind comparison, and who won it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from gepard_train import files
from gepard_train.studio.contenders import Contender

FORMAT_VERSION = 1
_VOTES_FILE = "votes.json"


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
