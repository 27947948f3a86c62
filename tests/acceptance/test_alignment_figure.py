"""A long recording with its text as one document, when each side lacks sentences that the other has."""

import textwrap
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, report, write_audio

from gepard_train.audio.reading import read_recording
from gepard_train.corpus.clip_list import read_clip_list
from gepard_train.corpus.store import Corpus
from gepard_train.fsq import SAMPLE_RATE

pytestmark = pytest.mark.acceptance


def book(folder, minutes):
    """Writes the recording and the document. Returns the start, the end and the text of each sentence that is read."""
    rng = np.random.default_rng(0)
    parts, read, written, now = [], [], [], 0.0
    for line in (folder / "metadata.csv").read_text(encoding="utf-8").splitlines():
        name, text = line.split("|")[:2]
        lacking = rng.choice(["audio", "text", "neither"], p=[0.05, 0.05, 0.9])
        written += [text] * (lacking != "text")
        if lacking != "audio":
            samples = read_recording(folder / f"wavs/{name}.ogg").samples
            parts += [samples, rng.normal(0, 3e-4, round(rng.uniform(0.2, 0.9) * SAMPLE_RATE))]
            read.append((now, now + len(samples) / SAMPLE_RATE, None if lacking == "text" else text))
            now += (len(samples) + len(parts[-1])) / SAMPLE_RATE
        if now > 60 * minutes:
            break
    write_audio(Path("in/book.flac"), np.concatenate(parts))
    paragraphs = [
        f"Section {n}\n\n" + textwrap.fill(" ".join(written[n : n + 9]), 72, break_on_hyphens=False)
        for n in range(0, len(written), 9)
    ]
    Path("in/the text.txt").write_text("\n\n".join(paragraphs), encoding="utf-8")
    return read


def score(read):
    """The share of the sentences on both sides that are kept with exactly their words, and that of wrong clips.

    Only whole sentences' times are known, so a clip of half a sentence counts as wrong even if its words are right.
    """
    clips = [one for one in read_clip_list(Corpus("corpus")) if one.row is not None]
    kept = wrong = 0
    for clip in clips:
        start, end = (int(edge) / 1_000 for edge in Path(clip.audio).stem.split("-"))
        inside = [one for one in read if min(end, one[1]) - max(start, one[0]) > 0.15]
        is_whole = all(start < one[0] + 0.15 and one[1] - 0.15 < end for one in inside)
        is_right = is_whole and clip.text == " ".join(" ".join(str(one[2]) for one in inside).split())
        kept += len(inside) * is_right
        wrong += not is_right
    return kept / sum(text is not None for _, _, text in read), wrong / len(clips)


@pytest.mark.parametrize(
    ("speaker", "minutes", "recogniser", "most_wrong"),
    [("kathleen", 40, "facebook/wav2vec2-base-960h", 0.01), ("kerstin", 5, "openai/whisper-base", 0.03)],
)
def test_the_sentences_on_both_sides_are_kept_with_their_own_words(speech, speaker, minutes, recogniser, most_wrong):
    read = book(speech / speaker, minutes)
    cli("dataset", source="in", out="corpus", codec="builtin", transcriber=recogniser)
    kept, wrong = score(read)
    print(f"{speaker}: {kept:.1%} kept, {wrong:.2%} wrong, {report(Path('corpus'))['rejected_by_reason']}")
    assert kept >= 0.95 and wrong < most_wrong
