"""Where the jobs that need a model or much audio are done: in this process, or on a cluster (`cluster.py`)."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from gepard_train import console

# On one machine. NeMo and Whisper take over a gigabyte in each process.
MOST_MODELS_ON_CPUS = 8
Job = TypeVar("Job")
Result = TypeVar("Result")
# A job calls it with each amount of work that it has done.
Tick = Callable[[int], object]


class Step(NamedTuple):
    """A kind of job, as its progress bar shows it."""

    name: str
    unit: str
    total: int | None = None
    uses_gpu: bool = False  # If there is one.
    has_model: bool = False  # One that runs only on CPUs.


class Workers:
    def results(
        self, step: Step, work: Callable[[Job, Tick], Result], jobs: Sequence[Job]
    ) -> Iterator[tuple[int, Result]]:
        """Each job's place and result, in any order. `work` may be sent elsewhere, so it loads its models when used."""
        if not jobs:
            return
        with console.progress(step.name, step.total, step.unit) as bar:
            for place, job in enumerate(jobs):
                yield place, work(job, bar.update)

    def in_order(self, step: Step, work: Callable[[Job, Tick], Result], jobs: Sequence[Job]) -> list[Result]:
        done = dict(self.results(step, work, jobs))
        return [done[place] for place in range(len(jobs))]
