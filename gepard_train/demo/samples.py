"""The demo's result: audio to listen to, and a recogniser's word error rate on it."""

import shutil
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from gepard_train import console, files, hub
from gepard_train.audio.reading import read_recording
from gepard_train.audio.recogniser import Recogniser
from gepard_train.devices import choose_device
from gepard_train.errors import require
from gepard_train.settings import Settings
from gepard_train.stages.result import Result
from gepard_train.synthesis.api import load
from gepard_train.text.wer import total_word_errors

RESULTS_FILE = "results.json"


def speak_and_measure(checkpoint: str, texts: list[str], reference: Path, judge: str, out: Path) -> dict[str, Any]:
    """One pass and one seed, at the serving temperature: no sample is chosen or made again."""
    require(files.is_vacant(out) or (out / RESULTS_FILE).is_file(), f"{out} holds other files. Choose another out=.")
    speeches = load(checkpoint).generate(texts, reference, seed=0)
    recogniser, samples = Recogniser(judge, "en", choose_device()), []
    with files.atomic_folder(out) as folder, console.progress("listening", len(texts), "clips") as bar:
        shutil.copyfile(reference, folder / "reference.wav")
        for number, speech in enumerate(speeches):
            path = speech.save(folder / f"{number:03d}.wav")
            files.write_text(path.with_suffix(".txt"), speech.text + "\n")
            (heard,) = recogniser.transcribe([read_recording(path).samples])
            samples.append({"file": path.name, "text": speech.text, "heard": heard, "stopped": speech.stopped})
            bar.update()
        total = total_word_errors((str(sample["text"]), str(sample["heard"])) for sample in samples)
        result = {
            "recogniser": judge,
            "wer": total.rate,
            "errors": total.errors,
            "words": total.words,
            "samples": samples,
        }
        files.write_json(folder / RESULTS_FILE, result)
    return result


class Config(Settings):
    checkpoint: str
    reference: Path
    out: Path
    recogniser: str
    sentences: Literal["test", "development"] = "test"
    limit: PositiveInt | None = None

    def fetch(self, prefix: str = "") -> None:
        hub.locate(self.recogniser, "recogniser")


def run(config: Config) -> Result:
    from gepard_train.demo import phrases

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
