"""Cutting long clips in their pauses, for a fine-tune."""

from pathlib import Path

import numpy as np
from helpers import WORDS, make_corpus, random_codes, tokenised_row, vowel
from hypothesis import given
from hypothesis import strategies as st

from gepard_train import fsq
from gepard_train.corpus import phrases
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.examples import Emphasis, Examples
from gepard_train.corpus.store import Corpus
from gepard_train.model.loading import load_model
from gepard_train.model.sources import find_checkpoint

TEXT = 'When we came home, "Nobody was there." So we waited <laugh> for hours.'


def test_a_pause_is_placed_among_the_user_s_words_though_some_are_misheard():
    places = phrases.places_in(TEXT, ["WHEN WE CAME HOM", "NO BODY WAS THEIR", "SO WE WEIGHTED FOR OURS"], "en")
    assert [TEXT[place:][:7] for place in places] == ['"Nobody', "So we w"]


def test_no_cut_is_made_in_doubt():
    assert phrases.places_in(TEXT, ["a quite different sentence", "was read out here"], "en") == [None]
    assert phrases.places_in(TEXT, ["when we came home nobody", "", "there so we waited for hours"], "en") == [None] * 2
    # The "a" was not heard, and may lie on either side.
    assert phrases.places_in("we waited for a long time", ["we waited for", "long time"], "en") == [None]


def test_the_cut_lies_in_the_silence():
    audio = np.concatenate([vowel(0, 2), np.zeros(fsq.SAMPLE_RATE, np.float32), vowel(1, 2)])
    (cut,) = phrases.cuts_of("hold please order ready", audio, lambda _: ["hold please", "order ready"], "en")
    assert cut.character == 12 and 2 <= cut.end / fsq.FRAME_RATE <= cut.start / fsq.FRAME_RATE <= 3


@given(st.sets(st.integers(1, 39), max_size=6))
def test_pieces_are_runs_of_whole_phrases(places):
    cuts = tuple(phrases.Cut(place, 10 * place - 1, 10 * place + 1) for place in sorted(places))
    pieces, chances = phrases.pieces(cuts, 400)
    assert phrases.Piece(slice(0, None), slice(0, 400)) in pieces and np.isclose(chances.sum(), 1)
    for text, frames in pieces:
        assert frames.start == (10 * text.start + 1 if text.start else 0)
        assert frames.stop == (10 * text.stop - 1 if text.stop else 400) >= frames.start + 32
    assert phrases.draws_to_cover(cuts, 400) >= 1


def test_an_example_has_the_words_and_the_frames_of_one_piece(pretrained):
    codes = random_codes(np.random.default_rng(0), 160)
    corpus = Corpus(make_corpus(Path("corpus"), [tokenised_row(" ".join(WORDS[:4]), codes)]))
    phrases.write_cuts(Path(), corpus, {0: (phrases.Cut(4, 40, 40), phrases.Cut(8, 80, 80), phrases.Cut(14, 120, 120))})
    model = load_model(find_checkpoint(pretrained))
    examples = Examples(
        corpus, model.config, model.tokenizer, ExampleConfig(), emphasis=Emphasis(phrases.read_cuts(Path(), corpus))
    )
    rows, seeds = np.zeros(60, int), [[seed] for seed in range(60)]
    made, known = examples.make(rows.tolist(), seeds, training=True), examples.token_ids(0, 1)
    for example in made:
        words = model.tokenizer.decode(example.row.prompt[1:-2]).split()
        assert np.array_equal(example.targets, codes[40 * WORDS.index(words[0]) :][: 40 * len(words)])
        assert known >= set(example.row.prompt[1:-2])
    lengths = [len(example.targets) for example in made]
    assert examples.lengths(rows, seeds, training=True).tolist() == lengths and {40, 80, 120} <= set(lengths)
    assert len(examples.make([0], [[0]], training=False)[0].targets) == 160 and examples.weights()[0] > 2
