from pathlib import Path

from gepard_train import console, files
from gepard_train.audio.codecs import check_available
from gepard_train.errors import require
from gepard_train.model.sources import find_checkpoint
from gepard_train.settings import Seed
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import checked_text, reference_audio


class Config(Sampling):
    checkpoint: str
    """A folder, a run, an adapter or a Hub name."""
    text: str
    """What to say, exactly as typed."""
    out: Path | None = None
    """The WAV file to write. Unset: the first free name like runs/speech.wav."""
    reference: str | None = None
    """3 to 15 seconds of the voice to clone. Unset: the checkpoint's default voice."""
    language: str | None = None
    """The tag to put before the text, or none. Unset: the checkpoint's."""
    seed: Seed | None = None
    """Makes the result repeatable."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    overwrite: bool = False
    """Replace out if it exists."""


def run(config: Config) -> None:
    out = config.out or files.unused_path(Path("runs/speech.wav"))
    files.check_output_file(out, config.overwrite)
    require(out.suffix.lower() == ".wav", f"out={out} would hold WAV audio. End its name in .wav.")
    checked_text(config.text)
    if config.reference:
        reference_audio(config.reference)
    check_available(find_checkpoint(config.checkpoint).config.codec_id)
    from gepard_train.synthesis.api import load

    options = config.model_dump(include={*Sampling.model_fields, "reference", "seed"})
    language = "" if config.language == "none" else config.language
    speech = load(config.checkpoint, config.device).generate(config.text, language=language, **options)
    speech.save(out)
    if not speech.stopped:
        console.say(f"The model did not stop by itself, and was cut off at {len(speech.codes)} frames (max_frames).")
    print(f"{out}: {speech.seconds:.1f} s")
