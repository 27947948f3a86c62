from pathlib import Path

from gepard_train import console
from gepard_train.corpus.config import CorpusConfig
from gepard_train.fsq import FRAME_RATE


class Config(CorpusConfig):
    out: Path = Path("runs/corpus")
    """The corpus's folder. The same command again brings it up to date."""
    overwrite: bool = False
    """Replace a corpus that was made from other sources or with another codec."""


def run(config: Config) -> None:
    from gepard_train.corpus.building import build_corpus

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
