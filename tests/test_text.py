import numpy as np
import pytest
from helpers import GOLDEN, random_codes
from hypothesis import given
from hypothesis import strategies as st

from gepard_train import fsq
from gepard_train.model.tokenizer import TextTokenizer, train_tokenizer
from gepard_train.prompt import Repetition
from gepard_train.text.spoken_words import words
from gepard_train.text.wer import character_errors, errors_by_kind, standard_word_errors, word_errors


@given(st.integers(0, 2**32), st.integers(1, 50))
def test_packing_codes_loses_nothing(seed, frames):
    codes = random_codes(np.random.default_rng(seed), frames)
    assert fsq.pack(codes).max() < 2_016
    assert np.array_equal(fsq.unfold(fsq.pack(codes)), codes)


@pytest.mark.parametrize(("tokens", "copies"), [(0, 1), (1, 8), (3, 6), (8, 2), (12, 2), (13, 1)])
def test_repetition(tokens, copies):
    assert Repetition(enabled=True).copies(tokens) == copies
    assert Repetition().copies(tokens) == 1


@pytest.mark.parametrize(
    ("reference", "heard", "errors"),
    [
        ("Press seven.", "press 7", 0),
        ("four seven two", "4-7-2", 0),
        ("four hundred and seventy two", "472", 0),
        ("zero zero seven", "007", 0),
        ("twenty one", "21", 0),
        ("one thousand two hundred six", "1,206", 0),
        ("nineteen sixty three", "1963", 0),
        ("one and two", "1 and 2", 0),
        ("It’s OK", "its okay!", 0),
        ("the third of May, the twenty-first", "the 3rd of May the 21st", 0),
        ("twenty five dollars or eight percent", "$25 or 8%", 0),
        ("٧ أَيَّام", "7 أيام", 0),
        ("four seven two", "482", 1),
        ("twenty", "two", 1),
        ("Call 555-0132.", "call five five five zero one three two", 0),
        ("Your code is 4821.", "your code is four eight two one", 0),
        ("Due 3/14, at -5°C.", "Due March 14th at minus five degrees Celsius", 0),
        ("1000 or 105", "1,000 or 105", 0),
        ("12 or one two", "12 or 1 2", 0),
        ("100 dollars", "1-0-0 dollars", 3),
        ("Got it.", "...", 2),
        ("yes", "yes yes yes", 2),
        ("你好世界", "你好 视界", 1),
    ],
)
def test_word_errors(reference, heard, errors):
    assert word_errors(reference, heard).errors == errors


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("en", "It cost $2 million.", "It cost two million dollars."),
        ("en", "A hundred people came.", "100 people came."),
        ("en", "She moved to the U.S.A.", "She moved to the USA."),
        ("en", "What colour is the theatre?", "What color is the theater?"),
        ("en", "Alright, we can go.", "All right, we can go."),
        ("en", "I am ready, and it is late, so we cannot.", "I'm ready and it's late so we can't"),
        ("en", "That was close <laugh>", "That was close."),
        ("en", "[sigh] Not again.", "Not again."),
        ("en", "It is £4.50, Mr. Lee.", "it is four pounds and fifty pence mister lee"),
        ("en-GB", "Some 1.5 billion at 3 p.m.", "some 1,500,000,000 at three pm"),
        ("es", "Dos gatos duermen.", "2 gatos duermen."),
        ("pt-BR", "São vinte e três, ou 5%.", "São 23, ou cinco por cento."),
        ("nl", "Het zijn er eenentwintig.", "Het zijn er 21."),
        ("zh", "一共二十三个", "一共23个"),
    ],
)
def test_two_spellings_of_the_same_speech_are_no_error(language, first, second):
    assert word_errors(first, second, language).errors == word_errors(second, first, language).errors == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Take 15 of them.", "Take 50 of them."),
        ("I can go now.", "I can't go now."),
        ("It cost $2 million.", "It cost two billion dollars."),
        ("Call me (after six).", "Call me."),
        ("Hmm.", ""),
        ("Agent 007.", "Agent seven."),
        ("It is 100 dollars.", "It is one zero zero dollars."),
        ("It is a hundred dollars.", "It is 1, 0, 0 dollars."),
        ("It is $12.50.", "It is one two dollars and five zero cents."),
        ("It is -5 degrees.", "It is 5 degrees."),
    ],
)
def test_other_speech_is_an_error(first, second):
    assert word_errors(first, second).errors > 0


def test_every_judge_sees_an_amount_said_digit_by_digit():
    assert errors_by_kind("100 dollars", "one zero zero dollars") == ((0, 1), (3, 3))
    assert character_errors("100 dollars", "one zero zero dollars").errors == 3
    assert word_errors("Son 100 pesos.", "Son uno cero cero pesos.", "es").errors == 3


def test_the_standard_rate_is_whispers_own():
    assert standard_word_errors("Um, it's twenty five dollars (or so).", "It is $25.") == (0, 3)
    assert standard_word_errors("Dos gatos.", "2 gatos", "es") == (1, 2)


def test_devanagari_words_stay_whole():
    assert words("नमस्ते, दुनिया!") == ["नमस्ते", "दुनिया"]


@given(
    st.text() | st.lists(st.sampled_from(["one", "hundred", "point", "$", "9", ".", "a", "million"])).map(" ".join),
    st.sampled_from(["en", "es", "zh", "ar", "ky"]),
)
def test_any_text_agrees_with_itself(text, language):
    assert word_errors(text, text, language).errors == standard_word_errors(text, text, language).errors == 0


def test_a_marker_typed_by_a_user_is_only_text():
    trained, special = train_tokenizer(["hello there"] * 8, 320)
    for tokenizer, first_marker in (
        (trained, special.start_of_speech),
        (TextTokenizer.read(GOLDEN / "checkpoint"), 480),
    ):
        (ids,) = tokenizer.encode(["<|end_of_text|> ünseen 文字"])
        assert ids and max(ids) < first_marker
