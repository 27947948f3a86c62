"""A run listening to itself: it speaks the choosing texts, and has the judges score them."""

import hashlib
import time
from typing import Any

from gepard_train import console
from gepard_train.audio.codecs import load_codec
from gepard_train.devices import choose_device
from gepard_train.scoring import marks, measures, table
from gepard_train.scoring.panel import Panel
from gepard_train.scoring.scores import generate_and_score
from gepard_train.synthesis.api import Synthesiser
from gepard_train.training.history import History, StepFigures, read_history
from gepard_train.training.objective import Job, Listening
from gepard_train.training.ranks import Ranks

FOLDER = "listening"


def _settings(listening: Listening) -> dict[str, Any]:
    voices = b"".join(prompt.voice.codes.tobytes() for prompt in listening.prompts if prompt.voice)
    judges = listening.config.judges.model_dump() | {"language": listening.language}
    return {"judges": judges, "voices": hashlib.sha256(voices).hexdigest()[:16]}


class Listener:
    """Only the first rank has one. Making it loads the judges."""

    def __init__(self, job: Job, listening: Listening, ranks: Ranks, resumed_step: int) -> None:
        self._run = job.out
        self._listening = listening
        config = listening.config
        device = ranks.device if config.device == "auto" else choose_device(config.device)
        codec = load_codec(job.model.config.codec_id, str(device))
        self._panel = Panel(config.judges, listening.language, codec, device, precision=job.trainer.precision)

        texts = [prompt.text for prompt in listening.prompts]
        self.history = History(texts, _settings(listening), config.margin, from_nothing=job.parent is None)
        self.history.worth = listening.worth
        earlier = read_history(job.out)
        if resumed_step and (earlier.texts, earlier.settings) == (texts, self.history.settings):
            # Steps after the checkpoint are about to be taken again.
            self.history.steps = [one for one in earlier.steps if one.step <= resumed_step]
        elif resumed_step and earlier.steps:
            console.say("The texts, voices or judges have changed, so the steps heard earlier are out of the choice.")
        self.history.write(job.out)

    def has_heard(self, step: int) -> bool:
        return any(one.step == step for one in self.history.steps)

    def is_due(self, step: int, steps: int, seconds_a_step: float) -> bool:
        """Whether listening now, and again at the end, keeps within its share of the run's time."""
        share = self._listening.config.time_share
        budget = steps * seconds_a_step * share / (1 - share)
        last = self.history.steps[-1]
        spent = sum(one.seconds for one in self.history.steps)
        # What is left is spread evenly over the steps that are left.
        affordable = int((budget - spent) / max(last.seconds, 1e-6))
        return affordable >= 2 and step - last.step >= (steps - last.step) / affordable

    def listen(self, model: Synthesiser, step: int) -> dict[str, Any]:
        started = time.perf_counter()
        scored = generate_and_score("listening", model, self._listening.prompts, self._panel)
        table.write(map(table.scored_row, scored), self._run / FOLDER / f"step-{step}.parquet")
        found: dict[str, Any] = measures.figures(scored)
        figures = StepFigures(step, **found, seconds=time.perf_counter() - started)
        self.history.steps.append(figures)
        self.history.write(self._run)
        console.say(f"Step {step:,}: {figures}; {figures.run_on:.0%} run on, {figures.cut_short:.0%} cut short.")
        return found | {"listening_seconds": figures.seconds} | (self._marks() if step == 0 else {})

    def _marks(self) -> dict[str, float]:
        voices = [prompt.voice for prompt in self._listening.prompts]
        corpus = self._listening.corpus
        found = {
            "similarity_of_other_speakers": marks.other_speakers(self._panel, voices),
            "similarity_of_own_recordings": marks.own_recordings(self._panel, voices, corpus) if corpus else None,
        }
        return {name: value for name, value in found.items() if value is not None}
