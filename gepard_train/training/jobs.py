"""Pretraining and fine-tuning, each as a job for the loop."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gepard_train import files, fsq
from gepard_train.corpus.examples import Examples, training_texts
from gepard_train.corpus.pronunciations import read_dictionary
from gepard_train.corpus.store import Corpus
from gepard_train.methods.supervised import Supervised
from gepard_train.model import lora
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.fresh import fresh_model
from gepard_train.model.gepard import Gepard
from gepard_train.model.loading import load_model
from gepard_train.model.sources import REPLAY_FOLDER, Source
from gepard_train.training.choosing import choosing_prompts, spoken_language
from gepard_train.training.config import FinetuneConfig, PretrainConfig, SupervisedConfig
from gepard_train.training.objective import Job, Listening
from gepard_train.training.optimiser import freeze
from gepard_train.training.sizing import sized


def supervised_job(
    stage: str,
    config: SupervisedConfig,
    corpus: Corpus,
    model: Gepard,
    identity: dict[str, Any],
    parent: Source | None = None,
    voice: DefaultVoice | None = None,
    replay: Corpus | None = None,
) -> Job:
    """`replay` holds the corpus's rows and replayed ones, and is trained on in its place."""
    learns_voice = model.voice.trains_compressor and "voice" not in config.freeze
    if learns_voice and model.voice.supcon_head is None:
        model.voice.add_contrast_head()
    freeze(model, config.freeze)
    normalise = next(filter(None, (source.get("normalise") for source in corpus.sources)), model.config.normalise)
    model.config = replace(model.config, language=corpus.sources[0]["language"], normalise=normalise)
    identity = identity | {
        "corpus": f"{len(corpus):,} clips with fingerprint {corpus.fingerprint}",
        "repetition": model.config.repetition.model_dump(),
        "freeze": sorted(config.freeze),
        "data": {"favour_short": config.data.favour_short},
    }
    data = {
        "clips": len(corpus),
        "hours": round(corpus.description["frames"] / fsq.FRAME_RATE / 3_600, 3),
        "speakers": corpus.description["speakers"],
        "languages": sorted({source["language"] for source in corpus.sources if source["language"]}),
    }
    described = config.model_dump(mode="json")
    if config.trainer.min_steps and replay is None:  # With replay, its clips set the length of the run.
        weights = Examples(corpus, model.config, model.tokenizer, config.data).weights()
        epoch = len(corpus.training_rows) if weights is None else max(round(float(weights.sum())), 1)
        config = config.model_copy(update={"trainer": sized(config.trainer, epoch)})
    # Replay was spoken from the voice's reference, and the result will be served with it.
    reference = voice.codes if replay and voice else None
    objective = partial(Supervised, replay or corpus, config, reference=reference)
    job = Job(stage, config.out, config.trainer, model, objective, described, identity, parent, data)
    listening = None
    if config.listen.enabled:
        prompts = choosing_prompts(config.listen, corpus, model.config, voice)
        listening = Listening(config.listen, prompts, spoken_language(config.listen, corpus), corpus)
    return replace(job, listening=listening, callbacks=config.callbacks)


def pretraining_job(config: PretrainConfig) -> Job:
    corpus = Corpus(config.corpus)
    path = config.model.pronunciations
    dictionary = read_dictionary(path) if path else None
    model = fresh_model(config.model, corpus.codec_id, training_texts(corpus), config.trainer.seed, dictionary)
    model.config = replace(model.config, repetition=config.repetition)
    # The dictionary may move, but not change.
    identity = config.model.model_dump() | {
        "pronunciations": path and f"a file with fingerprint {files.digest([path])}"
    }
    return supervised_job("pretrain", config, corpus, model, {"model": identity})


def finetuning_job(config: FinetuneConfig, source: Source, voice: DefaultVoice | None = None) -> Job:
    model = load_model(source)
    model.config = replace(model.config, repetition=config.repetition.applied_to(model.config.repetition))
    identity: dict[str, Any] = {"checkpoint": f"weights with fingerprint {source.fingerprint}", "method": config.method}
    torch.manual_seed(config.trainer.seed)
    if config.method == "lora":
        lora.attach(model, lora.peft_config(config.lora))
        identity["lora"] = config.lora.model_dump(exclude={"dropout"})
    identity["replay"] = config.replay.model_dump() if config.replay.clips else {"clips": 0}
    replay = Corpus(config.out / REPLAY_FOLDER) if config.replay.clips else None
    return supervised_job("sft", config, Corpus(config.corpus), model, identity, source, voice, replay)
