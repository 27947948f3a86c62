"""What distillation, DPO and GRPO share: the prompts and voices that a model practises on, and its speech of them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from gepard_train.audio.codecs import load_codec
from gepard_train.corpus.sampler import Sampler
from gepard_train.corpus.spoken import spoken_language
from gepard_train.corpus.store import CORPUS_FILE, Corpus, text_key
from gepard_train.errors import require
from gepard_train.files import shipped
from gepard_train.fsq import FRAME_RATE
from gepard_train.methods.config import GroupConfig
from gepard_train.model.default_voice import baked_voice
from gepard_train.model.gepard import Logits, by_channel
from gepard_train.model.sources import Source
from gepard_train.prompt import primary_language
from gepard_train.scoring.choice import Goal
from gepard_train.scoring.config import Duration, Hearing
from gepard_train.scoring.listening import Listener, given_or_shipped_texts, prompts_in_turn
from gepard_train.scoring.measures import is_short
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import MAX_CHARACTERS
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice, check_trainable, read_voices
from gepard_train.text.languages import check_english

_CAP_IN_EXPECTED_LENGTHS = 3
# Where no texts ship to listen to, one prompt in this many is held out for it.
_ONE_HELD_OUT_IN = 5
_MOST_CORPUS_ROWS = 2_000


@dataclass(frozen=True)
class PromptSet:
    texts: list[str]
    voices: list[ReferenceVoice]
    # The recording that the default voice was made from, if it is known. Rollouts in that voice are compared with it.
    default_voice: ReferenceVoice | None = None
    language: str = "en"
    duration: Duration = field(default_factory=Duration)
    tags: Mapping[str, str] = field(default_factory=dict)  # For the texts that do not take the model's own.

    def fingerprint(self, has_own_texts: bool) -> str:
        """The shipped prompts may grow between releases, and a run that began on them must still resume."""
        texts = self.texts if has_own_texts else None
        content = json.dumps([texts, [voice.codes.tolist() for voice in self.voices]])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def shipped_prompts(*names: str) -> list[str]:
    return [text for name in names for text in read_prompts(shipped("data", f"{name}_prompts.txt"), "prompts")]


def _with_its_short_texts(corpus: Corpus, shipped: Sequence[str]) -> list[str]:
    """The openings of its longer texts count too. Nothing that it holds out is among them."""
    rows = islice(corpus.columns("text", "split"), _MOST_CORPUS_ROWS)
    texts: dict[str, list[str]] = {"train": [], "validation": []}
    for text, split in rows:
        texts[split].append(text)
    openings = (" ".join(text.split()[:count]) for text, count in zip(texts["train"], cycle((2, 1, 2, 4))))
    short = [text for text in texts["train"] if is_short(text)]
    held_out = {"", *map(text_key, texts["validation"])}
    distinct = {text_key(text): text for text in reversed([*short, *openings, *shipped]) if len(text) <= MAX_CHARACTERS}
    return [text for key, text in reversed(distinct.items()) if key not in held_out]


def read_prompt_set(
    source: Source,
    prompts: str | None,
    english: Sequence[str],
    voices: Sequence[str],
    language: str | None,
    most_voices: int,
    seed: int,
) -> PromptSet:
    """`english` are the texts to take if the user gave no file of `prompts`."""
    corpus = Corpus(prompts) if prompts and (Path(prompts).expanduser() / CORPUS_FILE).is_file() else None
    stated = language or (corpus and spoken_language(corpus)) or source.config.language
    require(
        prompts or primary_language(stated or "en") == "en",
        f"The prompts that ship are English, and the language is '{stated}'. Give your own with prompts=.",
    )
    if corpus:
        texts = _with_its_short_texts(corpus, english if primary_language(stated or "en") == "en" else [])
    else:
        texts = read_prompts(prompts, "prompts") if prompts else list(english)
    if not stated:
        check_english(texts)
    references = read_voices(voices, source, cache(partial(load_codec, source.config.codec_id)), most_voices, seed)
    check_trainable(references)
    default = baked_voice(source)
    return PromptSet(
        texts, references, ReferenceVoice(default.name, default.codes) if default else None, stated or "en"
    )


def without(prompts: PromptSet, held_out: Sequence[str]) -> PromptSet:
    keys = set(map(text_key, held_out))
    texts = [text for text in prompts.texts if text_key(text) not in keys]
    require(texts, "Every prompt is also listened to, so none is left to train on. Give more in prompts=.")
    return replace(prompts, texts=texts)


def listener_for(prompts: PromptSet, config: Hearing, goal: Goal) -> Listener:
    language = config.judges.language or prompts.language
    has_texts = config.texts or primary_language(language) == "en"
    texts = given_or_shipped_texts(config) if has_texts else prompts.texts[::_ONE_HELD_OUT_IN][: config.limit]
    if goal.aims[0] == "short_failures":
        short = [text for text in prompts.texts if is_short(text)][::_ONE_HELD_OUT_IN][
            : config.limit - config.limit // 3
        ]
        require(short, "There are no prompts of one or two words to listen to. Add some to prompts=.")
        texts = list(dict.fromkeys(texts[: max(config.limit // 3, 1)] + short))
    said = prompts_in_turn(texts, prompts.voices or [prompts.default_voice], clones=bool(prompts.voices))
    return Listener(config, said, language, goal)


class PromptSampler:
    """A draw follows from the seed and its number alone, so a resumed run, on any number of ranks, has the same."""

    def __init__(self, prompts: PromptSet, size: int, seed: int, config: GroupConfig) -> None:
        self._prompts = prompts
        self._seed = seed
        self._config = config
        # Fewer texts than a draw holds are repeated, in other voices and with other noise.
        self._copies = -(-size // len(prompts.texts))
        self._sampler = Sampler(len(prompts.texts) * self._copies, size, seed)
        self.draws_per_epoch = self._sampler.steps_per_epoch

    def draw(self, number: int) -> list[Prompt]:
        prompts, config = self._prompts, self._config
        drawn = []
        for place, item in enumerate(self._sampler.batch(number)):
            text = prompts.texts[item // self._copies]
            seed = (self._seed, number, place)
            rng = np.random.default_rng(seed)
            clones = bool(prompts.voices) and rng.random() >= config.null_share
            voice = prompts.voices[rng.integers(len(prompts.voices))] if clones else prompts.default_voice
            cap = round(_CAP_IN_EXPECTED_LENGTHS * prompts.duration.expected(text) * FRAME_RATE)
            sampling = Sampling(temperature=config.temperature, max_frames=min(max(cap, 1), config.max_frames))
            drawn.append(Prompt(text, voice, seed, sampling, prompts.tags.get(text), clones))
        return drawn

    def mean_frames(self) -> float:
        return (
            float(np.mean([self._prompts.duration.expected(text) for text in self._prompts.texts[:1_000]])) * FRAME_RATE
        )


def kl_divergences(policy: Logits, reference: Logits) -> Tensor:
    """[outputs]: of the policy from the reference, over the 32 channels and the stop.

    A channel has at most 8 levels, so this is exact, where a language model has to estimate it from the sampled token.
    """
    ours = by_channel(policy.codes).log_softmax(-1)
    theirs = by_channel(reference.codes).log_softmax(-1)
    # Levels that a channel lacks are -inf on both sides.
    gaps = ours.nan_to_num(neginf=0) - theirs.nan_to_num(neginf=0)
    of_codes = (ours.exp() * gaps).sum((1, 2))
    stopping = F.logsigmoid(policy.stop) - F.logsigmoid(reference.stop)
    going_on = F.logsigmoid(-policy.stop) - F.logsigmoid(-reference.stop)
    return of_codes + policy.stop.sigmoid() * stopping + (-policy.stop).sigmoid() * going_on
