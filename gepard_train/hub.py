"""Finding a model: a local folder, or a name on the Hugging Face Hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gepard_train.errors import GepardError, first_line

HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+(@[\w./-]+)?")
# In a model's repo, the folder with a run to resume. It is several times the model's size, and no part of it.
SNAPSHOT_FOLDER = "resume"


def is_hub_name(name: str) -> bool:
    """`owner/name[@revision]`, unless `owner` is a folder here, or `runs`: then it is a mistyped path."""
    owner = name.partition("/")[0]
    return bool(HUB_NAME.fullmatch(name)) and owner != "runs" and not Path(owner).exists()


def split_revision(name: str) -> tuple[str, str | None]:
    repo, _, revision = name.partition("@")
    return repo, revision or None


@contextmanager
def download_errors(name: str) -> Iterator[None]:
    try:
        yield
    except GepardError:
        raise
    except Exception as error:  # The client raises unrelated types for HTTP, transport and cache faults.
        raise GepardError(
            f"'{name}' is not a local path and could not be fetched from the Hugging Face Hub "
            f"({first_line(error)}). Check the spelling and the network; for a private repo, run `hf auth login`."
        ) from error


def download_file(name: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    repo, revision = split_revision(name)
    with download_errors(name):
        return Path(hf_hub_download(repo, filename, revision=revision))


def locate(name: str | Path, key: str, patterns: Sequence[str] = ("*.json", "*.txt", "*.safetensors")) -> Path:
    """The local path that `name` stands for. Only files that match `patterns` are downloaded."""
    path = Path(name).expanduser()
    if str(name) and path.exists():
        return path
    if isinstance(name, Path) or not is_hub_name(name):
        raise GepardError(f"{key}={name} does not exist. Give a local path, or a Hub name such as owner/model.")
    from huggingface_hub import snapshot_download

    repo, revision = split_revision(name)
    with download_errors(name):
        # The large Whisper repos hold their weights a second time, in fp32.
        unwanted = ["*.fp32*", f"{SNAPSHOT_FOLDER}/*"]
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns), ignore_patterns=unwanted))
