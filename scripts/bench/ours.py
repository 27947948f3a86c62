"""What the commands run, a step at a time: the same configs, jobs and loop, with the data read as it goes."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from threading import Event
from typing import Any
from unittest.mock import patch

import torch

from bench.workload import Done, Workload
from gepard_train.corpus.examples import Examples
from gepard_train.corpus.sampler import Sampler
from gepard_train.corpus.store import Corpus
from gepard_train.methods.config import FinetuneConfig
from gepard_train.methods.dpo import sampling
from gepard_train.methods.dpo.config import DpoConfig
from gepard_train.methods.dpo.sampling import shard_devices
from gepard_train.methods.dpo.workspace import Group, Workspace
from gepard_train.methods.supervised import finetuning_job, pretraining_job
from gepard_train.model.config import read_config
from gepard_train.model.gepard import padded_references
from gepard_train.model.sequence import pack
from gepard_train.model.sources import find_checkpoint
from gepard_train.model.tokenizer import TextTokenizer
from gepard_train.pipeline import composing
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.samples import Prompt, Sample, generate
from gepard_train.training import loop
from gepard_train.training.ranks import Ranks

_LOADER_STEPS, _LOADER_BATCH = 8, 512


class Training:
    def __init__(self, task: str, work: Workload) -> None:
        config = work.lora_config() if task == "lora" else work.pretrain_config()
        ranks = Ranks(config.trainer)
        if isinstance(config, FinetuneConfig):
            job = finetuning_job(config, find_checkpoint(work.checkpoint), None, ranks)
        else:
            job = pretraining_job(config, ranks)
        job.out.mkdir(exist_ok=True)
        self.training, self._positions = loop.Training(job, ranks), 0
        job.model.decoder.backbone.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, _module: Any, _arguments: Any, named: dict[str, Any]) -> None:
        self._positions += named["inputs_embeds"].shape[:2].numel()

    def __call__(self) -> Done:
        self._positions = 0
        record = self.training.step(Event())
        return Done(round(record["frames"]), round(record["positions"]), self._positions, record["loss"])


class Rollouts:
    """`dpo-sample`, with its files. Only the lengths are imposed, and the model stays loaded between repeats."""

    def __init__(self, work: Workload) -> None:
        texts, references, self._lengths = work.rollout_plan()
        keys = {"out": work.folder / "dpo", "device": work.device, "sample.guided_share": 1} | work.keys
        self._config = composing.build("dpo", DpoConfig, [(key, str(value)) for key, value in keys.items()])
        self._source, self.workspace = find_checkpoint(work.checkpoint), Workspace(self._config.out)
        groups = [Group(text, number) for number, text in enumerate(texts)]
        self.workspace.create(self._source, self._config.model_dump(include={"sample", "duration"}), groups, references)
        self._load = cache(sampling.load)
        device = shard_devices(self._config)[0]
        model = self._load(self._source.folder, device, self._config.trainer.precision)
        model.model.decoder.stop_head.bias.data.fill_(-1e4)
        self._positions = sum(self._source.config.slots + len(model.prompt(text)) for text in texts)

    def _with_fixed_lengths(self, model: Synthesiser, prompts: Iterable[Prompt], *rest: Any) -> Iterator[Sample]:
        def capped(prompt: Prompt) -> Prompt:
            _, group, place = prompt.seed
            cap = {"max_frames": int(self._lengths[group][place])}
            return replace(prompt, sampling=prompt.sampling.model_copy(update=cap))

        return generate(model, map(capped, prompts), *rest)

    def __call__(self) -> Done:
        shutil.rmtree(self._config.out / "rollouts", ignore_errors=True)
        with patch.multiple(sampling, load=self._load, generate=self._with_fixed_lengths):
            sampling.sample(self._config, self._source, self.workspace)
        frames = sum(len(one.codes) for chunk in self.workspace.chunks for one in self.workspace.samples(chunk))
        return Done(frames, frames + self._positions, frames + self._positions)


class Loader:
    """Everything between the corpus's files and the model's inputs, references included."""

    def __init__(self, work: Workload) -> None:
        config, self._corpus = work.pretrain_config(), Corpus(work.folder / "corpus")
        self._model = read_config(work.checkpoint)
        self._examples = Examples(self._corpus, self._model, TextTokenizer.read(work.checkpoint), config.data)
        self._sampler, self._step = Sampler(len(self._corpus), _LOADER_BATCH, 0, self._corpus.index["speaker"]), 0
        torch.set_num_threads(1)

    def __call__(self) -> Done:
        frames = positions = 0
        for step in range(self._step, self._step + _LOADER_STEPS):
            rows = self._sampler.batch(step).tolist()
            examples = self._examples.make(rows, [[0, step, place] for place in range(len(rows))], training=True)
            packed = pack([example.row for example in examples], self._model.slots, torch.device("cpu"))
            padded_references([example.reference for example in examples if example.reference is not None])
            frames, positions = frames + len(packed.codes), positions + len(packed.order)
        self._step += _LOADER_STEPS
        return Done(frames, positions, positions)


def contestant(task: str, work: Workload, repeats: int) -> Callable[[], Done]:
    return Rollouts(work) if task == "rollouts" else Loader(work) if task == "loader" else Training(task, work)
