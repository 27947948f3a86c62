"""The built-in codec: a small fixed autoencoder over the vocoder's parameters, with NanoCodec's geometry."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from gepard_train import fsq
from gepard_train.audio import vocoder

# Stored codes depend on these weights. A better codec gets a new id and a new file; this one never changes.
WEIGHTS = Path(__file__).with_name("builtin_v1.safetensors")
_PAST = 2  # The frames before its own that the decoder sees.


def _with_neighbours(frames: np.ndarray, before: int, after: int) -> np.ndarray:
    padded = np.pad(frames, ((before, after), (0, 0)), mode="edge")
    return np.concatenate([padded[shift : shift + len(frames)] for shift in range(before + after + 1)], axis=1)


class BuiltinCodec:
    """The encoder sees one frame to each side. The decoder sees only the past, so it can stream."""

    def __init__(self, weights: Path = WEIGHTS) -> None:
        self._weights = {name: tensor.astype(np.float32) for name, tensor in load_file(weights).items()}

    def _network(self, name: str, inputs: np.ndarray) -> np.ndarray:
        def linear(layer: str, x: np.ndarray) -> np.ndarray:
            return x @ self._weights[f"{name}.{layer}.weight"].T + self._weights[f"{name}.{layer}.bias"]

        def silu(x: np.ndarray) -> np.ndarray:
            return x * (1 + np.tanh(x / 2)) / 2

        hidden = silu(linear("first", inputs))
        hidden = hidden + silu(linear("middle", hidden))
        return linear("last", hidden) + linear("skip", inputs)

    def encode(self, audio: np.ndarray) -> np.ndarray:
        return self.quantise(vocoder.analyse(audio))

    def encode_together(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(self.encode, clips))

    def quantise(self, parameters: np.ndarray) -> np.ndarray:
        """The vocoder's parameters [4 * T, 42] to codes [T, 32]."""
        steps = (parameters - self._weights["centre"]) / self._weights["spread"]
        frames = steps.reshape(-1, vocoder.STEPS_PER_FRAME * vocoder.PARAMETERS)
        latent = np.tanh(self._network("encoder", _with_neighbours(frames, 1, 1)))
        return np.rint((latent + 1) / 2 * (np.array(fsq.LEVELS) - 1)).astype(np.uint8)

    def parameters(self, codes: np.ndarray) -> np.ndarray:
        steps = self._network("decoder", _with_neighbours(fsq.values(codes), _PAST, 0)).reshape(-1, vocoder.PARAMETERS)
        return steps * self._weights["spread"] + self._weights["centre"]

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return vocoder.synthesise(self.parameters(codes))

    def stream(self) -> "BuiltinStream":
        return BuiltinStream(self)


class BuiltinStream:
    most_together = 1

    def __init__(self, codec: BuiltinCodec) -> None:
        self._codec, self._vocoder = codec, vocoder.Stream()
        self._past = np.zeros((0, fsq.CHANNELS), np.uint8)

    def push(self, codes: np.ndarray) -> np.ndarray:
        seen = np.concatenate([self._past, codes])
        self._past = seen[-_PAST:]
        return self._vocoder.push(self._codec.parameters(seen)[-len(codes) * vocoder.STEPS_PER_FRAME :])

    def finish(self) -> np.ndarray:
        return self._vocoder.finish()
