"""From corpus rows to what the model trains on. Prompts, repetition and references are made here, per batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from gepard_train import console, fsq
from gepard_train.corpus import phrases
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.store import FEWEST_CLIPS, NO_SPEAKER, Corpus
from gepard_train.model.config import GepardConfig
from gepard_train.model.sequence import Row
from gepard_train.model.tokenizer import TextTokenizer
from gepard_train.prompt import prompt_ids
from gepard_train.text.normalising import Lexicon, training_text

_TOKENISED_AT_ONCE = 4_096
# A tag is a few frames of a few clips. Those clips are drawn until they are this share, but at most so many times.
_TAGGED_SHARE, _MOST_DRAWS_OF_A_TAGGED_CLIP = 1 / 3, 4
# Of a named speaker's rows. The others take any clip, so that the model still clones.
_SERVED_REFERENCE_SHARE = 0.75


class References:
    """Draws only from training rows, so that no validation clip is ever an input of training."""

    def __init__(self, corpus: Corpus, config: ExampleConfig) -> None:
        self._corpus = corpus
        self._shortest = max(round(config.reference_min_seconds * fsq.FRAME_RATE), 1)
        self._longest = max(round(config.reference_max_seconds * fsq.FRAME_RATE), 1)
        rows = corpus.training_rows
        # Two shelves for each speaker, the unknown one first: clips long enough to crop, then the rest.
        shelves = (corpus.index["speaker"][rows] + 1) * 2 + (corpus.index["frames"][rows] < self._shortest)
        self._rows = rows[np.argsort(shelves, kind="stable")]
        sizes = np.bincount(shelves, minlength=2 * (corpus.description["speakers"] + 1))
        self._starts = np.concatenate([[0], np.cumsum(sizes)])

    def clips_of(self, speaker: int) -> np.ndarray:
        return self._rows[self._starts[2 * speaker + 2] : self._starts[2 * speaker + 4]]

    def draw(self, speaker: int, rng: np.random.Generator, avoiding: int = -1) -> np.ndarray | None:
        """Codes [T, 32], or None where the speaker is unknown or has too few clips."""
        clips = self.clips_of(speaker)
        if speaker == NO_SPEAKER or len(clips) < FEWEST_CLIPS:
            return None
        long = clips[: self._starts[2 * speaker + 3] - self._starts[2 * speaker + 2]]
        choices = long if len(long) > 1 or (len(long) == 1 and long[0] != avoiding) else clips
        while (chosen := choices[rng.integers(len(choices))]) == avoiding:
            pass
        tokens = self._corpus.tokens(chosen)
        length = min(int(rng.integers(self._shortest, self._longest + 1)), tokens.shape[1])
        start = rng.integers(tokens.shape[1] - length + 1)
        return fsq.unfold(tokens[:, start : start + length])


def source_weights(sources: np.ndarray, shares: Sequence[float | None]) -> np.ndarray | None:
    """Sources without a share are seen once an epoch; the others are sampled up or down to theirs."""
    counts = np.bincount(sources, minlength=len(shares))
    given = np.array([share is not None for share in shares]) & (counts > 0)
    if not given.any():
        return None
    wanted = np.array([share or 0.0 for share in shares]) * given
    free = counts[~given].sum()
    epoch = free / (1 - wanted.sum()) if free else len(sources) / wanted.sum()
    return np.where(given, wanted * epoch / np.maximum(counts, 1), 1.0).astype(np.float32)[sources]


def favouring_short(is_short: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Keeps every short row, and samples the long ones down until they are half of what the corpus was."""
    weights = np.ones(len(is_short), np.float32) if weights is None else weights
    long_total = float(weights[~is_short].sum())
    keep = min(float(weights.sum()) / 2 / long_total, 1.0) if long_total else 1.0
    return np.where(is_short, weights, weights * np.float32(keep))


def favouring_tagged(is_tagged: np.ndarray, weights: np.ndarray) -> np.ndarray:
    wanted = float(weights[~is_tagged].sum()) * _TAGGED_SHARE / (1 - _TAGGED_SHARE)
    draws = np.clip(wanted / float(weights[is_tagged].sum()), 1, _MOST_DRAWS_OF_A_TAGGED_CLIP)
    return np.where(is_tagged, weights * np.float32(draws), weights)


@dataclass(frozen=True)
class Emphasis:
    """How a fine-tune makes the most of little speech. Pretraining has none of it."""

    cuts: phrases.Cuts = field(default_factory=dict)
    # By name, the reference that each will be served with. The Q-Former alone may not tell two alike voices apart.
    speakers: Mapping[str, np.ndarray] = field(default_factory=dict)
    tagged_rows: Sequence[int] = ()


NO_EMPHASIS = Emphasis()


@dataclass(frozen=True)
class Example:
    row: Row
    targets: np.ndarray  # The clip's own codes; those in `row` may be jittered.
    reference: np.ndarray | None
    speaker: int


def training_texts(corpus: Corpus, normalise: bool | str = False) -> Iterator[str]:
    rows = corpus.columns("text", "language", "split")
    return (training_text(text, normalise, language) for text, language, split in rows if split == "train")


def jittered(codes: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    draws = rng.random(codes.shape)
    moves = (draws < share / 2).astype(np.int8) - (draws > 1 - share / 2)
    return np.clip(codes + moves, 0, np.array(fsq.LEVELS) - 1).astype(np.uint8)


class Examples:
    def __init__(
        self,
        corpus: Corpus,
        model: GepardConfig,
        tokenizer: TextTokenizer,
        config: ExampleConfig,
        fixed_reference: np.ndarray | None = None,
        emphasis: Emphasis = NO_EMPHASIS,
    ) -> None:
        self.corpus, self._model, self._tokenizer, self._config = corpus, model, tokenizer, config
        self._references = References(corpus, config) if model.slots else None
        self._fixed_reference = fixed_reference
        self._emphasis = emphasis
        self._cuts = emphasis.cuts
        self._lexicon = Lexicon(model.lexicon)

    def _as_given(self, transcript: str, language: str | None) -> str:
        return training_text(self._lexicon.respell(transcript), self._model.normalise, language)

    def _frames(self, row: int) -> int:
        return int(self.corpus.index["frames"][row])

    def weights(self) -> np.ndarray | None:
        """For each training row; None if all are equal."""
        sources = self.corpus.index["source"][self.corpus.training_rows]
        weights = source_weights(sources, [source["share"] for source in self.corpus.sources])
        if self._cuts or self._emphasis.tagged_rows:
            weights = np.ones(len(sources), np.float32) if weights is None else weights
            draws = [phrases.draws_to_cover(cuts, self._frames(row)) for row, cuts in self._cuts.items()]
            weights[np.searchsorted(self.corpus.training_rows, list(self._cuts))] *= draws
            if self._emphasis.tagged_rows:
                weights = favouring_tagged(np.isin(self.corpus.training_rows, self._emphasis.tagged_rows), weights)
        if not self._config.favour_short:
            return weights
        texts, threshold = training_texts(self.corpus, self._model.normalise), self._model.repetition.apply_below
        chunks = iter(lambda: list(islice(texts, _TOKENISED_AT_ONCE)), [])
        is_short = (len(ids) < threshold for chunk in chunks for ids in self._tokenizer.encode(chunk))
        return favouring_short(np.fromiter(is_short, bool), weights)

    def token_ids(self, part: int, parts: int) -> set[int]:
        """Of every `parts`-th text, from number `part` on."""
        cut = (
            (self.corpus.value(row, "text")[piece.text].strip(), self.corpus.value(row, "language"))
            for row, cuts in self._cuts.items()
            for piece in phrases.pieces(cuts, self._frames(row))[0]
        )
        rows = islice(chain(self.corpus.columns("text", "language"), cut), part, None, parts)
        texts = (self._as_given(text, language) for text, language in rows)
        found: set[int] = set()
        with console.progress("finding the tokens in use", -(-(len(self.corpus) - part) // parts), "texts") as bar:
            bar.leave = False
            while chunk := list(islice(texts, _TOKENISED_AT_ONCE)):
                found.update(*self._tokenizer.encode(chunk))
                bar.update(len(chunk))
        return found

    def _piece(self, row: int, seed: Sequence[int], training: bool) -> phrases.Piece:
        if not training or row not in self._cuts:
            return phrases.Piece(slice(None), slice(None))
        pieces, chances = phrases.pieces(self._cuts[row], self._frames(row))
        return pieces[np.random.default_rng([*seed, 1]).choice(len(pieces), p=chances)]

    def lengths(self, rows: np.ndarray, seeds: Sequence[Sequence[int]], training: bool) -> np.ndarray:
        """The frames of what `make` would give, without reading a clip."""
        lengths = self.corpus.index["frames"][rows].astype(int)
        for place, row in enumerate(rows.tolist() if self._cuts else ()):
            lengths[place] = len(range(lengths[place])[self._piece(row, seeds[place], training).frames])
        return lengths

    def make(self, rows: Sequence[int], seeds: Sequence[Sequence[int]], training: bool) -> list[Example]:
        """Each row has a seed of its own, so that it comes out the same on whichever rank it lands."""
        corpus, repetition = self.corpus, self._model.repetition
        pieces = [self._piece(row, seed, training) for row, seed in zip(rows, seeds, strict=True)]
        texts = [
            self._as_given(corpus.value(row, "text")[piece.text].strip(), corpus.value(row, "language"))
            for row, piece in zip(rows, pieces, strict=True)
        ]
        examples = []
        for row, piece, text_ids, seed in zip(rows, pieces, self._tokenizer.encode(texts), seeds, strict=True):
            rng = np.random.default_rng(seed)
            unrepeated, null = rng.random(2) < (repetition.mixed_keep_prob, self._config.null_share)
            copies = 1 if training and unrepeated else repetition.copies(len(text_ids))
            speaker, codes = int(corpus.index["speaker"][row]), corpus.codes(row)[piece.frames]
            reference = None if null or self._references is None else self._references.draw(speaker, rng, row)
            if reference is not None and self._fixed_reference is not None:
                reference = self._fixed_reference
            elif reference is not None and self._emphasis.speakers and rng.random() < _SERVED_REFERENCE_SHARE:
                reference = self._emphasis.speakers.get(corpus.value(row, "speaker"), reference)
            inputs = jittered(codes, self._config.code_jitter, rng) if training and self._config.code_jitter else codes
            is_textless = training and rng.random() < self._config.textless_share
            prompt = prompt_ids(
                [] if is_textless else text_ids, self._model.special_tokens, 1 if is_textless else copies
            )
            examples.append(Example(Row(prompt, inputs), codes, reference, speaker))
        return examples
