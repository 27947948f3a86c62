"""Speech recognition through transformers: Whisper and its relatives, or a CTC model such as wav2vec2."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCTC,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    StoppingCriteriaList,
)

from gepard_train import console, hub
from gepard_train.audio import levels
from gepard_train.audio.judge_files import is_named_english_only
from gepard_train.devices import announce, compute_dtype, keep_freed_memory, release_memory
from gepard_train.errors import GepardError, first_line, require
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.prompt import primary_language
from gepard_train.settings import Precision

IMPLEMENTATION = "gepard_blocks"
# Queries at a time, so that their scores stay in the cache. The decoder never has so many.
_BLOCK, _LONGEST_TEXT = 250, 448
_RATE = 16_000
_WHISPER_WINDOW = 30 * _RATE
_BATCH = 8  # So many windows at most are heard at once, which bounds the memory.
# On a moment of silence, Whisper makes words up.
_PAUSE, _SHORTEST_REST = _RATE // 5, 3 * _RATE
_LOOP_TOKENS, _LONGEST_PERIOD = 64, 16
_SHORTEST = _RATE // 10  # A CTC model's convolutions fail on less.


def in_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Unmasked. [batch, heads, positions, d] to [batch, positions, heads, d]."""
    heads = zip((query * scale).flatten(0, 1), key.flatten(0, 1).mT.contiguous(), value.flatten(0, 1), strict=True)
    mixed = [(block @ keys).softmax(-1) @ values for queries, keys, values in heads for block in queries.split(_BLOCK)]
    return torch.cat(mixed).view(query.shape).transpose(1, 2).contiguous()


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **named: Any) -> tuple[Tensor, Any]:
    if mask is not None or query.shape[2] <= _LONGEST_TEXT:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **named)
    return in_blocks(query, key, value, named.get("scaling") or query.shape[3] ** -0.5), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


def windows(clip: np.ndarray) -> list[np.ndarray]:
    """At 16 kHz, of at most 30 s each. They end in pauses, since Whisper leaves out a sentence that is cut in two."""
    audio, found = soxr.resample(clip, SAMPLE_RATE, _RATE), []
    while len(audio) > _WHISPER_WINDOW:
        earliest, latest = _WHISPER_WINDOW // 2, min(_WHISPER_WINDOW, len(audio) - _SHORTEST_REST)
        quietest = int(levels.window_levels(audio[earliest:latest], _PAUSE)[:-1].argmin())
        first, audio = np.split(audio, [earliest + quietest * _PAUSE + _PAUSE // 2])
        found.append(first)
    return [*found, audio] if len(audio) >= _SHORTEST else found


def is_looping(tokens: Tensor, *_: object, **__: object) -> Tensor:
    """For each row, whether its last tokens only repeat. The whole batch would wait for it to reach the limit."""
    last = tokens[:, -_LOOP_TOKENS:]
    repeats = [(last[:, period:] == last[:, :-period]).all(1) for period in range(1, _LONGEST_PERIOD + 1)]
    return torch.stack(repeats).any(0) & (tokens.shape[1] >= _LOOP_TOKENS)


class Recogniser:
    def __init__(
        self, name: str, language: str | None = "en", device: torch.device | str = "cpu", precision: Precision = "auto"
    ) -> None:
        """`language` is a tag such as pt or pt-BR. With None, a multilingual Whisper detects it."""
        folder = hub.locate(name, "recogniser")
        console.hide_loading_bars()
        release_memory()  # An earlier recogniser that is no longer used may be waiting for the garbage collector.
        dtype = compute_dtype(torch.device(device), precision)
        try:
            self._is_whisper = AutoConfig.from_pretrained(folder).model_type == "whisper"
            architecture = AutoModelForSpeechSeq2Seq if self._is_whisper else AutoModelForCTC
            self._model = architecture.from_pretrained(folder, dtype=dtype, use_safetensors=True)
            self._processor = AutoProcessor.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise GepardError(
                f"{name} is not a Whisper or CTC recogniser with safetensors weights ({first_line(error)}). "
                "Try openai/whisper-small."
            ) from error
        announce("The recogniser", torch.device(device), dtype)
        self._model.to(device, dtype).eval()
        if self._is_whisper and self._model.device.type == "cpu" and self._model.dtype == torch.bfloat16:
            self._model.set_attn_implementation(IMPLEMENTATION)
            keep_freed_memory()
        self._name = name
        self._options: dict[str, str | None] = {}
        self.listen_for(language)

    def _knows_only_english(self) -> bool:
        if not self._is_whisper:  # A CTC model does not say, but can write only the letters that it has.
            return all(token.isascii() for token in self._processor.tokenizer.get_vocab())
        return is_named_english_only(self._name) or not self._is_multilingual_whisper()

    def _is_multilingual_whisper(self) -> bool:
        return self._is_whisper and getattr(self._model.generation_config, "is_multilingual", False)

    def listen_for(self, language: str | None) -> None:
        name, language = self._name, language and primary_language(language)
        require(
            language in ("en", None) or not self._knows_only_english(),
            f"{name} knows only English, but the language is '{language}'. Use openai/whisper-large-v3-turbo.",
        )
        if self._is_multilingual_whisper():
            require(
                language is None or f"<|{language}|>" in self._model.generation_config.lang_to_id,
                f"{name} does not know the language '{language}'. Give a code such as en, es or ar.",
            )
            self._options = {"language": language, "task": "transcribe"}

    @torch.inference_mode()
    def transcribe(self, clips: Sequence[np.ndarray], batch_size: int = _BATCH) -> list[str]:
        """Clips at 22,050 Hz. Those over 30 s are heard in several windows."""
        pieces = [(owner, window) for owner, clip in enumerate(clips) for window in windows(clip)]
        heard: list[list[str]] = [[] for _ in clips]
        # Padding changes what a CTC model without an attention mask hears, so only equal lengths share a batch.
        listen = self._whisper if self._is_whisper else self._ctc
        for _, members in groupby(pieces, lambda piece: self._is_whisper or len(piece[1])):
            alike = list(members)
            for start in range(0, len(alike), batch_size):
                owners, batch = zip(*alike[start : start + batch_size], strict=True)
                for owner, text in zip(owners, listen(list(batch)), strict=True):
                    heard[owner].append(text.strip())
        return [" ".join(parts) for parts in heard]

    @torch.inference_mode()
    def detect_language(self, clips: Sequence[np.ndarray]) -> str | None:
        """The language that a multilingual Whisper hears in most of the clips. None from any other model."""
        if not self._is_multilingual_whisper():
            return None
        tokens = []
        for start in range(0, len(clips), _BATCH):
            audio = [soxr.resample(clip, SAMPLE_RATE, _RATE) for clip in clips[start : start + _BATCH]]
            features = self._processor(audio, sampling_rate=_RATE, return_tensors="pt").input_features
            tokens.append(self._model.detect_language(features.to(self._model.device, self._model.dtype)).cpu())
        return self._processor.tokenizer.convert_ids_to_tokens(int(torch.cat(tokens).mode().values)).strip("<|>")

    def _whisper(self, batch: list[np.ndarray]) -> list[str]:
        inputs = self._processor(batch, sampling_rate=_RATE, return_tensors="pt", return_attention_mask=True)
        # On noise Whisper can loop until its limit, so the limit follows the audio's length.
        # Outside English a word can take a dozen tokens.
        tokens_a_second = 14 if self._options.get("language", "en") == "en" else 50
        limit = min(440, 24 + tokens_a_second * max(map(len, batch)) // _RATE)
        inputs = inputs.to(self._model.device, self._model.dtype)
        stops = StoppingCriteriaList([is_looping])
        tokens = self._model.generate(**inputs, max_length=limit, stopping_criteria=stops, **self._options)
        return self._processor.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _ctc_output(self, batch: list[np.ndarray], **options: bool) -> Any:
        inputs = self._processor(batch, sampling_rate=_RATE, return_tensors="pt")
        return self._model(**inputs.to(self._model.device, self._model.dtype), **options)

    def _ctc(self, batch: list[np.ndarray]) -> list[str]:
        return self._processor.batch_decode(self._ctc_output(batch).logits.argmax(-1))

    @property
    def tokenizer(self) -> Any:
        return self._processor.tokenizer

    @torch.inference_mode()
    def frames(self, clip: np.ndarray, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """A CTC model's log-probabilities for each frame of the clip, and that layer's features."""
        audio = soxr.resample(clip, SAMPLE_RATE, _RATE)
        output = self._ctc_output([np.pad(audio, (0, max(_SHORTEST - len(audio), 0)))], output_hidden_states=True)
        scores, features = output.logits[0].float().log_softmax(-1), output.hidden_states[layer][0].float()
        return scores.cpu().numpy(), features.cpu().numpy()
