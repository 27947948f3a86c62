"""A codec and judges that understand the tests' toy language, in which every word is three frames."""

import numpy as np
from helpers import WORDS, make_corpus, random_codes, tokenised_row

from gepard_train import fsq
from gepard_train.audio.pronunciation import Saying

SOUNDS = random_codes(np.random.default_rng(0), 3 * len(WORDS))
_STEP = 1 / 16


def spoken(words, speaker, frames=(0, 1, 2)):
    codes = np.concatenate([SOUNDS[[3 * WORDS.index(word) + frame for frame in frames]] for word in words])
    codes[:, 0] = speaker
    return codes


def toy_corpus(folder, count, frames=(0, 1, 2), speakers=(0, 1, 2), held_out=0.12):
    rng = np.random.default_rng(0)
    texts = [rng.choice(WORDS[:8], rng.integers(1, 4), replace=False).tolist() for _ in range(count)]
    who = [speakers[n % len(speakers)] for n in range(count)]
    rows = [tokenised_row(" ".join(t) + ".", spoken(t, s, frames), f"s{s}") for t, s in zip(texts, who, strict=True)]
    return make_corpus(folder, rows, validation_share=held_out, **{"audio.min_seconds": 0})


class ToyCodec:
    """Loud enough to count as speech, with the codes written into the first samples of each frame."""

    def decode(self, codes):
        audio = np.tile(np.float32([0.5, -0.5]), (len(codes), fsq.FRAME_SAMPLES // 2))
        audio[:, : fsq.CHANNELS] = codes * _STEP
        return audio.ravel()

    def encode(self, audio):
        frames = np.resize(audio, (fsq.frame_count(len(audio)), fsq.FRAME_SAMPLES))[:, : fsq.CHANNELS]
        return np.clip(np.rint(frames / _STEP), 0, np.array(fsq.LEVELS) - 1).astype(np.uint8)


class ToyRecogniser:
    """Hears a word at its first frame."""

    def __init__(self, *_):
        pass

    def listen_for(self, language):
        pass

    def transcribe(self, clips, _):
        matches = ((ToyCodec().encode(clip)[:, None] == SOUNDS[::3]).mean(-1) for clip in clips)
        return [" ".join(WORDS[frame.argmax()] for frame in match if frame.max() > 0.7) for match in matches]


class ToyWordFinder(ToyRecogniser):
    """Each word has a feature of its own."""

    def find(self, audio, before, after):
        heard = self.transcribe([audio], 1)[0].split()
        said = heard[len(before.split()) : len(heard) - len(after.split())]
        features = np.eye(len(WORDS) + 1)[[WORDS.index(word) for word in said] or [-1]].repeat(12, 0)
        return Saying.within(features, 0, len(features), " ".join(said))


class ToySpeakers:
    """The first channel tells the speaker."""

    def __init__(self, *_):
        pass

    def embed(self, audio):
        counts = np.bincount(ToyCodec().encode(audio)[:, 0], minlength=8)
        return counts / np.linalg.norm(counts)


def use_toy_judges(monkeypatch):
    monkeypatch.setattr("gepard_train.audio.builtin.BuiltinCodec", ToyCodec)
    monkeypatch.setattr("gepard_train.scoring.panel.Recogniser", ToyRecogniser)
    monkeypatch.setattr("gepard_train.scoring.panel.WordFinder", ToyWordFinder)
    monkeypatch.setattr("gepard_train.scoring.panel.speaker_encoder", ToySpeakers)
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", ToyRecogniser)
    # A recipe's doctor wants English, which no toy model speaks.
    monkeypatch.setattr("gepard_train.pipeline.doctor._findings", lambda *_: [])
    # The toy stands in for Resemblyzer too, which the quick tests do not install.
    monkeypatch.setattr("gepard_train.scoring.config.find_spec", lambda _: True)
    for name in ("scoring.config.Judges.look_up", "scoring.config.Judges.fetch", "stages.dataset.check_recogniser"):
        monkeypatch.setattr(f"gepard_train.{name}", lambda *_: None)
