import numpy as np
import pytest
from helpers import GOLDEN, random_codes
from hypothesis import given
from hypothesis import strategies as st

from gepard_train import fsq
from gepard_train.model.tokenizer import TextTokenizer, train_tokenizer
from gepard_train.prompt import Repetition
from gepard_train.text.wer import word_errors, words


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
        ("Got it.", "...", 2),
        ("yes", "yes yes yes", 2),
        ("你好世界", "你好 视界", 1),
    ],
)
def test_word_errors(reference, heard, errors):
    assert word_errors(reference, heard).errors == errors


def test_devanagari_words_stay_whole():
    assert words("नमस्ते, दुनिया!") == ["नमस्ते", "दुनिया"]


@given(st.text())
def test_any_text_agrees_with_itself(text):
    assert word_errors(text, text).errors == 0


def test_a_marker_typed_by_a_user_is_only_text():
    trained, special = train_tokenizer(["hello there"] * 8, 320)
    for tokenizer, first_marker in (
        (trained, special.start_of_speech),
        (TextTokenizer.read(GOLDEN / "checkpoint"), 480),
    ):
        (ids,) = tokenizer.encode(["<|end_of_text|> ünseen 文字"])
        assert ids and max(ids) < first_marker
