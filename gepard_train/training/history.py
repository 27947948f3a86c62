"""`listening.json`: what a run heard at each validation, and what became its result."""

import hashlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gepard_train import files, migrations
from gepard_train.scoring import choice
from gepard_train.scoring.choice import Goal, Heard

FORMAT_VERSION = 2
HISTORY_FILE = "listening.json"


def text_hash(text: str) -> str:
    """A checkpoint may be published, so it records the texts that chose it without showing them."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass
class History:
    # Figures can be compared only if the texts, and the judges and voices that `settings` names, were the same.
    texts: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    goal: Goal = field(default_factory=Goal)
    from_nothing: bool = False
    is_guided: bool = False  # Whether the trained steps were heard as distillation would leave them.
    steps: list[Heard] = field(default_factory=list)  # Step 0 comes first, and is the model that the job started from.
    # Once final/ is written: its "outcome", a "sentence" on it, its "similarity", and its "step" if it is one of these.
    verdict: dict[str, Any] | None = None

    @property
    def start(self) -> Heard:
        """A model that starts from nothing has to keep up with its own most intelligible step instead."""
        return min(self.steps, key=lambda one: (one.wer, one.run_on)) if self.from_nothing else self.steps[0]

    def most_promising(self, saved: Collection[int]) -> Heard | None:
        """Of the saved steps. Whether it beats the start is another question."""
        trained = [one for one in self.steps if one.step in saved]
        return choice.most_promising(trained, self.start, self.goal) if trained else None

    def keeps_getting_worse(self, patience: int | None) -> bool:
        """Speech often suffers at the peak rate and recovers as the rate falls, so a run that is mending goes on."""
        if patience is None or len(self.steps) <= patience:
            return False
        last = self.steps[-patience:]
        return all(choice.harms(one, self.start, self.goal) for one in last) and last[-1].wer >= last[0].wer

    def write(self, run: Path) -> None:
        files.write_json(run / HISTORY_FILE, {"format_version": FORMAT_VERSION} | asdict(self))


def read_history(run: Path) -> History:
    """An empty one, if the run has not listened."""
    if not (run / HISTORY_FILE).is_file():
        return History()
    stored = migrations.listening_record(files.read_stamped(run / HISTORY_FILE, FORMAT_VERSION))
    plain = {name: stored[name] for name in ("texts", "settings", "from_nothing", "is_guided", "verdict")}
    return History(**plain, goal=Goal(**stored["goal"]), steps=[Heard(**one) for one in stored["steps"]])
