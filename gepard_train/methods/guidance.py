"""Distillation's teacher: a frozen model with guidance, and the search by ear for the guidance that suits it.

With T the model, B the one that it was fine-tuned from, and each with the text (c) and without it (u), the teacher's
logits are `T_u + scale (T_c - T_u) + weight (B_c - B_u)`. A fine-tune on little speech loses its place in the text, and
so does its own guidance. B still knows the words, and when they end, so with any weight the stop is B's too. But B
would talk T out of what the fine-tune is for, so it has no say in a text with a new language, a tag, or a term
that its lexicon does not respell.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gepard_train import console, files
from gepard_train.devices import to_device
from gepard_train.errors import GepardError, require
from gepard_train.methods.config import GuidanceConfig
from gepard_train.model.attention import Attend
from gepard_train.model.gepard import Gepard, Logits, Voices
from gepard_train.model.loading import load_to_speak
from gepard_train.model.sequence import Packed, Row, pack
from gepard_train.model.sources import Source
from gepard_train.prompt import prompt_ids
from gepard_train.scoring import choice
from gepard_train.scoring.choice import Heard
from gepard_train.scoring.listening import Listener
from gepard_train.scoring.terms import mentions
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import MAX_FRAMES, Sampling
from gepard_train.synthesis.next_frames import guided
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.text.markup import sound_tags
from gepard_train.training.ranks import Ranks

FORMAT_VERSION = 1
GUIDANCE_FILE = "guidance.json"
# Of what guidance gains over one pass, a student may fail to learn this much.
_UNLEARNT_SHARE = 0.2


@dataclass(frozen=True)
class Guidance:
    scale: float
    weight: float
    frames: int

    @classmethod
    def first_of(cls, config: GuidanceConfig) -> "Guidance":
        return cls(config.scales[0], config.weights[0], config.frames[0])

    @property
    def sampling(self) -> Sampling:
        return Sampling(cfg_scale=self.scale, cfg_frames=self.frames)

    def __str__(self) -> str:
        span = "every frame" if self.frames == MAX_FRAMES else f"the first {self.frames} frames"
        base = f", and the base model's at {self.weight:g}" if self.weight else ""
        return f"guidance of {self.scale:g} on {span}{base}"


class _BothDecoders(nn.Module):
    """To the decode loop they are one model with twice the layers, so they share its cache and its frames."""

    def __init__(self, tuned: Gepard, base: Gepard, weight: float) -> None:
        super().__init__()
        self.tuned = tuned.decoder
        self.base = base.decoder
        self.frames = tuned.decoder.frames
        self._weight = weight

    def forward(self, packed: Packed, prefixes: Tensor | None, attend: Attend | None = None) -> Logits:
        def later(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            assert attend is not None
            return attend(layer + len(self.tuned.backbone.layers), query, key, value)

        own_prefixes, base_prefixes = (None, None) if prefixes is None else prefixes.chunk(2, -1)
        own = self.tuned(packed, own_prefixes, attend)
        base = self.base(packed, base_prefixes, later if attend else None)
        return Logits(torch.cat([own.codes, self._weight * base.codes], 1), base.stop)


class _BothVoices(nn.Module):
    def __init__(self, tuned: Gepard, base: Gepard, default_voice: np.ndarray | None) -> None:
        super().__init__()
        self.tuned = tuned.voice
        self.base = base.voice
        self._default_voice = default_voice

    def forward(self, references: Sequence[np.ndarray | None]) -> Voices:
        own = self.tuned(references)
        base = self.base([self._default_voice if codes is None else codes for codes in references])
        return own._replace(prefixes=torch.cat([own.prefixes, base.prefixes], -1))


class _BothModels(Gepard):
    def __init__(self, tuned: Gepard, base: Gepard, weight: float, default_voice: np.ndarray | None) -> None:
        nn.Module.__init__(self)
        self.config = tuned.config
        self.tokenizer = tuned.tokenizer
        self.add_module("decoder", _BothDecoders(tuned, base, weight))
        self.add_module("voice", _BothVoices(tuned, base, default_voice))


class _Teacher(Synthesiser):
    def __init__(self, both: _BothModels, own: Synthesiser, is_new: Callable[[str, str | None], bool]) -> None:
        super().__init__(both, dtype=own.dtype)
        self._own = own
        self._is_new = is_new

    def for_text(self, text: str, language: str | None) -> Synthesiser:
        return self._own if self._is_new(text, self.model.config.language if language is None else language) else self


@dataclass(frozen=True)
class Teachers:
    """Makes a teacher of any model that was fine-tuned from `base`."""

    base: Gepard | None
    # A recording of the fine-tune's default voice, which the base has to clone.
    default_voice: np.ndarray | None = None
    base_fingerprint: str | None = None
    # Whether a text, with its tag, has something that the base cannot say.
    is_new: Callable[[str, str | None], bool] = lambda text, language: False

    def of(self, model: Synthesiser, guidance: Guidance) -> Synthesiser:
        if self.base is None or not guidance.weight:
            return model
        return _Teacher(_BothModels(model.model, self.base, guidance.weight, self.default_voice), model, self.is_new)

    def speaker(self, guidance: Guidance, model: Synthesiser) -> tuple[Synthesiser, Sampling]:
        return self.of(model, guidance), guidance.sampling


def load_frozen(source: Source, ranks: Ranks) -> Synthesiser:
    """Each rank has a whole copy, in the precision of training."""
    return Synthesiser(load_to_speak(source, ranks.device, ranks.dtype).requires_grad_(False), dtype=ranks.dtype)


def load_teachers(
    base: Source | None, config: GuidanceConfig, voice: ReferenceVoice | None, ranks: Ranks, terms: Collection[str] = ()
) -> Teachers:
    if base is None or not any(config.weights):
        return Teachers(None)
    unknown = [term for term in terms if term not in base.config.lexicon]

    def is_new(text: str, language: str | None) -> bool:
        return not base.knows(language) or bool(sound_tags(text)) or mentions(text, unknown, language or "en")

    default_voice = voice.codes if voice and base.config.slots else None
    return Teachers(load_frozen(base, ranks).model, default_voice, base.fingerprint, is_new)


@torch.no_grad()
def guided_logits(teacher: Gepard, guidance: Guidance, rows: Sequence[Row], prefixes: Tensor) -> Logits:
    """On frames that are given, just what the decode loop would sample from."""
    slots, device = teacher.config.slots, teacher.device
    with_text = teacher.decoder(pack(rows, slots, device), prefixes)
    no_text = prompt_ids([], teacher.config.special_tokens)
    # Beyond the guided frames, a row stands in for its own textless branch, which leaves its logits as they are.
    starts = np.cumsum([0, *(len(row.codes) + 1 for row in rows)])
    early = [Row(no_text, row.codes[: guidance.frames - 1]) for row in rows]
    places = np.concatenate([start + np.arange(len(row.codes) + 1) for start, row in zip(starts, early, strict=False)])
    textless = teacher.decoder(pack(early, slots, device), prefixes).codes
    textless = with_text.codes.index_copy(0, to_device(places, device), textless)
    return Logits(guided(with_text.codes, textless, guidance.scale), with_text.stop)


@dataclass(frozen=True)
class Search:
    """`guidance.json`: what was heard of one model, so that a resumed run has the same teacher."""

    fingerprint: str
    settings: dict[str, Any]
    one_pass: Heard
    heard: list[tuple[Guidance, Heard]]
    chosen: Guidance | None  # None if one pass is best.

    def write(self, run: Path) -> None:
        files.write_json(run / GUIDANCE_FILE, {"format_version": FORMAT_VERSION} | asdict(self))


def read_search(run: Path) -> Search | None:
    if not (run / GUIDANCE_FILE).is_file():
        return None
    stored = files.read_stamped(run / GUIDANCE_FILE, FORMAT_VERSION)
    heard = [(Guidance(**guidance), Heard(**figures)) for guidance, figures in stored["heard"]]
    chosen = Guidance(**stored["chosen"]) if stored["chosen"] else None
    return Search(stored["fingerprint"], stored["settings"], Heard(**stored["one_pass"]), heard, chosen)


def teacher_of(run: Path, config: GuidanceConfig, teachers: Teachers) -> Guidance:
    found = read_search(run)
    if not (found and found.chosen and found.settings.items() >= config.model_dump().items()):
        raise GepardError(
            f"{run} holds a run with other guidance.* keys. Restore them to resume, or choose another out=."
        )
    require(
        not found.chosen.weight or found.settings["base"] == teachers.base_fingerprint,
        f"{run} began with a base model that is not there now. Name it with base=, or choose another out=.",
    )
    return found.chosen


def search(
    run: Path,
    source: Source,
    model: Synthesiser,
    teachers: Teachers,
    config: GuidanceConfig,
    listener: Listener,
    is_thorough: bool = True,
) -> Search:
    """Changes one setting at a time, from the best teacher so far. `model` is `source`, loaded.

    A fine-tune is not thorough: it is after the voice, so any teacher will do whose student keeps the words.
    """
    settings = config.model_dump() | listener.settings | {"texts": listener.texts, "base": teachers.base_fingerprint}
    if (earlier := read_search(run)) and (earlier.fingerprint, earlier.settings) == (source.fingerprint, settings):
        listener.start = listener.start or earlier.one_pass
        return earlier
    one_pass, _ = listener.hear(model, 0)
    start = listener.start = listener.start or one_pass
    console.say(f"In one pass: {one_pass}.")
    weights = config.weights if teachers.base else [0.0]
    if all(teachers.is_new(text, model.model.config.language) for text in listener.texts):
        weights = weights[:1]  # No other would sound any different.
    leader = replace(Guidance.first_of(config), weight=weights[0])
    heard: dict[Guidance, Heard] = {}

    def is_ample(teacher: Heard) -> bool:
        """Whether its student, too, will be as easy to understand as the starting model."""
        return teacher.wer + _UNLEARNT_SHARE * max(one_pass.wer - teacher.wer, 0) <= start.wer

    def is_needless(guidance: Guidance, setting: str) -> bool:
        """More guidance than keeps the words costs voice. Less than helps them, and is not yet ample, will not do."""
        if is_thorough or leader not in heard:
            return False
        if getattr(guidance, setting) > getattr(leader, setting):
            return heard[leader].wer <= start.wer
        stronger = (one for other, one in heard.items() if getattr(other, setting) > getattr(guidance, setting))
        return any(one.wer < one_pass.wer and not is_ample(one) for one in stronger)

    tried: dict[str, Sequence[Any]] = {"weight": weights, "scale": config.scales, "frames": config.frames}
    for setting, values in tried.items():
        for guidance in [replace(leader, **{setting: value}) for value in values]:
            if guidance in heard or is_needless(guidance, setting):
                continue
            heard[guidance], _ = listener.hear(teachers.of(model, guidance), 0, guidance.sampling)
            console.say(f"With {guidance}: {heard[guidance]}.")
            # Each list leads away from its first value, so beyond one that does harm lie only worse ones.
            harms = [choice.harms(heard[one], start, listener.goal) for one in (guidance, leader)]
            if harms[0] and not harms[1]:
                break
        candidates = list(heard.values())
        if not is_thorough:
            candidates = list(filter(is_ample, candidates)) or [min(candidates, key=lambda one: one.wer)]
        promising = choice.most_promising(candidates, start, listener.goal)
        leader = next(guidance for guidance, figures in heard.items() if figures is promising)
        if not is_thorough and choice.is_safe(promising, start, listener.goal):
            break
    # The student keeps the teacher's voice at best, so guidance has to earn its place by the words.
    is_clearer = choice.gains(
        heard[leader], one_pass, choice.Goal(aims=["wer", *listener.goal.aims[: listener.goal.must_gain]])
    )
    is_better = choice.most_promising([one_pass, heard[leader]], start, listener.goal) is heard[leader]
    helps = is_better and (is_clearer or choice.harms(one_pass, start, listener.goal))
    found = Search(source.fingerprint, settings, one_pass, list(heard.items()), leader if helps else None)
    found.write(run)
    return found
