"""The demo's last stage: speak sentences that were never trained on, and measure them."""

from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from gepard_train import hub
from gepard_train.settings import Settings
from gepard_train.stages.result import Result


class Config(Settings):
    checkpoint: str
    reference: Path
    out: Path
    recogniser: str
    sentences: Literal["test", "development"] = "test"
    limit: PositiveInt | None = None


def fetch(config: Config) -> None:
    hub.locate(config.recogniser, "recogniser")


def run(config: Config) -> Result:
    from gepard_train.demo import phrases
    from gepard_train.demo.samples import speak_and_measure

    texts = phrases.held_out_test() if config.sentences == "test" else phrases.held_out_development()
    result = speak_and_measure(
        config.checkpoint, texts[: config.limit], config.reference, config.recogniser, config.out
    )
    return Result(
        config.out,
        f"WER {result['wer']:.1%} ({result['errors']} errors in {result['words']} words, {config.recogniser}) on "
        f"{len(result['samples'])} sentences never trained on. Listen to them in {config.out}.",
        {"wer": result["wer"]},
    )
