"""`dataset`: recordings, or a tokenised dataset, as a corpus."""

from pathlib import Path
from typing import Any

from pydantic import model_validator

from gepard_train import console
from gepard_train.audio.codecs import short_name
from gepard_train.audio.judge_files import check_recogniser
from gepard_train.corpus.config import CorpusConfig
from gepard_train.corpus.edits import edits_file
from gepard_train.corpus.report import Report
from gepard_train.corpus.selection import WRONG_TRANSCRIPT
from gepard_train.fsq import FRAME_RATE
from gepard_train.model.sources import find_checkpoint
from gepard_train.settings import with_defaults
from gepard_train.stages.inspect import remove_stale_pages
from gepard_train.stages.result import Result

_LISTED = 10


class Config(CorpusConfig):
    out: Path = Path("runs/corpus")
    """The corpus's folder. The same command again brings it up to date."""
    codec_of: str | None = None
    """A checkpoint whose codec to use, unless codec is given."""
    overwrite: bool = False
    """Replace a corpus that was made from other sources or with another codec. It implies shrink."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_edits(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """So that a recipe counts the file among its inputs, and sees when it changes."""
        own = edits_file(Path(keys.get("out") or cls.model_fields["out"].default))
        return keys | {"edits": own} if not keys.get("edits") and own.is_file() else keys

    def look_up(self, prefix: str = "") -> None:
        if self.check.enabled:
            check_recogniser(self.check.recogniser, "check.recogniser")


def _list_wrong_transcripts(report: Report) -> None:
    wrong = [row for row in report.rejected if row["reason"] == WRONG_TRANSCRIPT]
    if wrong:
        console.say(f"{len(wrong):,} clips were set aside, because their transcripts do not match the audio:")
    for row in wrong[:_LISTED]:
        console.say(f"  {row['file']}" + (f", line {row['line']}" if row["line"] else "") + f": {row['detail']}")


def run(config: Config) -> Result:
    from gepard_train.corpus.building import build_corpus

    # 1. Check the transcript checker's name, and choose the codec.
    config = with_defaults(config, {"shrink": config.overwrite})
    config.look_up()
    if config.codec_of and not config.codec:
        codec_id = find_checkpoint(config.codec_of, "codec_of").config.codec_id
        config = config.model_copy(update={"codec": short_name(codec_id)})

    # 2. Read the sources, screen and encode their clips, and write the corpus.
    report = build_corpus(config, config.out, config.overwrite)
    remove_stale_pages(config.out)

    # 3. Report what was kept and what was not.
    if config.edits:
        console.say(f"The edits in {config.edits} were laid over the sources.")
    for note in report.notes:
        console.say(note)
    _list_wrong_transcripts(report)
    if report.rejected:
        console.say(f"Rejected {report.rejections()}. {config.out / 'report.json'} lists them all.")
    minutes = report.frames / FRAME_RATE / 60
    summary = (
        f"{config.out}: kept {report.kept:,} clips ({minutes:,.1f} minutes, {report.validation:,} for validation), "
        f"rejected {len(report.rejected):,}."
    )
    return Result(config.out, summary, {"clips": report.kept, "minutes": minutes, "rejected": len(report.rejected)})
