"""The last stage of `recipe=voice`: a few held-out texts as WAV files, before and after training."""

from pathlib import Path

from pydantic import PositiveInt

from gepard_train import files
from gepard_train.corpus.store import Corpus
from gepard_train.model.default_voice import baked_voice
from gepard_train.model.sources import find_checkpoint
from gepard_train.settings import Settings
from gepard_train.stages.result import Result
from gepard_train.synthesis.inputs import MAX_CHARACTERS

_TEXTS_FILE = "texts.txt"


class Config(Settings):
    checkpoint: str
    """The fine-tune."""
    baseline: str
    """The model that it was trained from. It clones the same voice."""
    corpus: str
    """Gives the texts, and the real speech."""
    out: Path
    """The folder to write."""
    limit: PositiveInt = 3
    """How many texts."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""


def run(config: Config) -> Result:
    from gepard_train.audio.writing import write_wav
    from gepard_train.synthesis.api import load

    files.check_output_folder(config.out, "such samples", (config.out / _TEXTS_FILE).is_file())
    corpus = Corpus(config.corpus)
    rows = [*corpus.validation_rows[: config.limit], *corpus.training_rows[: config.limit]][: config.limit]
    texts = [corpus.value(row, "text")[:MAX_CHARACTERS] for row in rows]
    voice = baked_voice(find_checkpoint(config.checkpoint))
    with files.atomic_folder(config.out) as folder:
        for name, checkpoint in {"before": config.baseline, "after": config.checkpoint}.items():
            model = load(checkpoint, config.device)
            for number, speech in enumerate(model.generate(texts, voice and voice.codes, seed=0), 1):
                speech.save(folder / f"{number}-{name}.wav")
        for number, row in enumerate(rows, 1):
            write_wav(folder / f"{number}-real.wav", model.codec.decode(corpus.codes(row)))
        files.write_text(folder / _TEXTS_FILE, "\n".join(texts) + "\n")
        files.carry_over(config.out, folder, lambda name: (folder / name).exists())
    return Result(
        config.out,
        f"Listen in {config.out}: 1-before.wav is the base model, 1-after.wav the fine-tune, and 1-real.wav the "
        "speaker through the codec.",
    )
