"""The Python API: `load(checkpoint).generate(text)`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from gepard_train import fsq
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.audio.writing import mp3_bytes, write_wav
from gepard_train.devices import announce, choose_device, to_device, uses_bf16, without_fp16
from gepard_train.errors import GepardError, require
from gepard_train.model import speakers
from gepard_train.model.config import GepardConfig
from gepard_train.model.enrolled_voice import EnrolledVoice, is_voice_file, read_voice
from gepard_train.model.gepard import Gepard
from gepard_train.model.loading import load_to_speak
from gepard_train.model.sources import find_checkpoint
from gepard_train.pages.render import data_url
from gepard_train.prompt import prompt_ids, tagged
from gepard_train.synthesis import joins
from gepard_train.synthesis.config import MAX_FRAMES, Sampling
from gepard_train.synthesis.decoding import DecodeLoop
from gepard_train.synthesis.inputs import Speaker, checked_script, checked_text, reference_audio
from gepard_train.synthesis.reading import ReadingConfig, read_lexicon, reader_for
from gepard_train.synthesis.request import Request
from gepard_train.text.normalising import Reader
from gepard_train.text.script import Line, utterances_of

Reference = str | os.PathLike[str] | Speaker | np.ndarray | Tensor | Sequence[Sequence[int]] | None
BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class Speech:
    """The speech of one text."""

    text: str
    codes: Tensor
    """[T, 32] integers."""
    stopped: bool
    """False if it was cut off at `max_frames`."""
    _decode: Callable[[], np.ndarray] = field(repr=False)
    sample_rate: int = fsq.SAMPLE_RATE
    _seconds: float = field(default=0.0, repr=False)

    @property
    def seconds(self) -> float:
        """Of `audio`, with its speed and pauses."""
        return self._seconds

    @cached_property
    def audio(self) -> np.ndarray:
        """Mono float32. The codec loads when this is first needed."""
        return self._decode()

    def _repr_html_(self) -> str:
        """A notebook shows a player."""
        return f'<audio controls src="{data_url("audio/mpeg", mp3_bytes(self.audio))}"></audio>'

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a 16-bit WAV."""
        write_wav(Path(path), self.audio)
        return Path(path)


class Synthesiser:
    """A loaded checkpoint. Make one with `load`; `generate` is its public method."""

    def __init__(self, model: Gepard, bf16: bool | None = None, *, dtype: torch.dtype | None = None) -> None:
        """Training and DPO's sampling set `dtype`, since they may hold the frozen matrices in it."""
        self.model = model
        self._dtype = dtype or (None if bf16 is None else torch.bfloat16 if bf16 else torch.float32)

    @property
    def dtype(self) -> torch.dtype:
        return without_fp16(self._dtype or speaking_dtype(self.model.config, self.model.device))

    @cached_property
    def codec(self) -> Codec:
        return load_codec(self.model.config.codec_id, str(self.model.device))

    def for_text(self, text: str, language: str | None) -> "Synthesiser":
        """The model that is to say it. Only distillation's teacher has more than one."""
        return self

    def reference_codes(self, reference: Reference) -> np.ndarray | None:
        if reference is None:
            return None
        require(self.model.config.slots, "This checkpoint was trained without cloning. Leave the reference out.")
        if isinstance(reference, str | os.PathLike):
            audio = reference_audio(reference)
            return self.codec.encode(audio)
        codes = reference.cpu().numpy() if isinstance(reference, Tensor) else np.asarray(reference)
        require(
            fsq.are_codes(codes),
            f"The reference is a {codes.dtype} array of shape {list(codes.shape)}. Give an audio file's path, or "
            "integer codes [T, 32] within the levels 8, 7, 6, 6.",
        )
        return codes

    @torch.no_grad()
    def prefix(self, codes: np.ndarray | None) -> Tensor:
        return self.model.voice([codes]).prefixes[0]

    def enrolled_prefix(self, voice: EnrolledVoice) -> Tensor:
        voice.check_fits(self.model.decoder_fingerprint)
        require(
            voice.prefix.shape == self.model.voice.null_prefix.shape,
            f"The voice '{voice.name}' is damaged. Copy its file again, or run `gepard-train enrol` again.",
        )
        return to_device(voice.prefix, self.model.device)

    def reference_prefix(self, reference: Reference) -> Tensor:
        if isinstance(reference, Speaker):
            return speakers.prefix_of(self.model, reference.name)
        if isinstance(reference, str | os.PathLike) and is_voice_file(path := Path(reference).expanduser()):
            return self.enrolled_prefix(read_voice(path))
        return self.prefix(self.reference_codes(reference))

    @cached_property
    def reader(self) -> Reader:
        """With the normalising and the lexicon that the checkpoint remembers."""
        return reader_for(self.model.config)

    def _prompt(self, spoken: str, language: str | None, config: GepardConfig) -> list[int]:
        (ids,) = self.model.tokenizer.encode([tagged(spoken, config.language if language is None else language)])
        return prompt_ids(ids, config.special_tokens, config.repetition.copies(len(ids)))

    def check_readable(self, lines: Iterable[Line], language: str | None = None) -> None:
        for spoken in utterances_of(lines):
            self.model.tokenizer.check_readable(spoken, self.model.config.language if language is None else language)

    def spoken(self, text: str, language: str | None = None) -> str:
        return self.reader.in_language(language).spoken(text)

    def prompt(self, text: str, language: str | None = None) -> list[int]:
        """For a text as it is written, so that training and evaluation ask for what a server would."""
        return self._prompt(self.spoken(text, language), language, self.model.config)

    def request(
        self,
        spoken: str,
        prefix: Tensor,
        sampling: Sampling,
        seed: int | tuple[int, ...] | None,
        language: str | None = None,
        config: GepardConfig | None = None,
    ) -> Request:
        """`config` is that of an adapter, where one speaks in the model's place."""
        prompt = self._prompt(spoken, language, config or self.model.config)
        return Request(
            prompt, prefix, sampling, sampling.max_frames or default_cap(spoken), np.random.default_rng(seed)
        )

    def run(self, requests: Sequence[Request]) -> None:
        # Longest first: rows of like length share the batch, and no long one is left to finish alone.
        for _ in self.decode_loop().run(sorted(requests, key=lambda request: -len(request.prompt))):
            pass

    def decode_loop(self, batch_size: int = BATCH_SIZE) -> DecodeLoop:
        return DecodeLoop(self.model, batch_size, self.dtype)

    @overload
    def generate(self, text: str, *args: Any, **kwargs: Any) -> Speech: ...

    @overload
    def generate(self, text: list[str] | tuple[str, ...], *args: Any, **kwargs: Any) -> list[Speech]: ...

    def generate(
        self,
        text: str | Sequence[str],
        reference: Reference = None,
        temperature: float = 0.3,
        cfg_scale: float = 1.0,
        cfg_frames: int = 20,
        max_frames: int | None = None,
        seed: int | None = None,
        *,
        voice: str | None = None,
        top_k: int | None = None,
        repetition_penalty: float = 1.0,
        language: str | None = None,
        stop_threshold: float = 0.5,
        normalise: bool | str | None = None,
        lexicon: str | os.PathLike[str] | None = None,
        speed: float = 1.0,
    ) -> Speech | list[Speech]:
        """Speaks a text, or a list of texts in one batch.

        `reference` is an audio file, a file from `enrol`, or codes [T, 32]; without it the default voice speaks.
        `voice` names one of the speakers that the checkpoint carries, in place of a reference.
        Temperature 0 is greedy. With a seed, text number i of a list sounds as it would alone with `seed + i`.
        `language` replaces the checkpoint's own tag; "" leaves it out.
        `normalise` says numbers and the like in words; None does so unless the checkpoint was trained without.
        `lexicon` is a file of respellings. `speed`, from 0.5 to 2, changes the audio and not the codes.
        A text is one utterance, unless it is longer than the checkpoint's training texts were.
        """
        is_list = isinstance(text, Sequence) and not isinstance(text, str)
        texts = [checked_text(one) for one in (text if is_list else [text])]
        try:
            sampling = Sampling(
                temperature=temperature,
                cfg_scale=cfg_scale,
                cfg_frames=cfg_frames,
                max_frames=max_frames,
                top_k=top_k,
                repetition_penalty=repetition_penalty,
                stop_threshold=stop_threshold,
            )
            reading = ReadingConfig(normalise=normalise, speed=speed)
        except ValidationError as error:
            problem = error.errors()[0]
            raise GepardError(f"{problem['loc'][0]}={problem['input']!r}: {problem['msg']}.") from None
        require(seed is None or seed >= 0, f"seed={seed} is negative. Give 0 or more.")
        is_as_trained = normalise is None and lexicon is None
        reader = (
            self.reader if is_as_trained else reader_for(self.model.config, reading.normalise, read_lexicon(lexicon))
        )
        scripts = [checked_script(one, reader.in_language(language), "long") for one in texts]
        self.check_readable((line for lines in scripts for line in lines), language)

        require(voice is None or reference is None, "Both a reference and a voice were given. Keep one.")
        prefix = self.reference_prefix(reference if voice is None else Speaker(voice))
        requests: list[list[Request]] = []
        for number, lines in enumerate(scripts):
            # NumPy's seed (n, 0) is the seed n, so a text of one utterance has just its own.
            requests.append(
                [
                    self.request(one, prefix, sampling, None if seed is None else (seed + number, place), language)
                    for place, one in enumerate(utterances_of(lines))
                ]
            )
        self.run([request for own in requests for request in own])
        speeches = [self._speech(*own, reading.speed) for own in zip(texts, scripts, requests, strict=True)]
        return speeches if is_list else speeches[0]

    def _speech(self, text: str, lines: list[Line], requests: list[Request], speed: float) -> Speech:
        parts = [request.codes for request in requests]

        def audio() -> np.ndarray:
            return np.concatenate(list(joins.joined(lines, (self.codec.decode(codes) for codes in parts), speed)))

        codes = torch.from_numpy(np.concatenate(parts)).long()
        seconds = len(codes) / fsq.FRAME_RATE / speed + joins.seconds_between(lines)
        return Speech(text, codes, all(request.stopped for request in requests), audio, _seconds=seconds)


def speaking_dtype(config: GepardConfig, device: torch.device) -> torch.dtype:
    """A CPU keeps fp32, where results can be compared exactly. So does a model saved in it, to keep a small update.

    A card without bf16 keeps it too: in fp16 an overflow would end the utterance.
    """
    is_halved = config.dtype != "float32" and device.type != "cpu" and uses_bf16(device)
    return torch.bfloat16 if is_halved else torch.float32


def default_cap(text: str) -> int:
    """About three times what ordinary speech needs. A digit is a whole word, and a Han character three bytes."""
    return min(100 + 4 * len(text.encode()) + 16 * sum(map(str.isdigit, text)), MAX_FRAMES)


def load(checkpoint: str | os.PathLike[str], device: str = "auto", *, strength: float = 1.0) -> Synthesiser:
    """`checkpoint` is a folder, a run, one of its steps, an adapter, "builtin", or a Hub name[@revision].

    `strength` scales what a LoRA run learnt: 0 is its base, and 1 the run's result.
    """
    source = find_checkpoint(checkpoint if isinstance(checkpoint, str) else Path(checkpoint))
    place = choose_device(device)
    source = source.for_strength(strength)
    # Only an export has been measured for whether bf16 keeps what was learnt.
    dtype = speaking_dtype(source.config, place) if source.is_merged else torch.float32
    announce("The model", place, dtype)
    return Synthesiser(load_to_speak(source, place, dtype, strength), dtype=dtype)
