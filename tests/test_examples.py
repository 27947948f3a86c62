from dataclasses import replace

import numpy as np
import pytest
from helpers import GOLDEN, make_corpus, random_codes, tokenised_row

from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.examples import Emphasis, Examples
from gepard_train.corpus.store import Corpus
from gepard_train.model.config import read_config
from gepard_train.model.tokenizer import TextTokenizer
from gepard_train.prompt import Repetition

CLIPS = [("long", 500), ("long", 400), ("long", 20), ("brief", 10), ("brief", 12), ("brief", 14)]
CLIPS += [("rare", 90), ("rare", 90), (None, 90), (None, 90), (None, 90)]
CONFIG, TOKENIZER = read_config(GOLDEN / "checkpoint"), TextTokenizer.read(GOLDEN / "checkpoint")


@pytest.fixture
def clips(tmp_path):
    rng = np.random.default_rng(0)
    texts = ["Yes."] + ["Your order is on its way and should arrive before noon on Friday."] * 10
    rows = [tokenised_row(text, random_codes(rng, n), who) for text, (who, n) in zip(texts, CLIPS, strict=True)]
    return Corpus(make_corpus(tmp_path / "corpus", rows))


def draws(clips, row, count=400, model=CONFIG, training=True, **keys):
    return Examples(clips, model, TOKENIZER, ExampleConfig(**keys)).make(
        [row] * count, [[n] for n in range(count)], training
    )


def test_a_reference_is_a_crop_of_another_long_clip_of_the_speaker(clips):
    references = [example.reference for example in draws(clips, 0)]
    given = [reference for reference in references if reference is not None]
    assert 0.09 < 1 - len(given) / len(references) < 0.21
    assert all(reference.tobytes() in clips.codes(1).tobytes() for reference in given)
    assert 65 <= min(map(len, given)) < 80 and 300 < max(map(len, given)) <= 323


def test_without_a_long_clip_a_short_one_is_used_whole(clips):
    assert {len(example.reference) for example in draws(clips, 3, null_share=0)} == {12, 14}


@pytest.mark.parametrize("row", [6, 8])
def test_rare_and_unknown_speakers_get_the_null_prefix(clips, row):
    assert all(example.reference is None for example in draws(clips, row, 20))


def test_a_quarter_of_short_rows_stay_unrepeated_in_training_only(clips):
    lengths = [len(example.row.prompt) for example in draws(clips, 0)]
    assert set(lengths) == {6, 31} and 0.18 < lengths.count(6) / len(lengths) < 0.32
    assert {len(example.row.prompt) for example in draws(clips, 0, 30, training=False)} == {31}
    assert {len(example.row.prompt) for example in draws(clips, 0, 30, replace(CONFIG, repetition=Repetition()))} == {6}


def test_jitter_moves_inputs_by_one_level_and_leaves_targets(clips):
    (example,) = draws(clips, 0, 1, code_jitter=0.2)
    moves = np.abs(example.row.codes.astype(int) - example.targets)
    assert np.array_equal(example.targets, clips.codes(0)) and moves.max() == 1 and 0.14 < moves.mean() < 0.2


def test_short_rows_are_favoured_only_on_request(clips):
    assert Examples(clips, CONFIG, TOKENIZER, ExampleConfig()).weights() is None
    assert Examples(clips, CONFIG, TOKENIZER, ExampleConfig(favour_short=True)).weights() == pytest.approx(
        [1] + [0.55] * 10
    )


def test_a_named_speaker_mostly_trains_with_the_reference_that_will_be_served(clips):
    served = clips.codes(0)[:7]
    examples = Examples(
        clips, CONFIG, TOKENIZER, ExampleConfig(null_share=0), emphasis=Emphasis(speakers={"long": served})
    )
    seeds = [[number] for number in range(400)]
    own, other = ([one.reference is served for one in examples.make([row] * 400, seeds, True)] for row in (1, 3))
    assert 0.68 < np.mean(own) < 0.82 and not any(other)


@pytest.mark.parametrize(("tagged", "draws"), [([2], 4), ([2, 5], 2.25), (range(6), 1)])
def test_tagged_clips_are_drawn_until_they_are_a_third(clips, tagged, draws):
    weights = Examples(clips, CONFIG, TOKENIZER, ExampleConfig(), emphasis=Emphasis(tagged_rows=tagged)).weights()
    assert weights == pytest.approx([draws if row in tagged else 1 for row in range(11)])
