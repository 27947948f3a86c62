"""What can be told only from a manifest's rows together: how it counts channels, and whose its times and paths are."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path, PurePosixPath

from gepard_train.audio.decoding import seconds_of
from gepard_train.corpus.readers.clip import Clip
from gepard_train.corpus.readers.folder import Folder

_ROWS_TO_TELL = 50
# A clip that was cut out may have been given a margin.
_MOST_MARGIN_SECONDS = 1.0


def _is_already_cut(clip: Clip) -> bool:
    """Whether the file lasts as long as the segment, in seconds or in milliseconds."""
    if clip.end is None or not isinstance(clip.audio, Path) or not (seconds := seconds_of(clip.audio)):
        return False
    span = clip.end - clip.start
    return min(abs(span - seconds), abs(span / 1_000 - seconds)) <= _MOST_MARGIN_SECONDS


def _whole(clip: Clip) -> Clip:
    return replace(clip, id=clip.id.removesuffix(f"@{clip.start:g}"), start=0.0, end=None)


def without_source_times(clips: Iterable[Clip], notes: list[str]) -> Iterable[Clip]:
    """Clips that were cut already often keep their times in the long recording. Those must not cut them again."""
    rest = iter(clips)
    head = list(islice(rest, _ROWS_TO_TELL))
    timed = [clip for clip in head if clip.end is not None and isinstance(clip.audio, Path)]
    uses = Counter(clip.audio for clip in timed)
    cut = [clip for clip in timed if uses[clip.audio] == 1 and _is_already_cut(clip)]
    # Times that fit inside their files may be meant, to trim them.
    overshoots = any(isinstance(c.audio, Path) and (c.end or 0) > (seconds_of(c.audio) or 0) + 0.1 for c in cut)
    if len(cut) <= len(timed) / 2 or not overshoots:
        return chain(head, rest)
    notes.append("The recordings are cut already, each to the length of its row, so the rows' times were not used.")
    return (_whole(clip) if _is_already_cut(clip) else clip for clip in chain(head, rest))


def with_own_channels(clips: list[Clip]) -> list[Clip]:
    """Channels that are numbered 1 and 2 count from 1. Unless the rows name speakers, each channel is one."""
    channels = {clip.channel for clip in clips if clip.channel is not None}
    first = int(2 in channels and 0 not in channels)

    def own(clip: Clip, channel: int) -> Clip:
        if len(channels) > 1 and (clip.speaker is None or clip.is_speaker_guessed):
            clip = replace(clip, speaker=f"channel {channel + first}", is_speaker_guessed=False)
        return replace(clip, channel=channel, id=f"{clip.id}#{channel}" if channel else clip.id)

    return [clip if clip.channel is None else own(clip, clip.channel - first) for clip in clips]


def from_a_renamed_folder(clips: list[Clip], folder: Folder, manifest: Path, notes: list[str]) -> list[Clip]:
    """If every row names one folder that is not here, its files are sought by their names alone."""
    if not clips or any(not clip.problem or clip.problem[0] != "missing audio" for clip in clips):
        return clips
    names = [PurePosixPath(clip.id.replace("\\", "/")) for clip in clips]
    is_absolute = names[0].is_absolute() or ":" in clips[0].id[:2]
    if not is_absolute or len({name.parent for name in names}) > 1:
        return clips
    found = [
        folder.attach_audio(replace(clip, id="", problem=None), name.name, manifest.parent)
        for clip, name in zip(clips, names, strict=True)
    ]
    if sum(clip.problem is None for clip in found) <= len(clips) / 2:
        return clips
    notes.append(f"{manifest} names the folder {names[0].parent}, which is not here. Its files were found by name.")
    return found
