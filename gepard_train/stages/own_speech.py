"""A stage of the new-language recipe: the starting model's own English, to replay where the user has no corpus."""

from itertools import cycle, islice
from pathlib import Path

from pydantic import PositiveInt

from gepard_train import console, fsq
from gepard_train.model.sources import find_checkpoint
from gepard_train.settings import Settings
from gepard_train.stages.result import Result

# Hotter than serving, since a model that trains on its own cold samples grows colder still. Guidance keeps the words.
_SAMPLING = {"temperature": 0.6, "cfg_scale": 2.0}


class Config(Settings):
    checkpoint: str
    """The model that speaks."""
    out: Path
    """The Parquet file to write, which `dataset` reads."""
    replay: Path | None = None
    """What the recipe will replay. If that is not this file, nothing is spoken."""
    clips: PositiveInt = 800
    """How many to speak."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""


def run(config: Config) -> Result:
    if config.replay != config.out:
        return Result(None, "The model's own speech is not needed.")
    from gepard_train.corpus.tokenised import Clip, write_parquet
    from gepard_train.methods.distil import english_texts, invented_voices
    from gepard_train.synthesis.api import load
    from gepard_train.synthesis.config import Sampling
    from gepard_train.synthesis.samples import Prompt, generate

    source = find_checkpoint(config.checkpoint)
    model, texts = load(source.folder, config.device), english_texts()
    voices = invented_voices(model, texts, 0) if source.config.slots else [None]
    turns = islice(zip(cycle(texts), cycle(voices)), config.clips)
    sampling = Sampling.model_validate(_SAMPLING)
    prompts = [
        Prompt(text, voice, (number,), sampling, source.english_tag) for number, (text, voice) in enumerate(turns)
    ]
    clips = []
    with console.progress("speaking", len(prompts), "clips") as bar:
        for sample in generate(model, prompts):
            if sample.stopped:
                prompt = sample.prompt
                clips.append(Clip(prompt.voice.name if prompt.voice else None, prompt.text, fsq.pack(sample.codes)))
            bar.update()
    write_parquet(clips, source.config.codec_id, config.out)
    return Result(config.out, f"{len(clips):,} clips of the starting model's own speech are in {config.out}.")
