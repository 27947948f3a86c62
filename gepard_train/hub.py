"""Finding a model: a local folder, or a name on the Hugging Face Hub."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gepard_train.errors import GepardError, causes_of, first_line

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


def _explained(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    def is_from(kind: type[Exception]) -> bool:
        return any(isinstance(cause, kind) for cause in causes_of(error))

    repo, revision = split_revision(name)
    if is_from(errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on its page on the Hugging Face Hub, then run `hf auth login`."
    if is_from(errors.RevisionNotFoundError):
        return f"{repo} has no revision '{revision}'. After the @, give a branch, a tag or a commit that it has."
    if is_from(errors.RepositoryNotFoundError):
        return (
            f"'{name}' is not a local path, and the Hugging Face Hub has no such repo. Check the spelling; for a "
            "private repo, run `hf auth login`."
        )
    if is_from(errors.RemoteEntryNotFoundError):
        missing = re.search(r"/resolve/[^/]+/(\S+?)\.?(\s|$)", str(error))
        return f"{repo} has no {missing[1] if missing else 'file that is needed'}. Check that it is the right repo."
    return (
        f"'{name}' is not a local path and could not be fetched from the Hugging Face Hub ({first_line(error)}). "
        "Check the spelling and the network; for a private repo, run `hf auth login`."
    )


@contextmanager
def download_errors(name: str) -> Iterator[None]:
    try:
        yield
    except GepardError:
        raise
    except Exception as error:  # The client raises unrelated types for HTTP, transport and cache faults.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise GepardError(_explained(name, error)) from error


def download_file(name: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    repo, revision = split_revision(name)
    with download_errors(name):
        return Path(hf_hub_download(repo, filename, revision=revision))


def _download_by_name(repo: str, revision: str | None, patterns: list[str], unwanted: list[str]) -> Path | None:
    """File by file, as transformers does. A mirror may serve a branch, and not list the commit that it names."""
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.utils import filter_repo_objects

    listed = list_repo_files(repo, revision=revision)
    names = filter_repo_objects(listed, allow_patterns=patterns, ignore_patterns=unwanted)
    folders = {Path(hf_hub_download(repo, name, revision=revision)).parents[name.count("/")] for name in names}
    # Several would mean that the branch moved meanwhile, and the files do not belong together.
    return folders.pop() if len(folders) == 1 else None


def locate(name: str | Path, key: str, patterns: Sequence[str] = ("*.json", "*.txt", "*.safetensors")) -> Path:
    """The local path that `name` stands for. Only files that match `patterns` are downloaded."""
    path = Path(name).expanduser()
    if str(name) and path.exists():
        return path
    if isinstance(name, Path) or not is_hub_name(name):
        raise GepardError(f"{key}={name} does not exist. Give a local path, or a Hub name such as owner/model.")
    from huggingface_hub import errors, snapshot_download

    repo, revision = split_revision(name)
    with download_errors(name):
        # The large Whisper repos hold their weights a second time, in fp32.
        unwanted = ["*.fp32*", f"{SNAPSHOT_FOLDER}/*"]
        wanted = list(patterns)
        try:
            return Path(snapshot_download(repo, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            is_unlisted = type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404
            if is_unlisted and (folder := _download_by_name(repo, revision, wanted, unwanted)):
                return folder
            raise
