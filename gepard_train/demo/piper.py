"""Public-domain Piper voices, for the demo, the built-in model and the quickstart."""

from pathlib import Path

import numpy as np

from gepard_train import files, hub
from gepard_train.cores import usable_cores
from gepard_train.errors import import_extra

VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
}
# No model of ours trains on her, so that she can stand in for a new user's voice.
UNSEEN_VOICE = "cori"
_FILES = VOICES | {UNSEEN_VOICE: "en/en_GB/cori/high/en_GB-cori-high.onnx"}
# Under half of Piper's default variation: a tiny model learns steady speech much sooner.
NOISE_SCALE = 0.3
# Piper starts on its first sample, where recognisers often miss a word. Real recordings have some quiet there.
LEAD_IN = 4_096


class PiperSpeaker:
    def __init__(self, name: str, seed: int = 0, threads: int | None = None) -> None:
        piper = import_extra("piper", "demo")
        runtime = import_extra("onnxruntime", "demo")
        runtime.disable_telemetry_events()
        runtime.set_seed(seed)
        model, config = (hub.download_file("rhasspy/piper-voices", _FILES[name] + end) for end in ("", ".json"))
        options = runtime.SessionOptions()
        # Left alone, it counts cores that this process may not use.
        options.intra_op_num_threads = threads or usable_cores()
        session = runtime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
        self._voice = piper.PiperVoice(session, piper.PiperConfig.from_dict(files.read_json(Path(config))))
        self._settings = piper.SynthesisConfig(noise_scale=NOISE_SCALE, noise_w_scale=NOISE_SCALE, volume=0.7)
        self.sample_rate: int = self._voice.config.sample_rate

    def phonemes(self, text: str) -> str:
        """In IPA, with spaces between words."""
        return " ".join("".join(sentence) for sentence in self._voice.phonemize(text))

    def say(self, text: str) -> np.ndarray:
        pause = np.zeros(self.sample_rate // 8, np.float32)
        sentences = [chunk.audio_float_array for chunk in self._voice.synthesize(text, self._settings)]
        return np.concatenate([np.zeros(LEAD_IN, np.float32), *(part for one in sentences for part in (one, pause))])
