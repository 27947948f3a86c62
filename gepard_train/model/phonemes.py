"""A tokenizer with one token for each phoneme, and the rules that it learns from a pronouncing dictionary."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gepard_train.errors import require

# The rules are regular expressions, which the stock `tokenizers` library applies from `tokenizer.json`. So a model that
# reads phonemes is still given plain text, and vLLM needs nothing new to serve it.
#
# 1. Each word's phonemes are shared out among its letters: in "box", x says "k s"; in "knot", k says nothing.
# 2. A decision tree learns what a letter says from the letters around it. It grows until it has every word of the
#    dictionary right, and it makes a guess at any other word.
# 3. The tree is written out as one regular expression for each thing that a letter can say.
Sound = tuple[str, ...]  # The phonemes that one letter says.
# The rules work on text in which this follows every letter. A rule replaces it with one character for the letter's
# sound, so the letters stay two apart, and later rules can still read them.
SLOT = "\ue000"
_EDGE = ""  # What lies beyond either end of a word.
_ALIGNMENT_ROUNDS = 3
# A model that reads letters spends most of a small corpus on learning to spell. One that reads phonemes learns some
# seventy sounds, and takes its vocabulary from the dictionary.
UNKNOWN = "<unk>"
# Each is one pass over every text, of about 5 microseconds.
MOST_RULES = 4_000
MARKS = ",.?!"


class _Case(NamedTuple):
    word: str
    place: int
    sound: Sound

    def letter(self, offset: int) -> str:
        place = self.place + offset
        return self.word[place] if 0 <= place < len(self.word) else _EDGE


@dataclass
class _Node:
    sound: Sound  # The answer, unless a branch applies.
    offset: int = 0  # Where the letter that chooses the branch stands, from the letter being read.
    branches: dict[str, "_Node"] = field(default_factory=dict)


def _shared_out(word: str, phonemes: Sound, costs: Mapping[tuple[str, Sound], float]) -> list[Sound]:
    """The cheapest way to give each letter its next few phonemes, by dynamic programming."""
    most = max(2, math.ceil(len(phonemes) / len(word)))
    best: dict[int, tuple[float, list[Sound]]] = {0: (0.0, [])}  # By the number of phonemes used so far.
    for letter in word:
        reached: dict[int, tuple[float, list[Sound]]] = {}
        for start, (cost, sounds) in best.items():
            for end in range(start, min(start + most, len(phonemes)) + 1):
                sound = phonemes[start:end]
                # The last term breaks ties, so that of a doubled letter it is always the first that speaks.
                total = cost + costs.get((letter, sound), 12.0 * len(sound) or 3.0) - 0.01 * end
                if end not in reached or total < reached[end][0]:
                    reached[end] = (total, [*sounds, sound])
        best = reached
    return best[len(phonemes)][1]


def _aligned(dictionary: Mapping[str, Sound]) -> list[_Case]:
    """Hard EM. The first guess is that a letter says the phonemes at about its own place in the word."""
    counts: Counter[tuple[str, Sound]] = Counter()
    for word, phonemes in dictionary.items():
        for place, letter in enumerate(word):
            middle = int((place + 0.5) * len(phonemes) / len(word))
            counts[letter, phonemes[middle : middle + 1]] += 1
    cases: list[_Case] = []
    for _ in range(_ALIGNMENT_ROUNDS):
        letters = Counter(letter for word in dictionary for letter in word)
        costs = {(letter, sound): -math.log(count / letters[letter]) for (letter, sound), count in counts.items()}
        cases = [
            _Case(word, place, sound)
            for word, phonemes in dictionary.items()
            for place, sound in enumerate(_shared_out(word, phonemes, costs))
        ]
        counts = Counter((case.letter(0), case.sound) for case in cases)
    return cases


def _split(cases: Sequence[_Case], offset: int) -> dict[str, list[_Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.letter(offset)].append(case)
    return groups


def _entropy(groups: Mapping[str, list[_Case]]) -> float:
    """Of the sound once the group is known, summed over the cases."""
    return -sum(
        count * math.log(count / len(group))
        for group in groups.values()
        for count in Counter(case.sound for case in group).values()
    )


def _grown(cases: Sequence[_Case], unread: Sequence[int]) -> _Node:
    """`unread` holds the nearest offset not yet read, on each side where the word may go on."""
    sounds = Counter(case.sound for case in cases)
    node = _Node(sounds.most_common(1)[0][0])
    if len(sounds) == 1:
        return node
    splits = {offset: _split(cases, offset) for offset in unread}
    node.offset = min(splits, key=lambda offset: _entropy(splits[offset]))
    other_side = [offset for offset in unread if offset != node.offset]
    further = [1, -1] if node.offset == 0 else [node.offset + (1 if node.offset > 0 else -1)]
    for letter, group in splits[node.offset].items():
        branch = _grown(group, other_side if letter == _EDGE else other_side + further)
        if branch.branches or branch.sound != node.sound:
            node.branches[letter] = branch
    return node


def _look(offset: int, letters: str, present: bool) -> str:
    """An assertion, made just after a letter's slot, that one of `letters` does or does not stand at `offset`."""
    sign = "=" if present else "!"
    gap = 2 * offset - 2 if offset > 0 else 1 - 2 * offset
    skipped = "." * gap if gap < 5 else f".{{{gap}}}"
    return f"(?{sign}{skipped}{letters})" if offset > 0 else f"(?<{sign}{letters}{skipped})"


def _one_of(letters: Sequence[str]) -> str:
    escaped = "".join(map(re.escape, letters))
    return escaped if len(letters) == 1 else f"[{escaped}]"


def _patterns(node: _Node) -> dict[Sound, str]:
    """For each sound under `node`, a pattern of no width that matches where the tree gives that sound."""
    # Only spaces and punctuation stand between words.
    any_letter = r"[^ ,.?!]"
    choices: dict[Sound, list[str]] = defaultdict(list)
    for letter, branch in node.branches.items():
        test = _look(node.offset, re.escape(letter) or any_letter, present=letter != _EDGE)
        for sound, pattern in _patterns(branch).items():
            choices[sound].append(test + pattern)
    letters = [letter for letter in node.branches if letter != _EDGE]
    otherwise = _look(node.offset, _one_of(letters), present=False) if letters else ""
    if _EDGE in node.branches:
        otherwise += _look(node.offset, any_letter, present=True)
    choices[node.sound].append(otherwise)
    return {sound: ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})" for sound, ways in choices.items()}


def learn_rules(dictionary: Mapping[str, Sound]) -> dict[Sound, str]:
    """For each sound, a regular expression for the slots of the letters that say it. No slot matches two."""
    tree = _grown(_aligned(dictionary), [0])
    return {sound: SLOT + pattern for sound, pattern in sorted(_patterns(tree).items())}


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


def checked_rules(dictionary: Mapping[str, Sound], key: str) -> dict[Sound, str]:
    rules = learn_rules(dictionary)
    require(
        len(rules) <= MOST_RULES,
        f"The letters in {key} say {len(rules):,} different things, and the limit is {MOST_RULES:,}. Check that "
        "spaces stand between the phonemes of each word.",
    )
    return rules


def phoneme_tokenizer(dictionary: Mapping[str, Sound]) -> Tokenizer:
    """A phoneme that begins a word has a token of its own, so that the spaces take no positions."""
    alphabet = "".join(sorted({letter for word in dictionary for letter in word}))
    phonemes = sorted({phoneme for sound in dictionary.values() for phoneme in sound})
    rules = checked_rules(dictionary, "model.pronunciations")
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
