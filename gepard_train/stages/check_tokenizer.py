"""A stage of the new-language recipe: can the checkpoint's tokenizer spell the corpus?"""

import numpy as np

from gepard_train import console
from gepard_train.corpus.store import Corpus
from gepard_train.errors import require, some
from gepard_train.fsq import FRAME_RATE
from gepard_train.model.sources import find_checkpoint
from gepard_train.settings import Settings
from gepard_train.stages.result import Result

_ROWS = 2_000
_PUBLISHED_TOKENS_A_SECOND = 3.65


class Config(Settings):
    checkpoint: str
    corpus: str


def run(config: Config) -> Result:
    from gepard_train.model.tokenizer import TextTokenizer

    corpus, tokenizer = Corpus(config.corpus), TextTokenizer.read(find_checkpoint(config.checkpoint).folder)
    for number, source in enumerate(corpus.sources):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(corpus.index["source"] == number))[:_ROWS]
        if not len(rows):
            continue
        texts = [corpus.value(row, "text") for row in rows]
        encoded = tokenizer.encode(texts)
        letters = sorted(filter(str.isalnum, set("".join(texts))))
        # A tokenizer of phonemes gives sounds back and not letters, so each letter only has to leave some trace.
        traces = map(tokenizer.decode, tokenizer.encode(letters))
        lost = sorted(
            {c.casefold() for c, trace in zip(letters, traces, strict=True) if not any(map(str.isalnum, trace))}
        )
        require(
            not lost,
            f"The tokenizer of {config.checkpoint} cannot spell the letters {some(lost, 10)} of the source "
            f"'{source['name']}'. Transliterate the texts, or pretrain a model with a tokenizer that can.",
        )
        tokens = sum(map(len, encoded))
        rate = tokens / (corpus.index["frames"][rows].sum() / FRAME_RATE)
        console.result(
            f"{source['name']}: {sum(map(len, texts)) / tokens:.1f} characters a token, {rate:.1f} tokens a second."
        )
        if rate > 3 * _PUBLISHED_TOKENS_A_SECOND:
            console.say(
                f"That is far above the {_PUBLISHED_TOKENS_A_SECOND} of the published corpus: its words fall apart "
                "into letters or bytes. Expect it to need more audio and more epochs."
            )
    return Result(None)
