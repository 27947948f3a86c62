"""The first stage of `recipe=builtin`: each of Piper's utterances, said by several pseudo-speakers, as codes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import PositiveInt
from scipy.signal import lfilter

from gepard_train import files, fsq
from gepard_train.audio.builtin import BuiltinCodec
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.audio.vocoder import BANDS, LOG_PITCH, PERIODICITY, POWER_FLOOR, STEPS_PER_FRAME
from gepard_train.corpus.tokenised import Clip, write_parquet
from gepard_train.demo.builtin_speech import Utterance
from gepard_train.errors import import_extra
from gepard_train.settings import Settings
from gepard_train.stages.result import Result

# Speaking a text costs a hundred times as much as changing and encoding it, so each utterance is used many times.
# The median pitch of each voice, in Hz.
_PITCHES = {"ljspeech": 200.0, "john": 113.0}
# The vocoder's bands are evenly spaced in log(1 + hertz / 700).
_BAND_HERTZ = 700 * np.expm1(np.linspace(np.log1p(60 / 700), np.log1p(10_000 / 700), BANDS))
# Far more than the model could learn by heart, so it has to listen to its reference.
_SPEAKERS_FOR_EACH_VOICE = 600
_PLAIN_SHARE = 0.08


def _curve(spreads: list[float], rng: np.random.Generator) -> np.ndarray:
    """A smooth random curve over the bands, with these spreads in its first cosines."""
    cosines = np.cos(np.arange(1, len(spreads) + 1)[:, None] * np.linspace(0, np.pi, BANDS))
    return rng.normal(0, spreads) @ cosines


def _resampled(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Rows at fractional places, by linear interpolation."""
    places = np.clip(places, 0, len(values) - 1)
    below = np.minimum(places.astype(int), len(values) - 2)
    share = (places - below)[:, None]
    return values[below] * (1 - share) + values[below + 1] * share


@dataclass(frozen=True)
class PseudoSpeaker:
    """Levels are natural logs of power. The defaults leave a voice as it is."""

    voice: str
    pitch_shift: float = 0.0  # In log hertz.
    pitch_range: float = 1.0
    formant_scale: float = 1.0
    tempo: float = 1.0
    periodicity: float = 1.0  # Below 1, the voice is breathier.
    colour: np.ndarray | float = 0.0  # The microphone's response and gain, for each band.
    noise: np.ndarray | float = -np.inf  # The noise floor, for each band.
    echo: float = 0.0  # The share of a step's power that the room returns.

    @classmethod
    def random(cls, voice: str, rng: np.random.Generator) -> "PseudoSpeaker":
        lowest, highest = (115, 270) if voice == "ljspeech" else (85, 170)
        pitch_shift = rng.uniform(np.log(lowest), np.log(highest)) - np.log(_PITCHES[voice])
        return cls(
            voice,
            pitch_shift=pitch_shift,
            pitch_range=rng.uniform(0.6, 1.2),
            # People an octave apart in pitch have formants about 17% apart.
            formant_scale=float(np.exp(0.23 * pitch_shift + rng.normal(0, 0.045))),
            tempo=rng.uniform(0.9, 1.04),
            periodicity=rng.uniform(0.88, 1.08),
            colour=rng.uniform(-2.5, 0.7) + _curve([0.8, 0.55, 0.4, 0.3, 0.25, 0.2, 0.2, 0.15], rng),
            noise=rng.uniform(-21, -14) + np.linspace(2, -2, BANDS) + _curve([1.0, 0.5, 0.3], rng),
            echo=max(rng.uniform(-0.08, 0.08), 0),
        )

    def say(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An utterance of `voice`, as this speaker would have recorded it, in a whole number of frames."""
        # A random start moves the edges of the frames, so that no two uses of an utterance have the same codes.
        places = np.arange(rng.uniform(0, STEPS_PER_FRAME), len(parameters), self.tempo)
        changed = _resampled(parameters, places[: len(places) // STEPS_PER_FRAME * STEPS_PER_FRAME])

        origins = np.interp(np.log1p(_BAND_HERTZ / self.formant_scale / 700), np.log1p(_BAND_HERTZ / 700), range(BANDS))
        power = np.maximum(np.exp(_resampled(changed[:, :BANDS].T, origins).T) - POWER_FLOOR, 0) * np.exp(self.colour)
        power += self.echo * lfilter([0, 0.3], [1, -0.7], power, axis=0)
        changed[:, :BANDS] = np.log(power + np.exp(self.noise) + POWER_FLOOR)

        centre = np.log(_PITCHES[self.voice])
        pitch = centre + self.pitch_shift + self.pitch_range * (changed[:, LOG_PITCH] - centre)
        changed[:, LOG_PITCH] = np.clip(pitch, np.log(60), np.log(480))
        changed[:, PERIODICITY] = np.minimum(changed[:, PERIODICITY] * self.periodicity, 1)
        return changed.astype(np.float32)


def by_pseudo_speakers(utterances: Iterable[Utterance], uses: int) -> Iterator[Clip]:
    codec = BuiltinCodec()
    rng = np.random.default_rng(0)
    speakers: dict[str, PseudoSpeaker] = {}
    for voice, text, parameters in utterances:
        for _ in range(uses):
            is_plain = rng.random() < _PLAIN_SHARE
            name = voice if is_plain else f"{voice}-{rng.integers(_SPEAKERS_FOR_EACH_VOICE)}"
            if name not in speakers:
                speakers[name] = PseudoSpeaker(voice) if is_plain else PseudoSpeaker.random(voice, rng)
            yield Clip(name, text, fsq.pack(codec.quantise(speakers[name].say(parameters, rng))))


class Config(Settings):
    out: Path
    shards: PositiveInt
    """Hundreds of texts for Piper to speak. A hundred make about 8 minutes."""
    uses: PositiveInt
    """How many pseudo-speakers say each of them."""

    def check_offline(self, prefix: str = "") -> None:
        import_extra("piper", "demo")


def run(config: Config) -> Result:
    from gepard_train.demo import builtin_speech

    builtin_speech.speak(config.out / "shards", config.shards)
    files.write_text(config.out / "pronunciations.txt", "\n".join(builtin_speech.dictionary_lines()) + "\n")
    clips = by_pseudo_speakers(builtin_speech.utterances(config.out / "shards", config.shards), config.uses)
    write_parquet(clips, BUILTIN_ID, config.out / "speech.parquet")
    builtin_speech.write_default_voice(config.out / "ljspeech.wav")
    return Result(config.out, f"The speech and the dictionary are in {config.out}.")
