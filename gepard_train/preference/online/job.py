"""What a GRPO run is made of: its prompts and voices, and the job for the loop."""

import hashlib
import json
from functools import cache, partial

import torch

from gepard_train import console
from gepard_train.audio.codecs import load_codec
from gepard_train.corpus.store import text_key
from gepard_train.errors import require
from gepard_train.files import shipped
from gepard_train.model import lora
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.loading import load_model
from gepard_train.model.sources import Source
from gepard_train.preference.online.config import GrpoConfig
from gepard_train.preference.online.objective import GroupRelative
from gepard_train.preference.online.rollouts import Material
from gepard_train.prompt import primary_language
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice, check_trainable, read_voices
from gepard_train.text.languages import check_english
from gepard_train.training.choosing import given_or_shipped_texts, prompts_in_turn
from gepard_train.training.objective import Job, Listening

# Where no texts ship to listen to, one prompt in this many is held out for it.
_ONE_HELD_OUT_IN = 5


def read_material(config: GrpoConfig, source: Source, voice: DefaultVoice | None) -> tuple[Material, list[str]]:
    """What the run trains on, and the texts that it listens to, which it never trains on."""
    stated = config.judges.language or source.config.language
    is_english = primary_language(stated or "en") == "en"
    require(
        config.prompts or is_english,
        f"The prompts that ship are English, and the language is '{stated}'. Give your own with prompts=.",
    )
    prompts = read_prompts(config.prompts or shipped("data", "grpo_prompts.txt"), "prompts")
    if not stated:
        check_english(prompts)

    listened_to: list[str] = []
    if config.listen.enabled:
        is_given = config.listen.texts or is_english
        listened_to = given_or_shipped_texts(config.listen) if is_given else prompts[::_ONE_HELD_OUT_IN]
        listened_to = listened_to[: config.listen.limit]
        held_out = set(map(text_key, listened_to))
        prompts = [prompt for prompt in prompts if text_key(prompt) not in held_out]
        require(prompts, "Every prompt is also listened to, so none is left to train on. Give more in prompts=.")

    codec = cache(partial(load_codec, source.config.codec_id))
    voices = read_voices(config.voices, source, codec, config.sample.max_voices, config.trainer.seed)
    check_trainable(voices)
    if source.config.slots and not voices:
        console.say("No voices= were given, so GRPO will improve the default voice alone.")
    default = ReferenceVoice(voice.name, voice.codes) if voice else None
    return Material(prompts, voices, default, stated or "en"), listened_to


def _listening(config: GrpoConfig, material: Material, texts: list[str]) -> Listening:
    prompts = prompts_in_turn(texts, material.voices or [material.default_voice], clones=bool(material.voices))
    weights = config.reward
    # Listening cannot tell what a user's own reward is after. With one, the latest step that does no harm is kept.
    worth = {"wer": 0.0, "similarity": 0.0}
    if not config.rewards:
        worth = {"wer": weights.intelligibility + weights.likelihood, "similarity": weights.similarity}
    return Listening(config.listen, prompts, config.listen.judges.language or material.language, worth=worth)


def grpo_job(config: GrpoConfig, source: Source, material: Material, listened_to: list[str]) -> Job:
    model = load_model(source)
    torch.manual_seed(config.trainer.seed)
    lora.attach(model, lora.peft_config(config.lora))
    # The shipped prompts may grow between releases, and a run that began on them must still resume.
    content = json.dumps([config.prompts and material.prompts, [voice.codes.tolist() for voice in material.voices]])
    identity = {
        "checkpoint": f"weights with fingerprint {source.fingerprint}",
        "the fingerprint of the prompts and voices": hashlib.sha256(content.encode()).hexdigest()[:16],
        "lora": config.lora.model_dump(exclude={"dropout"}),
    }
    return Job(
        "grpo",
        config.out,
        config.trainer,
        model,
        partial(GroupRelative, material, config),
        config.model_dump(mode="json"),
        identity,
        source,
        {"prompts": len(material.prompts), "voices": len(material.voices)},
        listening=_listening(config, material, listened_to) if listened_to else None,
        callbacks=config.callbacks,
    )
