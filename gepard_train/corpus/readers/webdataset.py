"""WebDataset: tar files in which a recording and its labels follow one another. They are streamed, not unpacked."""

import json
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path, PurePosixPath

from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers.archives import archive_errors
from gepard_train.corpus.readers.clip import Clip, Part, Reading, clean
from gepard_train.corpus.readers.folder import is_audio
from gepard_train.corpus.readers.records import with_labels
from gepard_train.corpus.readers.shards import Shard
from gepard_train.corpus.readers.text_files import split_lines
from gepard_train.errors import GepardError, require

ENDINGS = (".tar", ".tar.gz", ".tgz")
_LARGEST_MEMBER = 256 << 20
_MEMBERS_TO_TELL = 12


def _members(shard: Shard) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
    with archive_errors(shard.name), shard.open() as file, tarfile.open(fileobj=file, mode="r|*") as tar:
        yield from ((member, tar) for member in tar if not PurePosixPath(member.name).name.startswith("._"))


def _key(name: str) -> str:
    return name.rpartition(".")[0]


def is_webdataset(shard: Shard) -> bool:
    """A folder that was packed whole has entries for its folders, or has its files in any order."""
    members = [member for member, _ in islice(_members(shard), _MEMBERS_TO_TELL)]
    samples = [[one.name for one in group] for _, group in groupby(members, lambda member: _key(member.name))]
    whole = samples[:-1] if len(members) == _MEMBERS_TO_TELL else samples
    paired = sum(any(map(is_audio, names)) and any(n.endswith((".json", ".txt")) for n in names) for names in whole)
    return all(member.isfile() for member in members) and paired > len(whole) / 2


def _clip(shard: Shard, key: str, contents: dict[str, bytes], config: ReaderConfig) -> Clip:
    clip = Clip(f"{shard.name}/{key}", None, key, audio=contents.get("audio"))
    if clip.audio is None:
        return clip.rejected("missing audio", "no recording is next to it in the shard")
    if len(contents) == 1:
        return clip.rejected("no transcript", "no .txt or .json is next to it in the shard")
    try:
        clip = with_labels(clip, json.loads(contents.get("json", b"{}")), config)
        if "txt" in contents and not clip.text:
            clip = replace(clip, text=clean(" ".join(split_lines(contents["txt"], Path(clip.file), config.encoding))))
    except (ValueError, RecursionError, GepardError) as error:
        return clip.rejected("malformed row", f"its labels cannot be read ({error}); correct them")
    return clip


def _read_shards(shards: list[Shard], config: ReaderConfig) -> Iterator[Clip]:
    for shard in shards:
        for key, members in groupby(_members(shard), lambda pair: _key(pair[0].name)):
            contents = {}
            for member, tar in members:
                require(member.size <= _LARGEST_MEMBER, f"{shard.name} holds {member.name}, of over 256 MB. Unpack it.")
                kind = "audio" if is_audio(member.name) else member.name.rpartition(".")[2].lower()
                if kind in ("audio", "json", "txt") and member.isfile() and (file := tar.extractfile(member)):
                    with archive_errors(shard.name):
                        contents[kind] = file.read()
            if contents:
                yield _clip(shard, key, contents, config)


def reading_of(shards: list[Shard], config: ReaderConfig) -> Reading:
    def parts() -> list[Part]:
        return [Part(shard.identity(config), partial(_read_shards, [shard], config)) for shard in shards]

    return Reading("webdataset", _read_shards(shards, config), None, parts=parts)
