"""`merge`: any checkpoint or adapter, as one folder that vLLM can serve."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gepard_train import console, files
from gepard_train.audio import codecs
from gepard_train.errors import require
from gepard_train.export import verify, voices
from gepard_train.export.contents import Contents
from gepard_train.model.config import GEPARD_FILE, GepardConfig, read_metadata
from gepard_train.model.default_voice import DefaultVoice, voice_file, voice_of
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.settings import Settings
from gepard_train.stages.result import Result
from gepard_train.synthesis.reading import read_lexicon


class Config(Settings):
    checkpoint: str
    """A run, one of its checkpoint-N folders, an adapter (upstream's too), a whole checkpoint, or a Hub name."""
    out: Path = Path("runs/merged")
    """The folder to write."""
    base: str | None = None
    """Where the adapter's base is now, if it has moved."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """What to save in. Unset: as the base was, or float32 if that would round away what was learnt."""
    voice: str = "auto"
    """The default voice, the only one in vLLM-Omni: a recording, a file from `enrol`, auto (the run's) or none."""
    codec: str | None = None
    """For a model trained with a .nemo file: that same codec's Hub name, or nanocodec, which vLLM-Omni needs."""
    strength: float = Field(default=1.0, ge=0, le=2)
    """Scales what the adapter learnt: 0 is its base, and 1 the run's result. Less than 1 forgets less."""
    lexicon: Path | None = None
    """A file of respellings, with lines like `Nguyen = win`, for the export to carry."""
    overwrite: bool = False
    """Replace a checkpoint that is already at out."""

    def check_offline(self, prefix: str = "") -> None:
        read_lexicon(self.lexicon)


def _codec_id(name: str, current: str) -> str:
    new = codecs.codec_id(name)
    require(
        current.partition("@")[0] == new or (current.endswith(".nemo") and new != codecs.BUILTIN_ID),
        f"codec={name} is not the codec that the model was trained with, {current}. codec= only gives a .nemo file "
        "its Hub name; leave it out.",
    )
    return new


def _check_out(config: Config, source: Source) -> None:
    source.check_outside(config.out)
    if files.is_vacant(config.out):
        return
    if source.is_adapter:  # Its run needs the base for as long as it lives.
        source.base(config.base).check_outside(config.out)
    weights = [path.name for path in config.out.glob("*.safetensors")]
    is_ours = weights == ["model.safetensors"] and (config.out / GEPARD_FILE).is_file()
    files.check_output_folder(config.out, "a merged checkpoint", is_ours)
    require(config.overwrite, f"{config.out} already exists. Choose another out=, or add overwrite=true.")


def _default_voice(config: Config, source: Source, model: GepardConfig) -> tuple[DefaultVoice | None, bool]:
    """The voice to bake in, and whether it is another one than the source speaks with."""
    if config.voice == "auto":
        return voice_of(source), False
    if not voices.is_none(config.voice):
        return voices.from_recording(config.voice, model), True
    require(
        not (source.is_merged and read_metadata(source.folder).get("voice")),
        f"{source.name} already has a voice written over its null prefix. For voice=none, merge the adapter or "
        "the step that it was exported from.",
    )
    return None, voice_file(source) is not None


def run(config: Config, cloned: DefaultVoice | None = None) -> Result:
    """`cloned` is a default voice that the caller has as codes, in place of `config.voice`."""
    # 1. Find the weights, and check that the output folder may be written.
    lexicon = read_lexicon(config.lexicon)
    source = find_checkpoint(config.checkpoint).for_strength(config.strength)
    _check_out(config, source)
    require(source.is_adapter or not config.base, f"{source.name} is whole, and needs no base. Leave base= out.")

    # 2. Decide the codec's name and the default voice.
    model = source.config_on(source.base(config.base)) if source.is_upstream_lora else source.config
    codec_id = _codec_id(config.codec, model.codec_id) if config.codec else None
    voice, changes_voice = (cloned, True) if cloned else _default_voice(config, source, model)

    # 3. Fold the adapters in, write the model, and verify it. Only this step needs torch, which is slow to import.
    from gepard_train.export.merge import Options, merge

    options = Options(
        base=config.base,
        dtype=config.dtype,
        voice=voice,
        changes_voice=changes_voice,
        codec_id=codec_id,
        strength=config.strength,
        lexicon=lexicon,
    )
    with files.exclusive(config.out):
        merge(source, config.out, options)

    # 4. Say how to serve it.
    export = Contents.of_folder(Source(str(config.out), config.out))
    for caution in verify.cautions(export):
        console.say(caution)
    return Result(
        config.out, f"The model is in {config.out}, and passes `verify`. To serve it:\n{verify.serving_command(export)}"
    )
