from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gepard_train.corpus.examples import favouring_short, source_weights
from gepard_train.corpus.sampler import Sampler, divide

speaker_lists = st.lists(st.integers(-1, 9), min_size=1, max_size=200).map(np.array)
seeds = st.integers(0, 2**31)


def epoch(sampler, number):
    return [sampler.batch(number * sampler.steps_per_epoch + step) for step in range(sampler.steps_per_epoch)]


@given(speaker_lists, st.integers(1, 40), seeds, st.integers(0, 3))
def test_an_epoch_visits_every_clip_once_in_even_steps(speakers, size, seed, number):
    batches = epoch(Sampler(len(speakers), size, seed, speakers), number)
    assert sorted(np.concatenate(batches)) == list(range(len(speakers)))
    assert max(map(len, batches)) <= min(size, min(map(len, batches)) + 1)


@given(speaker_lists, seeds, st.lists(st.integers(0, 100), min_size=1, max_size=6))
def test_a_batch_depends_only_on_the_seed_and_the_step(speakers, seed, steps):
    used = Sampler(len(speakers), 7, seed, speakers)
    for step in steps:
        assert np.array_equal(used.batch(step), Sampler(len(speakers), 7, seed, speakers).batch(step))


@given(st.lists(st.floats(0.3, 4), min_size=5, max_size=100).map(np.array), seeds)
def test_a_weight_is_the_number_of_visits(weights, seed):
    sampler = Sampler(len(weights), 9, seed, np.zeros(len(weights), int), weights)
    visits = np.bincount(np.concatenate(epoch(sampler, 1)), minlength=len(weights))
    assert visits.sum() == round(weights.sum())
    assert (np.abs(visits - weights * visits.sum() / weights.sum()) < 1.0001).all()


def test_epochs_differ_and_steps_hold_positives():
    speakers = np.repeat(np.arange(2_000), 6)
    sampler = Sampler(len(speakers), 48, 0, speakers)
    assert not np.array_equal(sampler.batch(0), sampler.batch(sampler.steps_per_epoch))
    assert min(Counter(speakers[sampler.batch(5)].tolist()).values()) >= 3


@given(st.lists(st.integers(1, 900), max_size=80), st.integers(64, 2_000), st.integers(1, 8))
def test_passes_hold_every_item_within_the_budget(costs, budget, ranks):
    divided = divide(costs, budget, ranks)
    passes = [members for rank in divided for members in rank]
    assert len(divided) == ranks and len({len(rank) for rank in divided}) == 1
    assert sorted(item for members in passes for item in members) == list(range(len(costs)))
    assert all(len(members) == 1 or sum(costs[item] for item in members) <= budget for members in passes)


def test_ranks_get_even_work():
    costs = np.random.default_rng(0).lognormal(np.log(160), 0.59, 512).astype(int).tolist()
    loads = [sum(costs[item] for members in rank for item in members) for rank in divide(costs, 8_192, 4)]
    assert max(loads) / min(loads) < 1.02


def test_shares_and_short_rows():
    sources = np.array([0] * 10 + [1] * 1_000)
    assert source_weights(sources, [None, None]) is None
    replay = source_weights(sources, [None, 0.5])
    assert (replay[:10] == 1).all() and replay[10:].sum() == pytest.approx(10)
    assert source_weights(sources, [0.25, 0.75])[:10].sum() == pytest.approx(1_010 / 4)
    favoured = favouring_short(sources == 0, None)
    assert (favoured[:10] == 1).all() and favoured[10:].sum() == pytest.approx(505)
