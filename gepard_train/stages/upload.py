"""`upload`: a checkpoint or a corpus, on the Hugging Face Hub."""

import sys
from pathlib import Path

from pydantic import Field

from gepard_train import console, hub
from gepard_train.corpus.store import Corpus
from gepard_train.errors import GepardError, require, some
from gepard_train.export import card, payload, verify
from gepard_train.export.contents import find_contents
from gepard_train.export.payload import Payload
from gepard_train.model.config import read_metadata
from gepard_train.scrubbing import scrubbed
from gepard_train.settings import Settings
from gepard_train.stages.result import Result

_MAX_CARD_BYTES = 1 << 20


class Config(Settings):
    repo: str
    """Where to put it: owner/name. It is created if need be."""
    checkpoint: str | None = None
    """A merged checkpoint: a folder, a finished run or a Hub name."""
    corpus: str | None = None
    """A corpus, to upload as a dataset instead."""
    private: bool = True
    """false creates a public repo, or agrees to upload to one."""
    evaluation: Path | None = None
    """The out= of `gepard-train eval` on these weights, for the card."""
    license: str | None = Field(default=None, pattern=r"^[a-z0-9][a-z0-9.+-]{0,40}$")
    """The Hub's id of the licence that you give, such as apache-2.0 or cc-by-4.0."""
    card: Path | None = None
    """A Markdown file to upload in place of the card that is made for you."""
    snapshot: str | None = None
    """A run's folder, or true for the checkpoint's own: adds its newest step, for resuming elsewhere."""
    dry_run: bool = False
    """Check everything, list the files and print the card. Nothing is sent."""
    overwrite: bool = False
    """Replace what the repo holds. Its history keeps the old files."""


def _check_keys(config: Config) -> None:
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    require(bool(config.checkpoint) != bool(config.corpus), "Give either checkpoint= or corpus=, and not both.")
    require(
        config.checkpoint or not (config.evaluation or config.snapshot),
        "evaluation= and snapshot= go with checkpoint=. Leave them out for a corpus.",
    )
    require(
        not config.card or not (config.evaluation or config.license),
        "card= replaces the card that evaluation= and license= go into. Print that one with dry_run=true, and edit it.",
    )
    try:
        validate_repo_id(config.repo)
        if not hub.HUB_NAME.fullmatch(config.repo):
            raise HFValidationError
    except HFValidationError:
        raise GepardError(f"repo={config.repo} is not a repo's name. Give owner/name, with no @revision.") from None


def _own_card(path: Path) -> bytes:
    size = path.stat().st_size if path.is_file() else 0
    require(0 < size <= _MAX_CARD_BYTES, f"card={path} is missing, empty or over 1 MB. Give a Markdown file.")
    try:
        return path.read_bytes().decode("utf-8-sig").encode()  # After a byte order mark, the Hub sees no metadata.
    except UnicodeDecodeError:
        raise GepardError(f"card={path} is not UTF-8 text. Save it as UTF-8.") from None


def _of_checkpoint(config: Config, name: str) -> tuple[Payload, list[Path], str]:
    found = find_contents(name, with_weights=True)
    verify.check(found, f"Nothing was uploaded, since {found.source.name}")
    evaluation = card.for_card(config.evaluation, found.source) if config.evaluation else None
    text = card.of_model(config.repo, found, scrubbed(read_metadata(found.folder)), evaluation, config.license)
    files, folders = payload.checkpoint_files(found.folder), [found.folder]
    if config.snapshot and config.snapshot.lower() != "false":
        run = found.folder.resolve().parent if config.snapshot.lower() == "true" else Path(config.snapshot).expanduser()
        files, folders = files | payload.snapshot_files(run), [*folders, run]
    for caution in verify.cautions(found):
        console.say(caution)
    return Payload("model", files), folders, text


def _of_corpus(config: Config, name: str) -> tuple[Payload, list[Path], str]:
    corpus = Corpus(name)
    text = card.of_corpus(config.repo, corpus, config.license)
    return Payload("dataset", payload.corpus_files(corpus)), [corpus.folder], text


def run(config: Config) -> Result:
    from huggingface_hub import get_token

    _check_keys(config)
    own_card, token = config.card and _own_card(config.card), get_token()
    require(
        token or config.dry_run, "There is no Hub token. Run `hf auth login`, or set HF_TOKEN to one that can write."
    )
    gather = _of_checkpoint if config.checkpoint else _of_corpus
    packed, folders, text = gather(config, str(config.checkpoint or config.corpus))
    if others := list(payload.left_out(folders[0], packed)):
        console.say(f"Left out: {some(others)}.")
    packed.files[card.CARD_FILE] = content = own_card or text.encode(errors="replace")
    packed.check_is_clean(token, folders)
    sizes = {name: packed.size_of(name) for name in packed.files}
    console.say(f"{len(sizes)} files, {sum(sizes.values()) / 1e6:,.1f} MB, for {config.repo}:")
    console.say("\n".join(f"{size:>16,}  {name}" for name, size in sizes.items()))
    if config.dry_run:
        console.say(f"Nothing was sent. A new repo would be {'private' if config.private else 'public'}. The card:")
        sys.stdout.buffer.write(content)  # Not in the terminal's encoding: it may be on its way to a file.
        return Result(None)
    from gepard_train.export.upload import Destination, upload

    done = upload(packed, Destination(config.repo, config.private, config.overwrite), str(token))
    if done.private and not config.private:
        console.say("The repo was private before, and stays so. Its settings page can make it public.")
    return Result(
        None, f"It is at {done.url} ({'private' if done.private else 'public'}), as {config.repo}@{done.commit}."
    )
