"""What a run does with its model at a validation, beside the loss: previews, listening, and users' callbacks."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gepard_train import console, files
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.audio.writing import write_wav
from gepard_train.errors import GepardError, first_line
from gepard_train.scoring import measures, table
from gepard_train.scoring.listening import Listener
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, generate
from gepard_train.training.history import History, read_history
from gepard_train.training.job import Job
from gepard_train.training.ranks import Ranks, WholeModel

FOLDER = "previews"
PROMPTS_FILE = "prompts.json"


def saved_previews(run: Path) -> dict[int, list[tuple[str, Path]]]:
    """By step, oldest first: each prompt's text, with its WAV file."""
    folder = run / FOLDER
    if not (folder / PROMPTS_FILE).is_file():
        return {}
    texts = files.read_json(folder / PROMPTS_FILE)["texts"]
    steps = sorted(int(path.name.split("-")[1]) for path in folder.glob("step-[0-9]*-0.wav"))
    return {
        step: [(text, path) for n, text in enumerate(texts) if (path := folder / f"step-{step}-{n}.wav").is_file()]
        for step in steps
    }


class Previews:
    def __init__(self, run: Path, prompts: list[Prompt], codec_id: str, device: str) -> None:
        self._folder = run / FOLDER
        self._prompts = prompts
        self._codec: Codec | None = None
        files.write_json(self._folder / PROMPTS_FILE, {"texts": [prompt.text for prompt in prompts]})
        try:
            self._codec = load_codec(codec_id, device)
        except GepardError as error:
            console.say(f"Previews will be measured but not saved as audio. {error}")

    def speak(self, model: Synthesiser, step: int) -> dict[str, float]:
        try:
            samples = list(generate(model, self._prompts, len(self._prompts)))
            for number, sample in enumerate(samples):
                if self._codec:
                    write_wav(self._folder / f"step-{step}-{number}.wav", self._codec.decode(sample.codes))
        except (GepardError, RuntimeError) as error:  # No preview is worth the run. Broken weights show in the loss.
            console.say(f"No previews at step {step}: {first_line(error)}.")
            return {}
        return {
            "preview_seconds": float(np.mean([sample.seconds for sample in samples])),
            "preview_stop_rate": float(np.mean([sample.stopped for sample in samples])),
        }


@dataclass(frozen=True)
class Validation:
    """What a user's callback is given. If it returns a dict of numbers, they are logged too."""

    step: int
    out: Path
    metrics: Mapping[str, Any]
    model: Synthesiser  # As it is at this step. Its `generate` speaks.


class Validator:
    """Every rank has one, and calls it at the same steps. Make it before the model is sharded."""

    def __init__(self, job: Job, ranks: Ranks, resumed_step: int, is_finished: bool) -> None:
        self._job = job
        self._ranks = ranks
        previews = job.objective.prompts(job.trainer.previews)
        self._model = WholeModel(job.model, ranks) if previews or job.listener or job.callbacks else None
        self._previews = None
        if previews and ranks.is_first:
            self._previews = Previews(job.out, previews, job.model.config.codec_id, str(ranks.device))
        self._listener = job.listener if ranks.is_first else None
        self.history = History()
        if self._listener:
            self._listener.load_judges(job.model.config.codec_id, ranks.device, job.trainer.precision)
            self.history = self._history(self._listener, resumed_step, is_finished)
            self.history.write(job.out)

    def _history(self, listener: Listener, resumed_step: int, is_finished: bool) -> History:
        job = self._job
        history = History(listener.texts, listener.settings, listener.goal, job.parent is None, bool(job.as_distilled))
        earlier = read_history(job.out)
        is_alike = all(getattr(earlier, name) == getattr(history, name) for name in ("texts", "settings", "is_guided"))
        # New steps can be compared only with steps that have the figures of each text.
        if resumed_step and is_alike and (is_finished or all(one.by_text for one in earlier.steps)):
            # Steps after the checkpoint are about to be taken again.
            history.steps = [one for one in earlier.steps if one.step <= resumed_step]
            history.goal = replace(earlier.goal, margin=listener.config.margin or earlier.goal.margin)
        elif resumed_step and earlier.steps:
            console.say("The way of listening has changed, so the steps heard earlier are out of the choice.")
        if history.steps and job.parent:
            listener.start = history.steps[0]
        elif listener.start:
            history.steps = [listener.start]
        return history

    def has_yet_to_hear(self, step: int) -> bool:
        is_heard = any(one.step == step for one in self.history.steps)
        return self._ranks.from_first(self._listener is not None and not is_heard)

    def gives_up(self) -> bool:
        return self._ranks.from_first(self.history.keeps_getting_worse(self._job.patience))

    def preview_the_start(self) -> None:
        """For a run that does not listen, so that its page has the base model to compare with."""
        if self._job.parent is None or not self._ranks.from_first(self._previews is not None):
            return
        with self._model.speaking() if self._model else nullcontext() as model:
            if model is not None and self._previews:
                self._previews.speak(model, 0)

    def _listen(self, listener: Listener, model: Synthesiser, step: int) -> dict[str, Any]:
        job = self._job
        speaker, sampling = job.as_distilled(model) if job.as_distilled and step else (model, Sampling())
        heard, scored = listener.hear(speaker, step, sampling)
        if step == 0 and job.parent:
            listener.start = heard
        table.write(map(table.scored_row, scored), job.out / "listening" / f"step-{step}.parquet")
        self.history.steps.append(heard)
        self.history.write(job.out)
        name = f"Step {step:,}" + ", with guidance" * sampling.is_guided
        console.say(f"{name}: {heard}; {heard.run_on:.0%} run on, {heard.cut_short:.0%} cut short.")
        return measures.figures(scored) | {"listening_seconds": heard.seconds}

    def run(self, step: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with self._model.speaking() if self._model else nullcontext() as model:
            if model is None:
                return found
            if self._previews:
                found |= self._previews.speak(model, step)
            if self._listener:
                found |= self._listen(self._listener, model, step)
            for callback in self._job.callbacks:
                returned = callback(Validation(step, self._job.out, {**metrics, **found}, model))
                if isinstance(returned, Mapping):
                    found |= {f"{callback.label}/{name}": float(value) for name, value in returned.items()}
        return found
