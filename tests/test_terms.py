"""Terms are judged by their sound, and mended by respelling."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, make_corpus, need, tokenised_row
from toy_speech import spoken, use_toy_judges

import gepard_train
from gepard_train.audio import pronunciation
from gepard_train.audio.pronunciation import Saying
from gepard_train.scoring import measures
from gepard_train.scoring.panel import Score, Scored
from gepard_train.stages import respell
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.text.sounds import Term
from gepard_train.text.terms import read_terms

SIOBHAN = Term("Siobhan", None, ("shivon", "chevonne", "she vaughn"))


@pytest.mark.parametrize(
    ("heard", "is_said"),
    [
        ("I spoke to Shevaughn about it", True),
        ("I spoke two shivawn a bout it", True),
        ("I spoke to see a ban about it", False),
        ("I spoke to Siobhan about it", False),  # The recordings do not sound like the spelling.
        ("I spoke to about it", False),
        ("Shivon spoke to Simon about it", False),
    ],
)
def test_without_enough_recordings_a_term_is_scored_by_what_is_heard_in_its_place(heard, is_said):
    assert (SIOBHAN.spelling_distance("I spoke to Siobhan about it.", heard, "en") <= 1) == is_said


def test_without_recordings_a_term_sounds_as_it_is_respelt_or_written():
    assert Term("Nguyen", "win").spelling_distance("Call Nguyen.", "call Wynn", "en") <= 1
    assert Term("Nguyen", "win").spelling_distance("Call Nguyen.", "call new guy in", "en") > 1
    assert Term("NanoCodec").spelling_distance("Use NanoCodec now.", "use nano kodek now", "en") <= 1


def test_a_term_may_be_respelt_as_in_a_lexicon():
    Path("terms.txt").write_text("Nguyen = win\nSiobhan\tshivawn\nE=mc2\n")
    assert read_terms("terms.txt", "terms") == {"Nguyen": "win", "Siobhan": "shivawn", "E=mc2": None}


def test_a_term_s_spelling_is_no_word_error():
    sample = Sample(Prompt("Ask Siobhan to call.", terms=(SIOBHAN,)), np.zeros((9, 32), np.uint8))
    scored = Scored(sample, Score("ask she vaughn to fall", 1, term_distances=[0.9]), 1)
    assert (measures.WER.of(scored), measures.MISSED_TERMS.of(scored)) == ((1, 4), (0, 1))


def test_respell_takes_what_was_heard_and_leaves_the_rest_for_training(toy, monkeypatch):
    use_toy_judges(monkeypatch)
    monkeypatch.setattr("gepard_train.scoring.terms.CHOOSING", ("one {}.", "{} two."))
    # The toy model can say "please" and "order", but has never learnt "ready".
    sounds = {"Zork": "please", "Quux": "ready", "order": "order"}
    rows = [
        tokenised_row(f"{first} {term}.", spoken([first, sound], 0), "s0")
        for term, sound in sounds.items()
        for first in ("yes", "no", "three")
    ]
    Path("terms.txt").write_text("\n".join(sounds))
    corpus = make_corpus(Path("corpus"), rows, **{"audio.min_seconds": 0})
    cli("respell", checkpoint=toy / "run", terms="terms.txt", corpus=corpus, out="respelt")
    assert Path("respelt/remaining.txt").read_text() == "Quux\n"
    assert Path("respelt/lexicon.txt").read_text() == "Zork\tplease\n"
    assert gepard_train.load("respelt/final").spoken("one Zork.") == "one please."


@pytest.mark.parametrize("seed", range(8))
def test_warping_finds_the_cheapest_path(seed):
    rng = np.random.default_rng(seed)
    costs, slack = rng.random((rng.integers(1, 9), rng.integers(4, 12))), rng.integers(3)

    @cache
    def total(row, column):
        if row < 0 or column < 0:
            return 0 if row < 0 and column < slack else np.inf
        cost = costs[row, column]
        return cost + min(total(row - 1, column - 1) + cost, total(row - 1, column), total(row, column - 1))

    rows, columns = costs.shape
    plain = min(total(rows - 1, columns - 1 - spare) for spare in range(slack + 1))
    assert pronunciation.warped_distance(costs, slack) == pytest.approx(plain / (rows + columns - slack))


def saying(sounds, frames=8):
    features = np.eye(26)[[ord(sound) - ord("a") for sound in sounds]].repeat(frames, 0)
    return Saying.within(features, 0, len(features), sounds)


def test_a_word_is_the_same_at_any_pace_and_one_odd_recording_decides_nothing():
    examples = [*(saying("niv", frames) for frames in range(6, 11)), saying("you")]
    assert pronunciation.distance(saying("niv", 14), examples) == 0
    assert all(pronunciation.distance(saying(other), examples) > 1 for other in ("yau", "lam", "abcdnivefg"))
    assert pronunciation.count_alike(examples) == 5 and pronunciation.can_judge(examples)
    assert not pronunciation.can_judge(examples[:2]) and not pronunciation.can_judge([*map(saying, ("ab", "cd", "ef"))])


@pytest.mark.parametrize(("tokens", "frames"), [([1], 3), ([1, 2], 5), ([1, 2, 2], 7), ([1, 4, 2, 2, 3], 9)])
def test_the_words_before_a_term_end_with_their_last_letter(tokens, frames):
    scores = 5.0 * np.eye(5)[[0, 1, 1, 0, 2, 0, 2, 0, 3, 0, 1, 2]]
    assert pronunciation.frames_taken(scores, tokens) == frames


@pytest.mark.full
def test_a_name_is_known_in_another_voice_and_sentence():
    need("piper")
    from gepard_train.audio.recogniser import Recogniser
    from gepard_train.demo.piper import UNSEEN_VOICE, PiperSpeaker

    finder, speaker, model = (
        pronunciation.WordFinder(Recogniser(pronunciation.MODEL)),
        PiperSpeaker(UNSEEN_VOICE),
        gepard_train.load("builtin"),
    )
    contexts = [("We met", "at the station."), ("I think", "has the keys."), ("This letter is from", ".")]
    examples = [finder.find(speaker.say(f"{before} Monica {after}"), before, after) for before, after in contexts]
    spoken = model.generate([f"I spoke to {name} about it." for name in ("Monica", "Michael", "Peter")], seed=0)
    distances = [pronunciation.distance(finder.find(one.audio, "I spoke to", "about it"), examples) for one in spoken]
    assert pronunciation.can_judge(examples) and [one <= 1 for one in distances] == [True, False, False], distances
    assert finder.find(np.zeros(9, np.float32), "I spoke to", "about it").features.size


@pytest.mark.parametrize(
    ("distances", "best"),
    [
        ({"Zork": [0.9] * 6, "sork": [0.5] * 8}, "Zork"),
        ({"zawk": [0.9] * 6, "sork": [0.5] * 8}, "zawk"),  # The user's own.
        ({"sork": [0.9] * 8, "zorg": [0.7] * 8}, "zorg"),
        ({"zorg": [1.1] * 8, "zoorg": [0.7] * 8}, "zoorg"),
        ({"Zork": [0.9] * 2, "sork": [0.9] * 4}, "sork"),
        ({"Zork": [0.9] * 2, "sork": [0.9] * 3}, "Zork"),
    ],
)
def test_the_nearest_respelling_is_kept_if_it_clearly_helps(distances, best):
    def hear(spellings, sentences):
        return [(distances.get(one, []) + [2] * 8)[:sentences] for one in spellings]

    term = Term("Zork", "zawk", ("a", "b", "c", "sork", "d", "zorg", ""), [saying("zork")])
    assert respell.best_spelling(term, hear).text == best
