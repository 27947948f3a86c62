"""Which prompts are spoken in which voices, and how long each should take."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from gepard_train import console
from gepard_train.audio.codecs import load_codec
from gepard_train.corpus.store import Corpus
from gepard_train.errors import require
from gepard_train.files import shipped
from gepard_train.fsq import FRAME_RATE
from gepard_train.model.sources import Source
from gepard_train.preference.config import DpoConfig, SampleConfig
from gepard_train.preference.workspace import Group, Workspace
from gepard_train.scoring.config import Duration, spoken_words
from gepard_train.settings import differences
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice, check_trainable, read_voices

_FITTED_CLIPS = 20_000
# A corpus of long sentences says little about a single word, which still takes a moment to start and end.
_LEAST_BASE_SECONDS = 0.3


@dataclass(frozen=True)
class Material:
    prompts: list[str]
    voices: list[ReferenceVoice]
    duration: Duration


def fitted_duration(corpus: Corpus) -> Duration:
    rows = np.random.default_rng(0).permutation(len(corpus))[:_FITTED_CLIPS]
    words = np.array([spoken_words(corpus.value(row, "text")) for row in rows], float)
    seconds = corpus.index["frames"][rows] / FRAME_RATE
    unusable = f"fit_duration={corpus.folder}: its clips do not grow longer with their words. Use another corpus."
    require(words.std() > 0, unusable)
    base = max(np.polyfit(words, seconds, 1)[1], _LEAST_BASE_SECONDS)
    per_word = round(float(words @ (seconds - base) / (words @ words)), 3)
    require(per_word > 0, unusable)
    return Duration(base_seconds=round(float(base), 3), seconds_per_word=per_word)


def read_material(config: DpoConfig, source: Source) -> Material:
    config.check_prompts_suit(config.judges.language or source.config.language)
    prompts = read_prompts(config.prompts or shipped("data", "dpo_prompts.txt"), "prompts")
    codec, duration = cache(partial(load_codec, source.config.codec_id)), config.duration
    voices = read_voices(config.voices, source, codec, config.sample.max_voices, config.sample.seed)
    check_trainable(voices)
    if config.fit_duration:
        duration = fitted_duration(Corpus(config.fit_duration))
        console.say(f"A text is expected to take {duration.base_seconds} s, and {duration.seconds_per_word} s a word.")
    if source.config.slots and not voices:
        console.say("No voices= were given, so DPO will improve the default voice alone.")
    return Material(prompts, voices, duration)


def plan_groups(prompts: list[str], voices: int, config: SampleConfig) -> list[Group]:
    rng, groups = np.random.default_rng(config.seed), []
    for number in rng.permutation(len(prompts))[: config.limit]:
        chosen = rng.permutation(voices)[: config.voices_per_text].tolist() or [None]
        groups += [Group(prompts[number], None if rng.random() < config.null_share else voice) for voice in chosen]
    return groups


def prepare(config: DpoConfig, source: Source, material: Material) -> Workspace:
    """Plans the groups, or checks that the plan in `out` is the one that these settings give."""
    workspace, voices = Workspace(config.out), [voice.codes for voice in material.voices]
    groups = plan_groups(material.prompts, len(voices), config.sample)
    settings = {"sample": config.sample.model_dump(), "duration": material.duration.model_dump()}
    if not workspace.exists:
        workspace.create(source, settings, groups, voices)
        return workspace
    changes = differences(workspace.plan["settings"], settings)
    # The shipped prompts may grow between releases, and a run that began on them must still resume.
    same_prompts = config.prompts is None or groups == workspace.groups
    same_voices = len(voices) == len(workspace.voices) and all(map(np.array_equal, voices, workspace.voices))
    if not changes and not (same_prompts and same_voices):
        changes = ["the prompts or the voices differ"]
    require(
        not changes,
        f"{config.out} holds rollouts of other settings: {'; '.join(changes)}. Restore them, or choose another out=.",
    )
    return workspace
