"""Who speaks in each clip: by its label, and by its voice where the label is missing or covers several people."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from gepard_train import fsq
from gepard_train.audio.reading import read_recording
from gepard_train.corpus.readers.clip import Clip
from gepard_train.corpus.screening import Outcome
from gepard_train.corpus.selection import held
from gepard_train.corpus.workers import Step, Tick, Workers
from gepard_train.errors import GepardError, missing_extra, require, some

if TYPE_CHECKING:
    from gepard_train.audio.similarity import Resemblyzer

# Groups of clips whose mean cosine by Resemblyzer is lower are different people. docs/results.md has the measurements.
_SAME_VOICE = 0.68
# A shorter clip says too little about its voice to found a group. It joins the nearest one.
_SHORTEST_SECONDS = 2.0
# Fewer clips than this are odd takes, and not a person.
_FEWEST_CLIPS, _LEAST_SHARE = 2, 0.02
# Clustering takes memory in proportion to the square of this.
_MOST_CLUSTERED = 2_000
# Clips with no label are one speaker's if this share of them fall into one group.
_LEAST_SHARE_OF_ONE_VOICE = 0.9
# The centres of two groups of one person's clips have a higher cosine than this, and those of two people a lower one.
_SAME_CENTRE = 0.86
_JOB = 256  # Clips that a worker is given at a time.
MAIN, _MAIN_SHARE = "main", 2 / 3
ANOTHER_VOICE = "another voice"


def name_key(name: str) -> str:
    """The same for names that differ only in case or spacing."""
    return "".join(name.casefold().split())


def _groups(embeddings: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the clips that are long enough to tell, the embeddings and the group of each."""
    from scipy.cluster import hierarchy

    telling = embeddings[seconds >= _SHORTEST_SECONDS]
    if len(telling) > _MOST_CLUSTERED:  # At random: every second clip of a dialogue is one person's.
        telling = np.random.default_rng(0).choice(telling, _MOST_CLUSTERED, replace=False)
    if len(telling) < 2:
        return telling, np.ones(len(telling), int)
    return telling, hierarchy.fcluster(hierarchy.linkage(telling, "average", "cosine"), 1 - _SAME_VOICE, "distance")


def _is_one_voice(embeddings: np.ndarray, seconds: np.ndarray) -> bool:
    _, groups = _groups(embeddings, seconds)
    return len(groups) > 1 and np.bincount(groups).max() >= _LEAST_SHARE_OF_ONE_VOICE * len(groups)


def voices_of(embeddings: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Each clip's voice, numbered from 1 by how long each speaks."""
    telling, groups = _groups(embeddings, seconds)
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


def _seconds(rows: list[Outcome], places: Iterable[int]) -> np.ndarray:
    return np.array([codes.tokens.shape[1] / fsq.FRAME_RATE for place in places if (codes := rows[place][1])])


def _account(speaker: str | None, rows: list[Outcome], voices: np.ndarray, seconds: np.ndarray) -> str:
    examples = (rows[int(np.argmax(seconds * (voices == voice)))][0].id for voice in range(1, voices.max() + 1))
    listed = "; ".join(
        f"voice {voice} has {seconds[voices == voice].sum() / 60:.1f} minutes, such as {example}"
        for voice, example in enumerate(examples, 1)
    )
    return (
        f"The clips of {f'{speaker!r}' if speaker else 'no named speaker'} seem to hold more than one voice: {listed}."
    )


class _Embedder:
    @cached_property
    def _encoder(self) -> "Resemblyzer":
        from gepard_train.audio.similarity import Resemblyzer

        return Resemblyzer()

    def __call__(self, clips: list[Clip], tick: Tick) -> list[np.ndarray]:
        embeddings = []
        for clip in clips:
            assert clip.audio is not None
            recording = read_recording(clip.audio, clip.start, clip.end, channel=clip.channel)
            embeddings.append(self._encoder.embed(recording.samples))
            tick(1)
        return embeddings


class Speakers:
    def __init__(self, notes: list[str], workers: Workers) -> None:
        self._notes, self._workers = notes, workers
        self._embeddings: dict[str | None, np.ndarray] = {}  # By the key of a clip's audio.
        self._voices: dict[str | None, int] = {}  # Likewise: the voice among those of its label.

    def _embedded(self, rows: list[Outcome], places: Iterable[int]) -> np.ndarray:
        clips = {codes.audio_key: rows[place][0] for place in places if (codes := rows[place][1])}
        new = [key for key in clips if key not in self._embeddings]
        jobs = [[clips[key] for key in new[start : start + _JOB]] for start in range(0, len(new), _JOB)]
        found = self._workers.in_order(Step("comparing voices", "clips", len(new), has_model=True), _Embedder(), jobs)
        self._embeddings |= zip(new, chain.from_iterable(found), strict=True)
        return np.stack([self._embeddings[key] for key in clips])

    def told_apart(self, outcomes: Iterable[Outcome], keep: int | None, source: str) -> list[Outcome]:
        """Each voice of a recording that we cut becomes a speaker. A name that the user gave only gets a warning."""
        rows = held(outcomes)
        by_speaker: dict[str | None, list[int]] = defaultdict(list)
        for place, (clip, encoded) in enumerate(rows):
            if encoded and clip.audio:
                by_speaker[clip.speaker and name_key(clip.speaker)].append(place)
        require(
            by_speaker or not keep or not any(codes for _, codes in rows),
            "keep_voice= needs audio files. Leave it out.",
        )
        compared = [
            own
            for speaker, own in by_speaker.items()
            if keep or (_seconds(rows, own) >= _SHORTEST_SECONDS).sum() >= (2 * _FEWEST_CLIPS if speaker else 2)
        ]
        if compared and not is_available():
            self._notes.append(
                "Whether each speaker's clips hold one voice was not checked. That needs the 'eval' extra."
            )
            return rows
        if compared:
            self._embedded(rows, (place for own in compared for place in own))
        for own in compared:
            self._tell_apart(rows, own, keep, source)
        return rows

    def _tell_apart(self, rows: list[Outcome], own: list[int], keep: int | None, source: str) -> None:
        """Among the clips of one label, in place."""
        speaker = rows[own[0]][0].speaker
        embeddings, seconds = self._embedded(rows, own), _seconds(rows, own)
        voices = voices_of(embeddings, seconds)
        renames = (
            not keep
            and voices.max() > 1
            and all(rows[n][0].is_speaker_guessed for n in own)
            and any(rows[n][0].is_cut for n in own)
        )
        if voices.max() > 1:
            advice = "Each is now a speaker." if renames else "They keep their one name."
            advice = f"Kept voice {keep}." if keep else f"{advice} keep_voice=1 keeps only the first."
            account = _account(speaker, [rows[place] for place in own], voices, seconds)
            self._notes.append(f"{'' if keep else 'Warning: '}{account} {advice}")
        is_named = speaker is None and (bool(keep) or (voices.max() == 1 and _is_one_voice(embeddings, seconds)))
        if is_named:
            self._notes.append(f"{len(own):,} clips have no speaker. Those of one voice are now the speaker {source}.")
        for place, voice in zip(own, voices.tolist(), strict=True):
            clip, encoded = rows[place]
            assert encoded
            self._voices[encoded.audio_key] = 1 if renames or clip.has_edited_speaker else voice
            if keep and voice != keep:
                rows[place] = clip.rejected(ANOTHER_VOICE, f"it is voice {voice}, and keep_voice={keep}"), None
            elif renames or is_named:
                name = source if is_named else f"{speaker}-{voice}"
                rows[place] = replace(clip, speaker=name, is_speaker_guessed=True), encoded

    def _sound_alike(self, rows: list[Outcome], first: list[int], second: list[int]) -> bool:
        heard = [[place for place in own if rows[place][0].audio][:_MOST_CLUSTERED] for own in (first, second)]
        if not all(heard) or not is_available():
            return False
        ours, theirs = (self._embedded(rows, own).mean(0) for own in heard)
        return bool(ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) > _SAME_CENTRE)

    def _people(self, rows: list[Outcome]) -> list[list[int]]:
        """Each person's clips, the longest speaker first. A label that we guessed yields to the voice."""
        groups: dict[tuple[str | None, int], list[int]] = defaultdict(list)
        for place, (clip, encoded) in enumerate(rows):
            if encoded:
                groups[clip.speaker and name_key(clip.speaker), self._voices.get(encoded.audio_key, 1)].append(place)
        people: list[list[int]] = []
        for own in sorted(groups.values(), key=lambda own: (_is_guessed(rows[own[0]][0]), -_seconds(rows, own).sum())):
            alike = (one for one in people if _is_guessed(rows[own[0]][0]) and self._sound_alike(rows, one, own))
            if person := next(alike, None):
                person += own
            else:
                people.append(own)
        return sorted(people, key=lambda own: -_seconds(rows, own).sum())

    def of_one_person(self, rows: list[Outcome], wanted: str) -> list[Outcome]:
        """The clips of all sources, of which only one person's are kept, under one name."""
        if not (people := self._people(rows)):
            return rows
        names = [rows[own[0]][0].speaker or "voice" for own in people]
        minutes = [_seconds(rows, own).sum() / 60 for own in people]
        listed = some(
            (
                f"{name} ({length:.1f} minutes, such as {rows[own[0]][0].id})"
                for name, length, own in zip(names, minutes, people, strict=True)
            )
        )
        keys = list(map(name_key, names))
        if name_key(wanted) in keys:
            chosen = keys.index(name_key(wanted))
        elif wanted == MAIN and minutes[0] >= _MAIN_SHARE * sum(minutes):
            chosen = 0
        else:
            problem = "No one has two thirds of the speech" if wanted == MAIN else f"No speaker is named {wanted}"
            raise GepardError(
                f"{problem}. The voices are {listed}. Choose one with keep_speaker=NAME, or with keep_voice=N where "
                "they share a name. keep_speaker=null keeps them all. In a recipe, put corpus. before these."
            )
        if len(people) > 1:
            self._notes.append(f"The voices are {listed}. Kept only {names[chosen]}; keep_speaker= chooses another.")
        kept = set(people[chosen])
        detail = f"keep_speaker={wanted} keeps only {names[chosen]}"
        return [
            (replace(clip, speaker=names[chosen]), encoded)
            if place in kept
            else (clip.rejected(ANOTHER_VOICE, detail), None)
            for place, (clip, encoded) in enumerate(rows)
        ]


def _is_guessed(clip: Clip) -> bool:
    return clip.speaker is None or clip.is_speaker_guessed
