"""`merge`: any checkpoint or adapter, as one folder that vLLM can serve."""

from pathlib import Path
from typing import Literal

from gepard_train import console, files
from gepard_train.audio import codecs
from gepard_train.errors import require
from gepard_train.export import verify, voices
from gepard_train.export.contents import Contents
from gepard_train.model.config import GEPARD_FILE, read_metadata
from gepard_train.model.default_voice import DefaultVoice, voice_file, voice_of
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.settings import Settings
from gepard_train.stages.result import Result


class Config(Settings):
    checkpoint: str
    """A run, one of its checkpoint-N folders, an adapter (upstream's too), a whole checkpoint, or a Hub name."""
    out: Path = Path("runs/merged")
    """The folder to write."""
    base: str | None = None
    """Where the adapter's base is now, if it has moved."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """What to save in. Unset: as the base was."""
    voice: str = "auto"
    """The default voice, the only one in vLLM-Omni: a recording, auto (the run's choice) or none (as trained)."""
    codec: str | None = None
    """For a model trained with a .nemo file: that same codec's Hub name, or nanocodec, which vLLM-Omni needs."""
    strength: float = 1.0
    """Scales what the adapter learnt: 0 is its base, and 1 the run's result. Less than 1 forgets less."""
    overwrite: bool = False
    """Replace a checkpoint that is already at out."""


def _codec_id(name: str, current: str) -> str:
    new = codecs.codec_id(name)
    require(
        current.partition("@")[0] == new or (current.endswith(".nemo") and new != codecs.BUILTIN_ID),
        f"codec={name} is not the codec that the model was trained with, {current}. codec= only gives a .nemo file "
        "its Hub name; leave it out.",
    )
    return new


def run(config: Config) -> Result:
    return export(config)


def export(config: Config, cloned: DefaultVoice | None = None) -> Result:
    """`cloned` is a default voice that the caller has as codes, in place of `config.voice`."""
    source = find_checkpoint(config.checkpoint).for_strength(config.strength)
    source.check_outside(config.out)
    if not files.is_vacant(config.out):
        if source.is_adapter:  # Its run needs the base for as long as it lives.
            source.base(config.base).check_outside(config.out)
        weights = [path.name for path in config.out.glob("*.safetensors")]
        is_ours = weights == ["model.safetensors"] and (config.out / GEPARD_FILE).is_file()
        files.check_output_folder(config.out, "a merged checkpoint", is_ours)
        require(config.overwrite, f"{config.out} already exists. Choose another out=, or add overwrite=true.")
    require(source.is_adapter or not config.base, f"{source.name} is whole, and needs no base. Leave base= out.")
    described = source.config_on(source.base(config.base)) if source.is_upstream_lora else source.config
    codec_id = _codec_id(config.codec, described.codec_id) if config.codec else None
    if cloned or config.voice == "auto":
        voice, changes_voice = cloned or voice_of(source), cloned is not None
    elif voices.is_none(config.voice):
        require(
            not (source.is_merged and read_metadata(source.folder).get("voice")),
            f"{source.name} already has a voice written over its null prefix. For voice=none, merge the adapter or "
            "the step that it was exported from.",
        )
        voice, changes_voice = None, voice_file(source) is not None
    else:
        voice, changes_voice = voices.from_recording(config.voice, described), True
    from gepard_train.export.merge import Options, merge

    with files.exclusive(config.out):
        merge(source, config.out, Options(config.base, config.dtype, voice, changes_voice, codec_id, config.strength))
    found = Contents.of_folder(Source(str(config.out), config.out))
    for caution in verify.cautions(found):
        console.say(caution)
    return Result(
        config.out, f"The model is in {config.out}, and passes `verify`. To serve it:\n{verify.serving_command(found)}"
    )
