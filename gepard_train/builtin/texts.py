"""Texts for the synthetic corpus: English words in random order, punctuated as sentences.

The model reads phonemes, so it needs every sound in many contexts, and no grammar. With random words it also cannot
guess what comes next, and has to learn to read its prompt.
"""

from functools import cache

import numpy as np

from gepard_train import hub

# BERT's vocabulary has no word with an apostrophe in it.
CONTRACTIONS = (  # noqa: SIM905
    "I'm I'll I've I'd you're you'll you've you'd he's he'll he'd she's she'll she'd it's it'll we're we'll we've we'd "
    "they're they'll they've they'd that's there's here's what's who's where's how's let's don't doesn't didn't isn't "
    "aren't wasn't weren't can't couldn't won't wouldn't shouldn't haven't hasn't hadn't mustn't o'clock"
).split()  # fmt: skip
_WORDS_IN_A_SENTENCE = (1, 2, 3, 4, 5, 6, 6, 7, 7, 8, 8, 9, 9, 10, 10, 11, 12, 13, 14, 16, 18)
_SENTENCES_IN_A_TEXT = (1, 1, 1, 1, 1, 1, 1, 2, 2, 3)
_ENDINGS = ".......??!"
_MOST_WORDS = 24
_COMMA_SHARE = 0.06
_CONTRACTION_SHARE = 0.02


@cache
def common_words() -> list[str]:
    """About 22,000 words, the commonest first. BERT's vocabulary lists them so, after its single letters."""
    tokens = hub.download_file("google-bert/bert-base-uncased", "vocab.txt").read_text(encoding="utf-8").split()
    return ["a", "I", *(token for token in tokens if len(token) > 1 and token.isascii() and token.isalpha())]


@cache
def _word_shares() -> np.ndarray:
    """Zipf's law, which gives unstressed little words about the share that they have in real sentences."""
    weights = 1 / (np.arange(len(common_words())) + 4.0)
    return weights / weights.sum()


def _sentence(length: int, rng: np.random.Generator) -> str:
    words = [common_words()[number] for number in rng.choice(len(common_words()), length, p=_word_shares())]
    words = [str(rng.choice(CONTRACTIONS)) if rng.random() < _CONTRACTION_SHARE else word for word in words]
    body = "".join(word + (", " if rng.random() < _COMMA_SHARE else " ") for word in words[:-1]) + words[-1]
    return body[0].upper() + body[1:] + _ENDINGS[rng.integers(len(_ENDINGS))]


def random_text(rng: np.random.Generator) -> str:
    """Three texts in ten have several sentences, so that the stop head does not learn to stop at the first pause."""
    lengths = rng.choice(_WORDS_IN_A_SENTENCE, rng.choice(_SENTENCES_IN_A_TEXT))
    while lengths.sum() > _MOST_WORDS:
        lengths = (lengths + 1) // 2
    return " ".join(_sentence(length, rng) for length in lengths)
