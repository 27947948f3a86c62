"""Measuring a corpus. The `inspect` page and the notebook both show this."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from gepard_train import files, fsq
from gepard_train.corpus.clip_list import Listed, read_clip_list
from gepard_train.corpus.store import REPORT_FILE, Corpus

SHORT_WORDS = 2
# A recogniser's own slips seldom change this share of a clip's characters.
SUSPECT = 0.25
# Counts and hours are exact. The rest is measured on at most this many clips, spread over the corpus.
MOST_MEASURED, MOST_UNFOLDED = 200_000, 2_000
# The silence around a word or two takes about this long, and says nothing about the speaker's rate.
_SHORT_SECONDS, _ALLOWANCE_SECONDS = 2.0, 1.0


def rate_oddness(characters: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """How far each clip's length is from what its text usually takes: 1 at half or twice that."""
    characters = np.maximum(characters, 1)
    seconds = np.maximum(seconds, 1 / fsq.FRAME_RATE)
    expected = characters / np.median(characters / seconds)
    allowance = _ALLOWANCE_SECONDS * (seconds < _SHORT_SECONDS)
    return np.abs(np.log2((seconds + allowance) / (expected + allowance)))


@dataclass(frozen=True)
class Survey:
    clips: int
    hours: float
    validation_clips: int
    speakers: int
    report: dict[str, Any]
    is_tagged: bool  # With a language, as a corpus that teaches a new one is.
    # One value for each measured clip.
    rows: np.ndarray
    seconds: np.ndarray
    characters: np.ndarray
    is_short: np.ndarray
    has_digits: np.ndarray
    is_capitals: np.ndarray
    # NaN for a clip that came tokenised.
    speech_db: np.ndarray
    noise_db: np.ndarray
    sample_rates: Counter[int]
    clips_by_speaker: Counter[str | None]
    seconds_by_speaker: dict[str | None, float]
    code_use: np.ndarray  # [8 levels, 32 channels]; a channel's shares add up to 1.
    listed: dict[int, Listed]  # By row: where each clip came from.
    # The clips that a recogniser has heard, the furthest from their transcripts first. Empty if none has listened.
    checked: list[Listed]

    @property
    def suspects(self) -> list[Listed]:
        return [one for one in self.checked if (one.disagreement or 0) > SUSPECT and not one.is_proofread]

    @property
    def characters_per_second(self) -> np.ndarray:
        return self.characters / self.seconds

    @property
    def odd_rate_rows(self) -> np.ndarray:
        """Clips spoken at under half or over twice the usual rate, the oddest first."""
        oddness = rate_oddness(self.characters, self.seconds)
        return self.rows[np.argsort(-oddness)[: (oddness > 1).sum()]]


def _code_use(corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    codes = np.concatenate([corpus.codes(row) for row in rows[:: -(-len(rows) // MOST_UNFOLDED)]])
    return np.stack([(codes == level).mean(0) for level in range(max(fsq.LEVELS))])


def survey(corpus: Corpus, limit: int | None = None) -> Survey:
    index = corpus.index[:limit]
    stride = -(-len(index) // MOST_MEASURED)
    rows = np.arange(0, len(index), stride)
    columns = corpus.columns("text", "speaker", "speech_db", "noise_db", "sample_rate")
    texts, speakers, speech_db, noise_db, rates = zip(*islice(columns, 0, len(index), stride), strict=True)
    seconds = index["frames"][rows] / fsq.FRAME_RATE
    by_speaker: dict[str | None, float] = {}
    for speaker, duration in zip(speakers, seconds.tolist(), strict=True):
        by_speaker[speaker] = by_speaker.get(speaker, 0) + duration
    report = corpus.folder / REPORT_FILE
    listed = {one.row: one for one in read_clip_list(corpus) if one.row is not None and one.row < len(index)}
    checked = [one for one in listed.values() if one.disagreement is not None]
    return Survey(
        clips=len(index),
        hours=int(index["frames"].sum()) / fsq.FRAME_RATE / 3_600,
        validation_clips=int(index["validation"].sum()),
        speakers=int(index["speaker"].max()) + 1,  # They are numbered as they first appear.
        report=files.read_json(report) if report.is_file() else {},
        is_tagged=any(source["language"] for source in corpus.sources),
        rows=rows,
        seconds=seconds,
        characters=np.array([len(text) for text in texts]),
        is_short=np.array([len(text.split()) <= SHORT_WORDS and len(text.encode()) < 30 for text in texts]),
        has_digits=np.array([any(map(str.isdigit, text)) for text in texts]),
        is_capitals=np.array([text.isupper() for text in texts]),
        speech_db=np.array(speech_db, float),
        noise_db=np.array(noise_db, float),
        sample_rates=Counter(filter(None, rates)),
        clips_by_speaker=Counter(speakers),
        seconds_by_speaker=by_speaker,
        code_use=_code_use(corpus, rows),
        listed=listed,
        checked=sorted(checked, key=lambda one: -(one.disagreement or 0)),
    )
