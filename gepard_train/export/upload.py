"""Putting an upload's files on the Hub in one commit, so that a repo holds all of it or none."""

import hashlib
import io
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import parse_ratelimit_headers

from gepard_train import console
from gepard_train.errors import GepardError, Interrupted, causes_of, first_line, require, some
from gepard_train.export.card import CARD_FILE
from gepard_train.export.payload import Payload
from gepard_train.scrubbing import TOKEN

# Seconds before each further attempt. The client retries some requests itself, but not the commit.
_WAITS = (2, 8, 30)
_LONGEST_WAIT = 300


class Destination(NamedTuple):
    repo: str
    private: bool
    overwrite: bool


class Uploaded(NamedTuple):
    url: str
    commit: str
    private: bool


def _is_same(content: Path | bytes, size: int, remote: RepoFile | None) -> bool:
    if remote is None or remote.size != size:
        return False
    start = hashlib.sha256() if remote.lfs else hashlib.sha1(b"blob %d\0" % size)  # The second is git's.
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        own = hashlib.file_digest(file, lambda: start).hexdigest()
    return own == (remote.lfs.sha256 if remote.lfs else remote.blob_id)


def _attempt(api: HfApi, payload: Payload, to: Destination) -> Uploaded:
    """Safe to repeat: it commits only what differs, and only onto the commit that it looked at."""
    where: dict[str, Any] = {"repo_id": to.repo, "repo_type": payload.kind}
    if isinstance(card := payload.files.get(CARD_FILE), bytes):  # The commit would, but only after the gigabytes.
        api._validate_yaml(card.decode(), repo_type=payload.kind)
    url = str(api.create_repo(**where, private=to.private, exist_ok=True))
    info = api.repo_info(**where)
    require(
        info.private or not to.private,
        f"{to.repo} exists and is public, so nothing was uploaded. Add private=false, or choose another repo=.",
    )
    listing = api.list_repo_tree(**where, recursive=True, revision=info.sha)
    remote = {entry.path: entry for entry in listing if isinstance(entry, RepoFile)}
    new = [name for name, own in payload.files.items() if not _is_same(own, payload.size_of(name), remote.get(name))]
    stale = [name for name in remote if name not in payload.files and payload.replaces(name)]
    lost = [name for name in new if name in remote] + stale
    require(
        to.overwrite or not lost,
        f"{to.repo} already has {some(lost)}, which this would replace. Add overwrite=true, or choose another repo=.",
    )
    if not new and not stale:
        return Uploaded(url, str(info.sha), bool(info.private))
    additions = [CommitOperationAdd(name, payload.files[name]) for name in new]
    api.preupload_lfs_files(**where, additions=additions, free_memory=False)
    ignored = [addition.path_in_repo for addition in additions if addition._should_ignore]
    require(not ignored, f"The .gitignore of {to.repo} would drop {some(ignored)} without a word. Remove it there.")
    operations: list[CommitOperation] = [*additions, *map(CommitOperationDelete, stale)]
    done = api.create_commit(
        **where, operations=operations, commit_message="Upload with gepard-train", parent_commit=info.sha
    )
    return Uploaded(url, done.oid, bool(info.private))


def _answer(error: Exception) -> tuple[int | None, int]:
    """The HTTP status behind an error, if there is one, and the seconds that the Hub asked us to wait."""
    for cause in causes_of(error):
        if (response := getattr(cause, "response", None)) is not None:
            wait = response.headers.get("Retry-After", "")
            # The Hub sends RateLimit with every answer, and it is a wait only with a 429.
            limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
            return response.status_code, max(
                int(wait) if wait.isdecimal() else 0, limit.reset_in_seconds if limit else 0
            )
    status = re.search(r"\(([45]\d\d) [A-Z]", str(error))  # Xet's client has it only in the message.
    return status and int(status[1]), 0


def _explained(error: Exception, status: int | None, repo: str) -> str:
    if status == 400:
        return f"The Hub rejects the upload ({_reason(error)}). Correct that; license= must be an id that it knows."
    if status == 401:
        return "The Hub does not accept the token. Run `hf auth login`, or correct HF_TOKEN, which goes before that."
    if status == 403:
        return (
            f"The Hub refuses to let this token write to {repo} ({_reason(error)}). Check the owner's name and its "
            "storage, and that the token has write access."
        )
    if status == 412:
        return f"Someone else changed {repo} during the upload. Look at their change, then give the command again."
    if status == 429:
        return "The Hub is limiting this account's requests (429). Give the command again later."
    return f"The upload to {repo} failed ({_reason(error)}). Check the network, then give the command again."


def _reason(error: Exception) -> str:
    said = next(filter(None, (getattr(cause, "server_message", None) for cause in causes_of(error))), None)
    text = said or (" ".join(str(error).split()) if isinstance(error, ValueError) else first_line(error))
    return TOKEN.sub("[token]", re.sub(r"\?\S+", "", " ".join(text.split())))[:300]  # A query may be a signature.


def upload(payload: Payload, to: Destination, token: str) -> Uploaded:
    api, waits = HfApi(token=token, library_name="gepard-train"), list(_WAITS)
    while True:
        try:
            return _attempt(api, payload, to)
        except (GepardError, FileNotFoundError, PermissionError):
            raise
        except OfflineModeIsEnabled:
            raise GepardError("HF_HUB_OFFLINE is set, so nothing can be uploaded. Unset it.") from None
        except KeyboardInterrupt:
            raise Interrupted(f"Interrupted. {to.repo} has either all of the upload or none of it.") from None
        except Exception as error:  # The client raises unrelated types for HTTP, transport and Xet faults.
            status, asked = _answer(error)
            may_pass = status is None or status in (408, 429) or status >= 500
            if not (may_pass and waits and asked <= _LONGEST_WAIT):
                raise GepardError(
                    f"{_explained(error, status, to.repo)} The repo has either all of the upload or none of it."
                ) from error
            wait = max(waits.pop(0), asked)
            console.say(f"The upload was broken off ({status or _reason(error)}). Trying again in {wait} s.")
            time.sleep(wait)
