"""`score(samples)`: the one way in which training, DPO and evaluation judge what a model said."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gepard_train import console
from gepard_train.scoring.config import Duration
from gepard_train.scoring.failures import CLEAN, Limits, faults
from gepard_train.scoring.panel import Panel, Score
from gepard_train.synthesis.api import BATCH_SIZE, Synthesiser
from gepard_train.synthesis.samples import Prompt, Sample, generate
from gepard_train.text.wer import WordErrors, word_errors


@dataclass(frozen=True, eq=False)
class Scored:
    sample: Sample
    score: Score
    expected_seconds: float
    language: str = "en"  # What the recogniser listened for.

    @property
    def text(self) -> str:
        return self.sample.prompt.text

    @cached_property
    def errors(self) -> WordErrors:
        return word_errors(self.text, self.score.heard, self.language)

    def faults(self, limits: Limits = Limits()) -> tuple[str, ...]:
        relative_length = self.score.seconds / self.expected_seconds
        return faults(self.text, self.score.heard, self.sample.stopped, relative_length, limits, self.language)

    @cached_property
    def outcome(self) -> str:
        return (*self.faults(), CLEAN)[0]


def score(
    samples: Sequence[Sample],
    panel: Panel,
    duration: Duration,
    rate_quality: bool = False,
    advance: Callable[[int], Any] = lambda count: None,
) -> list[Scored]:
    """In the order of `samples`. `advance` is told of each one that is done."""
    scores: dict[int, Score] = {}
    for number, found in panel.hear(samples, rate_quality):
        scores[number] = found
        advance(1)
    return [
        Scored(one, scores[number], duration.expected(one.prompt.text), panel.language)
        for number, one in enumerate(samples)
    ]


def generate_and_score(
    name: str,
    model: Synthesiser,
    prompts: Sequence[Prompt],
    panel: Panel,
    duration: Duration = Duration(),
    batch_size: int = BATCH_SIZE,
) -> list[Scored]:
    """Both calls, under one progress bar that is gone afterwards."""
    samples = list(generate(model, prompts, batch_size))
    with console.progress(name, len(samples), "clips") as bar:
        bar.leave = False
        return score(samples, panel, duration, advance=bar.update)
