"""What a fine-tune adds to its model's tokenizer: the corpus's tags and, to one that reads phonemes, its language."""

from collections import Counter
from itertools import islice
from pathlib import Path

from gepard_train import console
from gepard_train.corpus import pronunciations
from gepard_train.corpus.store import Corpus
from gepard_train.errors import require, some
from gepard_train.methods.config import FinetuneConfig
from gepard_train.model.added_tokens import add_tokens, has_token, reads_phonemes
from gepard_train.model.gepard import Gepard
from gepard_train.model.phonemes import Sound
from gepard_train.model.sources import Source
from gepard_train.prompt import tagged
from gepard_train.text.markup import sound_tags
from gepard_train.text.normalising import training_text

_MOST_TEXTS = 200_000
_TEXTS_TO_CHECK = 500
# A stray sign in a few transcripts does no harm.
_MOST_UNREADABLE_SHARE = 0.05


def _dictionary(config: FinetuneConfig, texts: list[str], language: str) -> dict[str, Sound]:
    if config.pronunciations not in ("auto", "letters"):
        return pronunciations.read_dictionary(Path(config.pronunciations).expanduser(), "pronunciations")
    words = pronunciations.words_of(texts)
    if config.pronunciations == "auto":
        if found := pronunciations.from_espeak(words, language):
            return found
        console.say(f"eSpeak NG has no pronunciations of '{language}', so each letter is taken for a sound.")
    return pronunciations.spelt_out(words)


def _check_readable(model: Gepard, texts: list[str], language: str | None) -> None:
    lost = [model.tokenizer.lost_signs(text, language) for text in texts[:: len(texts) // _TEXTS_TO_CHECK + 1]]
    letters = [own for signs in lost if (own := [sign for sign in signs if sign.isalpha()])]
    require(
        len(letters) <= _MOST_UNREADABLE_SHARE * len(lost),
        f"The model's tokenizer cannot read {some(map(repr, sorted({one for own in letters for one in own})), 12)}, "
        "which the transcripts use. To teach it their language, use recipe=new-language, or make the corpus with "
        "language= and its tag. With pronunciations=, see that the dictionary has words with those letters.",
    )


def tagged_rows(corpus: Corpus) -> list[int]:
    """The training rows that have a tag."""
    rows = enumerate(islice(corpus.columns("text", "split"), _MOST_TEXTS))
    return [row for row, (text, split) in rows if split == "train" and sound_tags(text)]


def extend_tokenizer(model: Gepard, source: Source, corpus: Corpus, config: FinetuneConfig) -> tuple[int, list[str]]:
    """Returns the number of tokens added, and the corpus's tags."""
    first = corpus.sources[0]
    language = first["language"]
    rows = (row for row in corpus.columns("text", "source", "split") if row[1:] == (first["name"], "train"))
    texts = [
        training_text(text, first.get("normalise", False), language).removeprefix(tagged("", language))
        for text, *_ in islice(rows, _MOST_TEXTS)
    ]
    uses = Counter(tag for text in texts for tag in set(sound_tags(text))) if config.tags else Counter()
    tags = [tag for tag in sorted(uses) if not has_token(model.tokenizer, tag)]
    for tag in tags:
        console.say(f"The tag {tag} becomes a token. {uses[tag]:,} clips have it.")
    dictionary = None
    if not source.knows(language) and reads_phonemes(model.tokenizer):
        dictionary = _dictionary(config, [text for text in texts if not sound_tags(text)] or texts, language)
    count = add_tokens(model, tags, language, dictionary) if tags or dictionary else 0
    if dictionary:
        console.say(
            f"The tokenizer has learnt to read '{language}' from {len(dictionary):,} words, in {count} new tokens."
        )
    _check_readable(model, texts, language)
    return count, sorted(uses)
