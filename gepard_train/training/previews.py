"""The same few prompts, saved as audio at every validation, for the user to listen to."""

from pathlib import Path

import numpy as np

from gepard_train import console, files
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.audio.writing import write_wav
from gepard_train.errors import GepardError, first_line
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.samples import Prompt, generate

FOLDER = "previews"
PROMPTS_FILE = "prompts.json"


def saved_previews(run: Path) -> dict[int, list[tuple[str, Path]]]:
    """By step, oldest first: each prompt's text, with its WAV file."""
    folder = run / FOLDER
    if not (folder / PROMPTS_FILE).is_file():
        return {}
    texts = files.read_json(folder / PROMPTS_FILE)["texts"]
    steps = sorted(int(path.name.split("-")[1]) for path in folder.glob("step-[0-9]*-0.wav"))
    return {
        step: [(text, path) for n, text in enumerate(texts) if (path := folder / f"step-{step}-{n}.wav").is_file()]
        for step in steps
    }


class Previews:
    def __init__(self, run: Path, prompts: list[Prompt], codec_id: str, device: str) -> None:
        self._folder = run / FOLDER
        self._prompts = prompts
        self._codec: Codec | None = None
        files.write_json(self._folder / PROMPTS_FILE, {"texts": [prompt.text for prompt in prompts]})
        try:
            self._codec = load_codec(codec_id, device)
        except GepardError as error:
            console.say(f"Previews will be measured but not saved as audio. {error}")

    def speak(self, model: Synthesiser, step: int) -> dict[str, float]:
        try:
            samples = list(generate(model, self._prompts, len(self._prompts)))
            for number, sample in enumerate(samples):
                if self._codec:
                    write_wav(self._folder / f"step-{step}-{number}.wav", self._codec.decode(sample.codes))
        except (GepardError, RuntimeError) as error:  # No preview is worth the run. Broken weights show in the loss.
            console.say(f"No previews at step {step}: {first_line(error)}.")
            return {}
        return {
            "preview_seconds": float(np.mean([sample.seconds for sample in samples])),
            "preview_stop_rate": float(np.mean([sample.stopped for sample in samples])),
        }
