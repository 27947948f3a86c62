"""The first stage of `recipe=builtin`: synthetic speech as codes, and the pronouncing dictionary."""

from pathlib import Path

from pydantic import PositiveInt

from gepard_train import files
from gepard_train.errors import import_extra
from gepard_train.settings import Settings
from gepard_train.stages.result import Result


class Config(Settings):
    out: Path
    shards: PositiveInt
    """Hundreds of texts for Piper to speak. A hundred make about 8 minutes."""
    uses: PositiveInt
    """How many pseudo-speakers say each of them."""


def check(config: Config) -> None:
    import_extra("piper", "demo")


def run(config: Config) -> Result:
    from gepard_train.builtin import corpus, dictionary, speech

    speech.speak(config.out / "shards", config.shards)
    files.write_text(config.out / "pronunciations.txt", "\n".join(dictionary.dictionary_lines()) + "\n")
    clips = corpus.by_pseudo_speakers(speech.utterances(config.out / "shards", config.shards), config.uses)
    corpus.write_parquet(clips, config.out / "speech.parquet")
    speech.write_default_voice(config.out / "ljspeech.wav")
    return Result(config.out, f"The speech and the dictionary are in {config.out}.")
