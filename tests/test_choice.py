"""The one rule that says which model is better."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gepard_train.scoring.choice import Goal, Heard, best, harms, verdict
from gepard_train.training.history import History

VOICE = Goal(other_speakers=0.6, own_recordings=0.9, own_rate=15)


def heard(step, wer, similarity=0.7, rate=15, run_on=0.0, spread=0.05):
    """On 48 texts, whose WER is that far from its mean by turns."""
    swings = np.random.default_rng(step).permutation([spread, -spread] * 24)
    values = {"wer": wer + swings, "similarity": similarity + swings / 10, "speaking_rate": rate + swings}
    by_text = {name: [[value, 1] for value in own] for name, own in values.items()}
    by_text["run_on"] = [[number < 48 * run_on, 1] for number in range(48)]
    return Heard(step, wer, similarity, rate, run_on, by_text=by_text)


def winner(*figures, goal=VOICE):
    start, *candidates = (heard(step, *one) for step, one in enumerate(figures))
    return best(candidates, start, goal).step


def test_the_closest_voice_wins_among_those_that_do_no_harm():
    assert winner((0.1, 0.7), (0.05, 0.75), (0.09, 0.8), (0.2, 0.9), (0.05, 0.9, 15, 0.3), (0.05, 0.9, 19)) == 2


def test_the_start_wins_when_all_do_harm():
    assert winner((0.1, 0.7), (0.2, 0.9), (0.1, 0.6), (0.05, 0.8, 11)) == 0


def test_a_start_that_cannot_say_the_texts_sets_no_pace():
    assert winner((1.0, 0.7, 40), (0.1, 0.7, 15), goal=Goal()) == 1
    assert winner((0.1, 0.7, 40), (0.1, 0.7, 15), goal=Goal()) == 0


def test_the_margin_follows_the_judges_spread():
    for spread, is_harm in ((0.02, True), (0.2, False)):
        assert bool(harms(heard(1, 0.22, spread=spread), heard(0, 0.2, spread=spread), VOICE)) == is_harm
    assert not harms(heard(1, 0.25), heard(0, 0.2), Goal(margin=0.06))


def test_one_that_is_surely_no_harder_beats_one_that_only_may_be():
    assert winner((0.1, 0.7), (0.1, 0.8), (0.104, 0.85)) == 1


def test_a_judge_at_its_ceiling_does_not_prefer_cloning_but_still_tells_garbage():
    wavlm = Goal(other_speakers=0.66, own_recordings=0.95)
    assert winner((0.1, 0.98), (0.1, 0.95), goal=wavlm) == 1 and winner((0.1, 0.98), (0.1, 0.85), goal=wavlm) == 0
    assert winner((0.1, 0.98), (0.1, 0.99), (0.05, 0.95), goal=wavlm) == 2


def test_a_job_that_must_gain_keeps_the_start_on_a_tie():
    words = Goal(aims=["wer"], must_gain=True)
    assert winner((0.1,), (0.099,), goal=words) == 0 and winner((0.1,), (0.099,), (0.05,), goal=words) == 2


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ((0.1, 0.8), "better than the start: speaker similarity went from 0.700 to 0.800"),
        ((0.2, 0.8), "worse than the start: WER went from 10.0% to 20.0%"),
        ((0.1, 0.6), "worse than the start: speaker similarity went from 0.700 to 0.600"),
        ((0.1, 0.7), "not clearly different"),
    ],
)
def test_the_verdict_says_what_changed(figures, words):
    assert verdict(heard(1, *figures), heard(0, 0.1), VOICE)[1].startswith(words)


@given(st.lists(st.tuples(st.floats(0.05, 1), st.floats(0, 1), st.floats(5, 25)), min_size=2, max_size=4))
def test_the_winner_never_does_harm(figures):
    start, *candidates = (Heard(step, *one) for step, one in enumerate(figures))
    chosen = best(candidates, start, VOICE)
    assert chosen.wer <= start.wer + 0.02 + 1e-9 and min(chosen.similarity, 0.9) >= min(start.similarity, 0.9) - 0.021
    assert chosen is not start or all(harms(one, start, VOICE) for one in candidates)


def test_a_run_gives_up_only_if_it_is_not_mending_and_pretraining_keeps_up_with_its_own_best():
    def history(*figures, **named):
        return History(steps=[Heard(step, *one) for step, one in enumerate(figures)], **named)

    assert history((0.2,), (0.3,), (0.3,), (0.4,)).keeps_getting_worse(3)
    assert not history((0.2,), (0.5,), (0.4,), (0.3,)).keeps_getting_worse(3)
    assert history((1, 0.3), (0.7, 0.9), (0.2, 0.8), from_nothing=True).most_promising([1, 2]).step == 2
