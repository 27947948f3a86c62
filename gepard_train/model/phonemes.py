"""A tokenizer with one token for each phoneme, made from a pronouncing dictionary.

A model that reads letters spends most of a small corpus on learning to spell. One that reads phonemes learns some
seventy sounds, and takes its vocabulary from the dictionary.
"""

import re
from collections.abc import Mapping

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gepard_train.errors import require
from gepard_train.model.letter_to_sound import SLOT, Sound, learn_rules

UNKNOWN = "<unk>"
# Each is one pass over every text, of about 5 microseconds.
MOST_RULES = 4_000
MARKS = ",.?!"


def _replace(pattern: str, replacement: str) -> normalizers.Normalizer:
    return normalizers.Replace(Regex(pattern), replacement)


def _cleaning(alphabet: str) -> list[normalizers.Normalizer]:
    """Leaves lower-case words of the dictionary's alphabet, each after one space, and the four marks."""
    known = re.escape(alphabet)
    steps: list[normalizers.Normalizer] = [normalizers.NFKC(), normalizers.Lowercase()]
    if alphabet.isascii():
        steps += [normalizers.NFD(), normalizers.StripAccents()]
    steps += [
        _replace("[\u2018\u2019\u02bc]", "'"),
        _replace(r"(?<!\p{L})'|'(?!\p{L})", " "),  # Quotation marks, as opposed to apostrophes.
        _replace(r"[;:()\u2013\u2014]|\s-+\s|--+", ","),
    ]
    # A digit or a sign such as % is a word by itself, wherever it stands.
    steps += [normalizers.Replace(sign, f" {sign} ") for sign in alphabet if not sign.isalpha() and sign != "'"]
    steps += [_replace(f"[^{known}{MARKS}]+", " ")]
    # Of a run of marks, such as "?!" or "...", the first stands for all.
    steps += [_replace(f" *[{mark}][ {MARKS}]*", f"{mark} ") for mark in MARKS]
    return [*steps, _replace(f"\\A[ {MARKS}]+", ""), normalizers.Strip(), normalizers.Prepend(" ")]


def phoneme_tokenizer(dictionary: Mapping[str, Sound]) -> Tokenizer:
    """A phoneme that begins a word has a token of its own, so that the spaces take no positions."""
    alphabet = "".join(sorted({letter for word in dictionary for letter in word}))
    phonemes = sorted({phoneme for sound in dictionary.values() for phoneme in sound})
    rules = learn_rules(dictionary)
    require(
        len(rules) <= MOST_RULES,
        f"The letters in model.pronunciations say {len(rules):,} different things, and the limit is {MOST_RULES:,}. "
        "Check that spaces stand between the phonemes of each word.",
    )
    # While the rules run, each sound is one character from Unicode's private area.
    sounds = dict.fromkeys([*((phoneme,) for phoneme in phonemes), *rules])
    symbols = {sound: chr(ord(SLOT) + number) for number, sound in enumerate(sounds, 1)}

    steps = _cleaning(alphabet)
    steps += [normalizers.Replace(letter, letter + SLOT) for letter in alphabet]
    # The rules count two characters for each letter, so a space has to be two as well.
    steps += [normalizers.Replace(" ", "  ")]
    steps += [_replace(pattern, symbols[sound]) for sound, pattern in rules.items()]
    steps += [_replace(f"[{re.escape(alphabet)}]", "")]
    for sound in rules:
        if len(sound) != 1:
            steps.append(normalizers.Replace(symbols[sound], "".join(symbols[(phoneme,)] for phoneme in sound)))
    steps += [_replace(f" +(?=[ {MARKS}]|\\z)", "")]

    tokens = [UNKNOWN, *MARKS, *(space + symbols[(phoneme,)] for phoneme in phonemes for space in ("", " "))]
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, UNKNOWN))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(" ?."), "isolated")
    spelt_out = [decoders.Replace(symbols[(phoneme,)], f"/{phoneme}") for phoneme in phonemes]
    tokenizer.decoder = decoders.Sequence([*spelt_out, decoders.Fuse()])
    return tokenizer
