"""Which items make up a step, and how a step is divided. Both depend on the seed and the step alone."""

import heapq
from collections.abc import Sequence

import numpy as np

CLIPS_PER_SPEAKER = 3


class Sampler:
    """An epoch visits each item once or, with weights, floor(weight) or ceil(weight) times.

    A speaker's items come in runs of three, so that the contrastive loss finds positives in every step.
    """

    def __init__(
        self,
        count: int,
        batch_size: int,
        seed: int,
        speakers: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self._count, self._seed, self._speakers, self._weights = count, seed, speakers, weights
        self.epoch_size = count if weights is None else max(round(float(weights.sum(dtype=np.float64))), 1)
        self.steps_per_epoch = -(-self.epoch_size // batch_size)
        self._epoch, self._order = -1, np.zeros(0, np.int32)

    def batch(self, step: int) -> np.ndarray:
        """For a step counted from 0. An epoch's steps differ by at most one item, so none is a runt."""
        epoch, within = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._order = self._order[:0].copy()  # Two orders of a large corpus need not be held at once.
            self._epoch, self._order = epoch, self._shuffled(np.random.default_rng([self._seed, epoch]))
        start, end = (self.epoch_size * edge // self.steps_per_epoch for edge in (within, within + 1))
        return self._order[start:end]

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        items = np.arange(self._count, dtype=np.int32)
        rng.shuffle(items)
        if self._weights is not None:
            # Systematic sampling: each item gets its expected share, and every epoch has the same size.
            edges = np.cumsum(self._weights[items], dtype=np.float64)
            edges *= self.epoch_size / edges[-1]
            edges[-1] = self.epoch_size
            edges += rng.random() * 0.999
            items = np.repeat(items, np.ediff1d(edges.astype(np.int32), to_begin=np.int32(edges[0])))
            del edges
            rng.shuffle(items)
        return items if self._speakers is None else _in_runs(items, self._speakers, rng)


def _in_runs(items: np.ndarray, speakers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    items = items[np.argsort(speakers[items], kind="stable")]
    ordered = speakers[items]
    place = np.arange(len(items), dtype=np.int32)
    first_of_speaker = np.maximum.accumulate(place * np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    starts = np.flatnonzero(((place - first_of_speaker) % CLIPS_PER_SPEAKER == 0) | (ordered < 0)).astype(np.int32)
    del ordered, first_of_speaker
    sizes = np.diff(starts, append=np.int32(len(items)))
    shuffle = rng.permutation(len(starts))
    starts, sizes = starts[shuffle], sizes[shuffle]
    place += np.repeat(starts - (np.cumsum(sizes, dtype=np.int32) - sizes), sizes)
    return items[place]


def _balanced(costs: Sequence[int], bins: int) -> list[list[int]]:
    """The dearest item first, always into the lightest bin."""
    contents: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0, number) for number in range(bins)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, number = loads[0]
        contents[number].append(item)
        heapq.heapreplace(loads, (load + costs[item], number))
    return contents


def divide(costs: Sequence[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """[rank][pass] lists of items. A pass stays within the budget unless it is a single item.

    Sharded ranks communicate in every pass, so all get the same number of passes, even if some are empty.
    """
    passes = max(-(-sum(min(cost, budget) for cost in costs) // (budget * ranks)), 1)
    while True:
        bins = _balanced(costs, passes * ranks)
        if all(len(items) <= 1 or sum(costs[item] for item in items) <= budget for items in bins):
            return [bins[rank::ranks] for rank in range(ranks)]
        passes += 1
