"""What the figures share: AN4's voices, a model with faults to mend, and a judge that remembers its work."""

import hashlib
import json
from dataclasses import asdict, replace

from helpers import kathleen

import gepard_train
from gepard_train import files
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.devices import choose_device
from gepard_train.files import shipped
from gepard_train.scoring.config import Duration, Judges
from gepard_train.scoring.panel import Panel, Score, Scored, score
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import generate
from gepard_train.synthesis.texts import read_prompts


def references(speech, split):
    """Each AN4 speaker's longest clip."""
    rows = sorted(
        map(json.loads, (speech / f"an4/{split}.jsonl").read_text().splitlines()), key=lambda r: r["duration"]
    )
    return [
        speech / "an4" / path for _, path in sorted({row["speaker"]: row["audio_filepath"] for row in rows}.items())
    ]


def verdict_texts():
    return read_prompts(shipped("data", "eval", "general.txt"), "general")


def plain_fine_tune(speech, out):
    """Half an hour of Kathleen, with no distillation. It is hard to understand, and its short phrases fail."""
    if not (final := out / "undistilled/final").exists():
        source = kathleen(speech, out / "30-minutes.csv", 30)
        corpus = gepard_train.dataset(source, codec_of="builtin", out=out / "30-minutes", overwrite=True).out
        gepard_train.finetune(corpus, checkpoint="builtin", listen=False, out=final.parent)
    return final


def spoken(model, cases, sampling=Sampling()):
    """With the same noise for every model, and not the noise of any training."""
    seeded = [replace(case, sampling=sampling, seed=(*(2**32 - 1,) * 3, 0, n)) for n, case in enumerate(cases)]
    return list(generate(model, seeded))


class Judge:
    """whisper-base, which neither rewards nor chooses. It remembers its scores of samples with the very same codes."""

    def __init__(self, folder, speaker=None, quality=False):
        self._folder = folder / "judged"
        self._settings = (speaker, quality)
        self.codec = load_codec(BUILTIN_ID)
        judges = Judges(recogniser="openai/whisper-base", speaker=speaker)
        self.panel = Panel(judges, "en", self.codec, choose_device(), quality)

    def __call__(self, samples):
        voices = {one.prompt.voice for one in samples} - {None}
        content = [self._settings, sorted(voice.codes.tobytes() for voice in voices)]
        content += [(one.prompt.text, one.codes.tobytes()) for one in samples]
        path = self._folder / f"{hashlib.sha256(ascii(content).encode()).hexdigest()[:16]}.json"
        if not path.is_file():
            scored = score(samples, self.panel, Duration(), rate_quality=True)
            files.write_json(path, {"scores": [asdict(one.score) for one in scored]})
        scores = [Score(**one) for one in files.read_json(path)["scores"]]
        return [
            Scored(one, found, Duration().expected(one.prompt.text)) for one, found in zip(samples, scores, strict=True)
        ]
