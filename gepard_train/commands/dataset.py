from pathlib import Path

from gepard_train import console
from gepard_train.audio.codecs import short_name
from gepard_train.corpus.config import CorpusConfig
from gepard_train.fsq import FRAME_RATE
from gepard_train.model.sources import find_checkpoint

# A recipe leaves the corpus in place, and only new recordings are encoded.
UPDATES_ITS_RESULT = True


class Config(CorpusConfig):
    out: Path = Path("runs/corpus")
    """The corpus's folder. The same command again brings it up to date."""
    codec_of: str | None = None
    """A checkpoint whose codec to use, unless codec is given."""
    overwrite: bool = False
    """Replace a corpus that was made from other sources or with another codec."""


def run(config: Config) -> None:
    from gepard_train.corpus.building import build_corpus

    if config.codec_of and not config.codec:
        config = config.model_copy(
            update={"codec": short_name(find_checkpoint(config.codec_of, "codec_of").config.codec_id)}
        )
    report = build_corpus(config, config.out, config.overwrite)
    for note in report.notes:
        console.say(note)
    if report.rejected:
        console.say(f"Rejected {report.rejections()}. {config.out / 'report.json'} lists them all.")
    minutes = report.frames / FRAME_RATE / 60
    print(
        f"{config.out}: kept {report.kept:,} clips ({minutes:,.1f} minutes, {report.validation:,} for validation), "
        f"rejected {len(report.rejected):,}."
    )
