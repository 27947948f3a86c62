"""Noticing that one speaker's clips hold several voices, as those of an interview do."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from gepard_train import console, fsq
from gepard_train.audio.reading import read_recording
from gepard_train.corpus.screening import Outcome
from gepard_train.errors import missing_extra, require

# Groups of clips whose mean cosine by Resemblyzer is lower are different people. docs/results.md has the measurements.
_SAME_VOICE = 0.68
# A shorter clip says too little about its voice to found a group. It joins the nearest one.
_SHORTEST_SECONDS = 2.0
# Fewer clips than this are odd takes, and not a person.
_FEWEST_CLIPS, _LEAST_SHARE = 2, 0.02
# Clustering takes memory in proportion to the square of this.
_MOST_CLUSTERED = 2_000


def voices_of(embeddings: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Each clip's voice, numbered from 1 by how long each speaks."""
    from scipy.cluster import hierarchy

    telling = embeddings[seconds >= _SHORTEST_SECONDS]
    telling = telling[:: -(-len(telling) // _MOST_CLUSTERED) or 1]
    if len(telling) < 2 * _FEWEST_CLIPS:
        return np.ones(len(embeddings), int)
    groups = hierarchy.fcluster(hierarchy.linkage(telling, "average", "cosine"), 1 - _SAME_VOICE, "distance")
    large = np.flatnonzero(np.bincount(groups) >= max(_FEWEST_CLIPS, _LEAST_SHARE * len(telling)))
    if len(large) < 2:
        return np.ones(len(embeddings), int)
    centres = np.stack([telling[groups == group].mean(0) for group in large])
    nearest = (embeddings @ centres.T / np.linalg.norm(centres, axis=1)).argmax(1)
    ranks = np.argsort(np.argsort(-np.bincount(nearest, seconds, len(large)), kind="stable"))
    return ranks[nearest] + 1


def is_available() -> bool:
    return importlib.util.find_spec("resemblyzer") is not None


def check_available() -> None:
    if not is_available():
        raise missing_extra("eval", "keep_voice= compares voices with Resemblyzer")


def _embeddings(rows: list[Outcome], places: list[int]) -> dict[int, np.ndarray]:
    from gepard_train.audio.similarity import Resemblyzer

    encoder = Resemblyzer()
    found = {}
    with console.progress("comparing voices", len(places), "clips") as bar:
        for place in places:
            clip = rows[place][0]
            assert clip.audio is not None
            found[place] = encoder.embed(read_recording(clip.audio, clip.start, clip.end).samples)
            bar.update()
    return found


def _account(speaker: str | None, rows: list[Outcome], voices: np.ndarray, seconds: np.ndarray) -> str:
    examples = (rows[int(np.argmax(seconds * (voices == voice)))][0].id for voice in range(1, voices.max() + 1))
    listed = "; ".join(
        f"voice {voice} has {seconds[voices == voice].sum() / 60:.1f} minutes, such as {example}"
        for voice, example in enumerate(examples, 1)
    )
    return (
        f"The clips of {f'{speaker!r}' if speaker else 'no named speaker'} seem to hold more than one voice: {listed}."
    )


def told_apart(outcomes: Iterable[Outcome], keep: int | None, renames: bool, notes: list[str]) -> list[Outcome]:
    """With `renames`, each voice becomes a speaker. Without it the names are the user's, so they only get a warning."""
    rows = [(clip if isinstance(clip.audio, Path) else replace(clip, audio=None), codes) for clip, codes in outcomes]
    by_speaker: dict[str | None, dict[int, float]] = defaultdict(dict)
    for place, (clip, encoded) in enumerate(rows):
        if encoded and clip.audio:
            by_speaker[clip.speaker][place] = encoded.tokens.shape[1] / fsq.FRAME_RATE
    require(
        by_speaker or not keep or not any(codes for _, codes in rows), "keep_voice= needs audio files. Leave it out."
    )
    by_speaker = {
        speaker: own
        for speaker, own in by_speaker.items()
        if keep or sum(length >= _SHORTEST_SECONDS for length in own.values()) >= 2 * _FEWEST_CLIPS
    }
    if by_speaker and not is_available():
        notes.append("Whether each speaker's clips hold one voice was not checked. That needs the 'eval' extra.")
    if not by_speaker or not is_available():
        return rows
    embeddings = _embeddings(rows, [place for own in by_speaker.values() for place in own])
    for speaker, own in by_speaker.items():
        seconds = np.array(list(own.values()))
        voices = voices_of(np.stack([embeddings[place] for place in own]), seconds)
        if voices.max() > 1:
            advice = "Each is now a speaker." if renames else "They are all kept, under one name."
            advice = f"Kept voice {keep}." if keep else f"{advice} keep_voice=1 keeps only the first."
            account = _account(speaker, [rows[place] for place in own], voices, seconds)
            notes.append(f"{'' if keep else 'Warning: '}{account} {advice}")
        for place, voice in zip(own, voices, strict=True):
            clip, encoded = rows[place]
            if keep and voice != keep:
                rows[place] = clip.rejected("another voice", f"it is voice {voice}, and keep_voice={keep}"), None
            elif renames and not keep and voices.max() > 1 and not clip.has_edited_speaker:
                rows[place] = replace(clip, speaker=f"{speaker}-{voice}"), encoded
    return rows
