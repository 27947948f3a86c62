"""Seeded draws from the demo's grammar of voice-agent phrases."""

import json
import random
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any, Literal

from gepard_train.files import shipped

# Changing any of these changes which sentences are held out, and the shipped corpus must then be rebuilt.
HELD_OUT_SEED, TEST_SENTENCES, DEVELOPMENT_SENTENCES = 2026, 80, 80
TEST_FRAGMENTS, DEVELOPMENT_FRAGMENTS = 50, 30
_LONE_SLOTS = ("digit", "day", "time", "team", "parcel", "event", "things", "verb")
_SLOT_PAIRS = (("day", "time"), ("count", "things"), ("count", "units"), ("digit", "digit"))


@cache
def _grammar() -> dict[str, Any]:
    return json.loads(shipped("data", "demo", "grammar.json").read_text(encoding="utf-8"))


def short_phrases() -> list[str]:
    return list(_grammar()["short"])


def fragments(part: Literal["test", "development", "training"]) -> list[str]:
    """One or two words that pretraining has only inside sentences. On these the model loses its text."""
    slots = _grammar()["slots"]
    alone = [word for slot in _LONE_SLOTS for word in slots[slot]]
    joined = [
        f"{first} {second}" for before, after in _SLOT_PAIRS for first in slots[before] for second in slots[after]
    ]
    texts = [f"{text}." for text in dict.fromkeys(alone + joined)]
    random.Random(HELD_OUT_SEED).shuffle(texts)
    first_kept = TEST_FRAGMENTS + DEVELOPMENT_FRAGMENTS
    parts = {"test": texts[:TEST_FRAGMENTS], "development": texts[TEST_FRAGMENTS:first_kept]}
    return parts.get(part, texts[first_kept:])


def _sentences(seed: int, templates: list[str] | None = None) -> Iterator[str]:
    rng, templates = random.Random(seed), templates or _grammar()["sentences"]
    slots = {**_grammar()["slots"], "short": short_phrases()}
    while True:
        yield re.sub(r"\{(\w+)\}", lambda slot: rng.choice(slots[slot[1]]), rng.choice(templates))


@cache
def _held_out() -> tuple[str, ...]:
    distinct: dict[str, None] = {}
    sentences = _sentences(HELD_OUT_SEED)
    while len(distinct) < TEST_SENTENCES + DEVELOPMENT_SENTENCES:
        distinct[next(sentences)] = None
    return tuple(distinct)


def held_out_test() -> list[str]:
    """The sentences that the demo's figure is measured on. No setting is chosen on them."""
    return list(_held_out()[:TEST_SENTENCES])


def held_out_development() -> list[str]:
    """Other sentences that are never trained on, for choosing settings."""
    return list(_held_out()[TEST_SENTENCES:])


def training_texts(count: int, seed: int, short_share: float) -> list[str]:
    """Draws with replacement: lone short phrases, and sentences that are not held out."""
    held_out = set(_held_out())
    shorts = round(count * short_share)
    allowed = (sentence for sentence in _sentences(seed) if sentence not in held_out)
    phrases = short_phrases()
    return [phrases[i % len(phrases)] for i in range(shorts)] + list(islice(allowed, count - shorts))


def spans(count: int, seed: int) -> list[str]:
    """Up to four words from anywhere in a sentence, so that a model can begin and end on any word. Never a fragment."""
    rng, found = random.Random(seed), list[str]()
    kept_out = {text.lower() for part in ("test", "development", "training") for text in fragments(part)}
    for sentence in training_texts(4 * count, seed, short_share=0):
        words = rng.choice(re.split(r"[.?] ?", sentence)[:-1]).replace(",", "").split()
        start = rng.randrange(len(words))
        text = " ".join(words[start : start + rng.choice((1, 2, 2, 3, 3, 4))]) + "."
        if text.lower() not in kept_out and found.count(text) < 3:
            found.append(text)
    return found[:count]


def order_drills(count: int, seed: int) -> list[str]:
    """Sentences with several digits or days. Only these make a model follow the order of its text."""
    templates = [one for one in _grammar()["sentences"] if max(one.count("{digit}"), one.count("{day}")) > 1]
    held_out = set(_held_out())
    return list(islice((sentence for sentence in _sentences(seed, templates) if sentence not in held_out), count))
