"""The phoneme tokenizer, its dictionary, and the alignment loss."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from helpers import MICRO, WORDS, cli, metrics, refusal
from hypothesis import given
from hypothesis import strategies as st
from toy_speech import SOUNDS

import gepard_train
from gepard_train.corpus.pronunciations import read_dictionary
from gepard_train.methods.guided_attention import Aligner, best_path
from gepard_train.model.phonemes import phoneme_tokenizer
from gepard_train.model.tokenizer import with_markers

DICTIONARY = {"box": "B AA K S", "knot": "N AA T", "not": "N AA T", "note": "N OW T", "it's": "IH T S", "2": "T UW"}


def said(tokenizer, text):
    return tokenizer.decode(tokenizer.encode(text).ids).replace("/", " ").split()


@given(st.dictionaries(st.text("abc'", min_size=1, max_size=6).filter(lambda w: "''" not in w and w.strip("'") == w),
                       st.lists(st.sampled_from("PQRS"), min_size=1, max_size=7).map(tuple), min_size=1))  # fmt: skip
def test_every_word_of_any_dictionary_gets_its_own_phonemes(dictionary):
    spoken = said(phoneme_tokenizer(dictionary), " ".join(dictionary))
    assert spoken == [phoneme for sound in dictionary.values() for phoneme in sound]


def test_case_quotes_and_unknown_words():
    tokenizer = phoneme_tokenizer({word: tuple(sound.split()) for word, sound in DICTIONARY.items()})
    assert said(tokenizer, "\u201cIT\u2019S\u201d  nót2") == "IH T S N AA T T UW".split()  # noqa: SIM905
    assert said(tokenizer, "bot") == ["B", "AA", "T"]
    assert tokenizer.encode("not; box?!").ids == tokenizer.encode("Knot, box?").ids


def test_a_silent_letter_is_readable_and_an_unknown_one_is_not():
    tokenizer, _ = with_markers(phoneme_tokenizer({"no": ("N", "OW"), "noh": ("N", "OW"), "oh": ("OW",)}))
    assert tokenizer.encode(["h"]) == [[]]
    tokenizer.check_readable("Oh, no.")
    with pytest.raises(gepard_train.GepardError, match="cannot read 'z', in"):
        tokenizer.check_readable("Oh, zoo.")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dictionaries_as_cmudict_and_the_aligner_write_them(encoding):
    lines = [";;; comment", "BOX  B AA K S", "box(2) B AO K S", "", "not\t0.99\t0.1\tN AA T # short", "a.m. EY EH M"]
    Path("words.dict").write_bytes("\r\n".join(lines).encode(encoding))
    assert read_dictionary(Path("words.dict")) == {"box": ("B", "AA", "K", "S"), "not": ("N", "AA", "T")}


def test_a_bad_dictionary_is_refused_before_training(corpus):
    keys = MICRO | {"model.pronunciations": "words.dict", "corpus": corpus, "out": "run"}
    assert "words.dict does not exist" in refusal("pretrain", keys)
    Path("words.dict").write_text("box B AA K S\nknot\n")
    assert "words.dict, line 2" in refusal("pretrain", keys) and not Path("run").exists()


@given(st.integers(1, 6), st.integers(1, 5), st.integers(0, 99))
def test_viterbi_finds_what_trying_every_path_finds(frames, tokens, seed):
    scores = np.random.default_rng(seed).normal(0, 3, (frames, tokens))
    moves = [move for move in product((0, 1, 2), repeat=frames - 1) if sum(move) == tokens - 1]
    totals = {move: scores[range(frames), np.cumsum((0, *move))].sum() - 4 * move.count(2) for move in moves}
    found = best_path(scores)
    assert tuple(np.diff(found)) == max(totals, key=totals.get) if moves else found is None


def test_the_aligner_finds_where_each_token_is_said():
    rng = np.random.default_rng(0)
    texts = [rng.permutation(10)[:6] for _ in range(200)]
    paths = [np.repeat(np.arange(6), rng.integers(1, 6, 6)) for _ in texts]
    clips = [SOUNDS[text[path]] for text, path in zip(texts, paths, strict=True)]
    aligner = Aligner(texts, clips, 10)
    assert (
        np.mean([np.array_equal(aligner.align(*one[:2]), one[2]) for one in zip(texts, clips, paths, strict=True)])
        > 0.9
    )


def test_a_model_trains_on_phonemes_and_learns_where_to_look(corpus):
    Path("words.dict").write_text("\n".join(f"{word} {' '.join(word[:3].upper())}" for word in WORDS))
    keys = {"model.pronunciations": "words.dict", "loss.alignment_weight": 4, "trainer.learning_rate": 0.01}
    cli("pretrain", MICRO | keys | {"trainer.steps": 60}, corpus=corpus, out="run")
    losses = [line["validation_alignment_loss"] for line in metrics(Path("run")) if "validation_loss" in line]
    tokenizer = gepard_train.load("run").model.tokenizer
    assert losses[-1] < 0.7 * losses[0] and tokenizer.decode(tokenizer.encode(["Hold"])[0]).strip() == "/H/O/L"
    cli("verify", checkpoint="run")
