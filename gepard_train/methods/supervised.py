"""Pretraining and fine-tuning: next-frame prediction on recordings, and the speaker regularisers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gepard_train import files, fsq, migrations
from gepard_train.corpus.examples import NO_EMPHASIS, Emphasis, Example, Examples, training_texts
from gepard_train.corpus.phrases import read_cuts
from gepard_train.corpus.pronunciations import read_dictionary
from gepard_train.corpus.sampler import Sampler, divide
from gepard_train.corpus.store import NO_SPEAKER, Corpus
from gepard_train.devices import to_device
from gepard_train.methods.config import FinetuneConfig, PretrainConfig, SupervisedConfig
from gepard_train.methods.guided_attention import GuidedAttention
from gepard_train.methods.vocabulary import extend_tokenizer, tagged_rows
from gepard_train.model import lora
from gepard_train.model.config import read_config, read_metadata
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.fresh import fresh_model
from gepard_train.model.gepard import Gepard, Voices
from gepard_train.model.likelihood import likelihood
from gepard_train.model.loading import load_model
from gepard_train.model.sequence import Row, pack
from gepard_train.model.sources import Source, read_run, saved_steps
from gepard_train.model.tokenizer import TextTokenizer
from gepard_train.prompt import prompt_ids
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.voices import ReferenceVoice, named_speakers
from gepard_train.training.job import PROMPT_ALLOWANCE, Job, MicroBatch, pass_size
from gepard_train.training.optimiser import freeze
from gepard_train.training.ranks import Ranks

_DIVERGED_AT = 0.15
_TEXTS_TO_MEASURE = 2_000
# A rank with no clip for a pass still has to take part in it, and runs this at weight zero.
_BLANK = np.zeros((1, fsq.CHANNELS), np.uint8)
FILLER = Example(Row([0], _BLANK), _BLANK, None, NO_SPEAKER)


def ramp(step: int, start: int, length: int) -> float:
    return 0.0 if step < start else min((step - start + 1) / max(length, 1), 1.0)


def diversity_losses(queries: Tensor, margin: float) -> Tensor:
    """[clips, K, width] to [clips]."""
    variance = (queries - queries.mean(1, keepdim=True)).square().mean(1)
    # Slots that have collapsed are just where the root's gradient would be infinite.
    return F.relu(margin - (variance + 1e-12).sqrt()).mean(-1)


def contrastive_loss(projections: Tensor, speakers: Tensor, temperature: float) -> Tensor:
    """Supervised contrast over [clips, d]. Clips whose speaker is negative take no part."""
    unit = F.normalize(projections, dim=-1)
    known = speakers >= 0
    others = known[:, None] & known & ~torch.eye(len(speakers), dtype=torch.bool, device=speakers.device)
    positives = others & (speakers[:, None] == speakers)
    log_shares = (unit @ unit.T / temperature).masked_fill(~others, -1e9).log_softmax(-1)
    per_clip = -(log_shares * positives).sum(1) / positives.sum(1).clamp(min=1)
    return per_clip.sum() / positives.any(1).sum().clamp(min=1)


def query_similarities(queries: Tensor) -> Tensor:
    """[clips]: the mean cosine between different slots. Near 1, they have collapsed."""
    slots = queries.shape[1]
    return (F.normalize(queries, dim=-1).sum(1).square().sum(-1) - slots) / max(slots * (slots - 1), 1)


class _Batch(NamedTuple):
    rows: np.ndarray  # Of every rank.
    passes: list[list[int]]  # This rank's, as places among the rows.
    places: list[int]
    examples: list[Example]  # For those places, and then the filler.
    frames: int  # Of every rank.


class Supervised:
    # The other terms are left out, since their weights rise on a schedule.
    watched_loss = "code_loss"

    def __init__(
        self,
        corpus: Corpus,
        config: SupervisedConfig,
        model: Gepard,
        ranks: Ranks,
        reference: np.ndarray | None = None,
        emphasis: Emphasis = NO_EMPHASIS,
    ) -> None:
        """With `reference`, every row is spoken from those codes, and not from another clip of its speaker."""
        self._corpus, self._config, self._model, self._ranks = corpus, config, model, ranks
        self._reference = reference
        self._emphasis = emphasis
        rows, trainer = corpus.training_rows, config.trainer
        self._held_out = np.random.default_rng(0).permutation(corpus.validation_rows)[: trainer.validation_size]
        self.positions_per_step = (corpus.description["frames"] / len(corpus) + PROMPT_ALLOWANCE) * trainer.batch_size
        self.items = len(rows)
        self._upcoming: dict[int, _Batch] = {}
        self._trains_voice = any(parameter.requires_grad for parameter in model.voice.parameters())
        self.has_validation = len(self._held_out) > 0
        self.diverged_at = _DIVERGED_AT if trainer.stop_on_divergence else math.inf

    # These wait for their first use, since a run that resumes brings the tokenizer that it began with.

    @cached_property
    def _examples(self) -> Examples:
        model = self._model
        return Examples(self._corpus, model.config, model.tokenizer, self._config.data, self._reference, self._emphasis)

    @cached_property
    def _guide(self) -> GuidedAttention | None:
        return GuidedAttention(self._examples, self._model.config) if self._config.loss.alignment_weight else None

    @cached_property
    def _sampler(self) -> Sampler:
        trainer, speakers = self._config.trainer, self._corpus.index["speaker"][self._corpus.training_rows]
        return Sampler(self.items, trainer.batch_size, trainer.seed, speakers, self._examples.weights())

    @cached_property
    def steps_per_epoch(self) -> int:
        return self._sampler.steps_per_epoch

    def summary(self) -> str:
        corpus = self._corpus
        hours = corpus.index["frames"][corpus.training_rows].sum() / fsq.FRAME_RATE / 3_600
        return (
            f"{len(corpus.training_rows):,} clips, {hours:,.2f} hours, {corpus.description['speakers']:,} speakers; "
            f"{len(self._held_out):,} validation clips"
        )

    def _rows(self, step: int) -> np.ndarray:
        return self._corpus.training_rows[self._sampler.batch(step)]

    def token_ids(self) -> set[int]:
        ranks, special = self._ranks, self._model.config.special_tokens
        return self._examples.token_ids(ranks.rank, ranks.count) | {*FILLER.row.prompt, *prompt_ids([], special)}

    def names(self, step: int) -> list[str]:
        return [self._corpus.value(row, "id") for row in self._rows(step)]

    def prompts(self, count: int) -> list[Prompt]:
        rows = [*self._held_out[:count], *self._corpus.training_rows[:count]][:count]
        examples = self._examples.make(rows, [[row] for row in rows], training=False)
        return [
            Prompt(
                self._corpus.value(row, "text"),
                None if example.reference is None else ReferenceVoice("", example.reference),
                seed=(number,),
                language=self._corpus.value(row, "language") or "",
            )
            for number, (row, example) in enumerate(zip(rows, examples, strict=True))
        ]

    def micro_batches(self, step: int | None) -> Iterator[MicroBatch]:
        if step is not None:
            batch = self._upcoming.pop(step, None) or self._read(self._rows(step), step)
            yield from self._batch(batch, batch.frames, len(batch.rows), step)
            # A GPU is still working through the last backward pass, so it does not wait for this.
            self._upcoming = {step + 1: self._read(self._rows(step + 1), step + 1)}
            return
        size = self._config.trainer.batch_size
        frames = int(self._corpus.index["frames"][self._held_out].sum())
        for start in range(0, len(self._held_out), size):
            batch = self._read(self._held_out[start : start + size], None)
            yield from self._batch(batch, frames, len(self._held_out), None)

    def _read(self, rows: np.ndarray, step: int | None) -> _Batch:
        ranks, trainer = self._ranks, self._config.trainer
        seeds = [[row] if step is None else [trainer.seed, step, place] for place, row in enumerate(rows.tolist())]
        lengths = self._examples.lengths(rows, seeds, training=step is not None)
        passes = divide((lengths + PROMPT_ALLOWANCE).tolist(), pass_size(self._model, ranks), ranks.count)[ranks.rank]
        places = [place for members in passes for place in members]
        examples = self._examples.make(rows[places].tolist(), [seeds[place] for place in places], step is not None)
        return _Batch(rows, passes, places, [*examples, FILLER], int(lengths.sum()))

    def _batch(self, batch: _Batch, frames: int, clips: int, step: int | None) -> Iterator[MicroBatch]:
        """The losses are sums over the batch, divided by `frames`, which are those of that many clips."""
        ranks, (rows, passes, places, examples, _) = self._ranks, batch
        with ranks.autocast():
            voices = self._model.voice([example.reference for example in examples])
        # The contrastive loss needs the whole step's prefixes at once, however many passes the decoder takes. So the
        # passes leave their gradients here, and the Q-Former's one backward pass comes last.
        learns_voice = self._trains_voice and step is not None
        prefixes = voices.prefixes.detach().requires_grad_(learns_voice)
        start = 0
        for members in passes:
            part = slice(start, start + len(members)) if members else slice(-1, None)
            yield self._loss(examples[part], prefixes[part], bool(members), frames, frames + clips)
            start += len(members)
        if step is not None:
            nulls = sum(example.reference is None for example in examples[:-1])
            metrics = {"null_share": torch.tensor(nulls / len(rows))}
            loss = torch.zeros(())
            if learns_voice:
                assert prefixes.grad is not None
                if self._model.voice.trains_compressor:
                    speakers = {p: e.speaker for p, e in zip(places, examples, strict=False) if e.reference is not None}
                    loss = self._regularise(voices, speakers, len(rows), step, metrics)
                # Its value is 0, but it hands the passes' gradient on. `Ranks.backward` had scaled that already.
                gradient_carrier = ((voices.prefixes - prefixes.detach()) * prefixes.grad).sum() / ranks.gradient_scale
                loss = loss + gradient_carrier
            yield MicroBatch(loss, metrics)

    def _loss(self, examples: list[Example], prefixes: Tensor, counts: bool, frames: int, outputs: int) -> MicroBatch:
        config, device = self._config.loss, self._ranks.device
        packed = pack([example.row for example in examples], self._model.config.slots, device)
        with self._ranks.autocast():
            logits = self._model.decoder(packed, prefixes, observe=self._guide.observe if self._guide else None)
        targets = to_device(np.concatenate([example.targets for example in examples]), device).long()
        logits = logits.at_temperature(config.temperature)
        terms = likelihood(logits, packed, targets)
        channels = -terms.codes.sum(0) * (counts / frames)
        stop = terms.stop_cross_entropy(config.stop_positive_weight).sum() * (counts / outputs)
        metrics = {"code_loss": channels.sum(), "stop_loss": stop, "channel_loss": channels}
        loss = channels.sum() + config.stop_weight * stop
        if self._guide:
            prompts = [example.row.prompt for example in examples]
            clips = [example.targets for example in examples]
            metrics["alignment_loss"] = self._guide.loss(packed, prompts, clips) * (counts / frames)
            loss = loss + config.alignment_weight * metrics["alignment_loss"]
        return MicroBatch(loss, metrics, counts * sum(packed.lengths), counts * len(targets))

    def _regularise(
        self, voices: Voices, speakers: dict[int, int], size: int, step: int, metrics: dict[str, Tensor]
    ) -> Tensor:
        """`speakers` maps this rank's places in the step's batch, those with a reference, to their speakers."""
        ranks, config = self._ranks, self._config.loss
        own_labels = np.zeros(size, np.int64)
        own_labels[list(speakers)] = [speaker + 1 for speaker in speakers.values()]
        places = to_device(np.array(list(speakers), np.int64), ranks.device)
        labels = ranks.sum(to_device(own_labels, ranks.device)) - 1
        own = voices.projections.new_zeros(size, voices.projections.shape[1]).index_copy(0, places, voices.projections)
        # Every rank computes the whole loss, with a gradient to its own rows. Together they make the whole gradient.
        contrast = contrastive_loss(ranks.sum(own) + (own - own.detach()), labels, config.contrast_temperature)
        contrast = contrast - contrast.detach() * (1 - 1 / ranks.count)
        referenced = (labels >= 0).sum().clamp(min=1)
        diversity = diversity_losses(voices.queries, config.diversity_margin).sum() / referenced
        similarity = query_similarities(voices.queries.detach()).sum() / referenced
        metrics |= {"contrast_loss": contrast, "diversity_loss": diversity, "query_similarity": similarity}
        return (
            config.diversity_weight * ramp(step, config.regularisers_start, config.diversity_ramp) * diversity
            + config.contrast_weight * ramp(step, config.regularisers_start, config.contrast_ramp) * contrast
        )


def supervised_job(
    stage: str,
    config: SupervisedConfig,
    model: Gepard,
    ranks: Ranks,
    identity: dict[str, Any],
    emphasis: Emphasis = NO_EMPHASIS,
) -> Job:
    corpus = Corpus(config.corpus)
    learns_voice = model.voice.trains_compressor and "voice" not in config.freeze
    if learns_voice and model.voice.supcon_head is None:
        model.voice.add_contrast_head()
    freeze(model, config.freeze)
    sample = corpus.training_rows[:: len(corpus.training_rows) // _TEXTS_TO_MEASURE + 1]
    texts = (corpus.value(row, "text") for row in sample)
    model.config = model.config.trained_on(corpus.sources, texts, is_new=stage == "pretrain")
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
    examples = Examples(corpus, model.config, model.tokenizer, config.data, emphasis=emphasis)
    weights = examples.weights() if config.trainer.min_steps else None
    epoch = len(corpus.training_rows) if weights is None else max(round(float(weights.sum())), 1)
    trainer = config.trainer.sized_for(epoch)
    objective = Supervised(corpus, config.model_copy(update={"trainer": trainer}), model, ranks, emphasis=emphasis)
    rates = config.trainer.rates.model_dump()
    return Job(stage, config.out, trainer, model, objective, described, identity, data=data, rates=rates)


def pretraining_job(config: PretrainConfig, ranks: Ranks) -> Job:
    corpus = Corpus(config.corpus)
    path = config.model.pronunciations
    dictionary = read_dictionary(path) if path else None
    model = fresh_model(config.model, corpus.codec_id, training_texts(corpus), config.trainer.seed, dictionary)
    model.config = replace(model.config, repetition=config.repetition)
    # The dictionary may move, but not change.
    identity = config.model.model_dump() | {
        "pronunciations": path and f"a file with fingerprint {files.digest([path])}"
    }
    return supervised_job("pretrain", config, model, ranks, {"model": identity})


def _recorded_tags(step: Path) -> list[str]:
    return list(read_metadata(step).get("data", {}).get("tags", ()))


def finetuning_job(config: FinetuneConfig, source: Source, voice: DefaultVoice | None, ranks: Ranks) -> Job:
    model = load_model(source)
    model.config = replace(model.config, repetition=config.repetition.applied_to(model.config.repetition))
    identity: dict[str, Any] = {"checkpoint": f"weights with fingerprint {source.fingerprint}", "method": config.method}
    corpus, begun = Corpus(config.corpus), saved_steps(config.out)
    if begun:  # It goes on with its own tokens. The loop restores their rows.
        own = read_config(begun[0]).special_tokens
        added, tags = own.tokeniser_length - model.config.special_tokens.tokeniser_length, _recorded_tags(begun[0])
        model.config = replace(model.config, special_tokens=own)
        model.tokenizer = TextTokenizer.read(begun[0]) if added else model.tokenizer
    else:
        added, tags = extend_tokenizer(model, source, corpus, config)
    torch.manual_seed(config.trainer.seed)
    if config.method == "lora":
        lora.attach(model, lora.peft_config(config.lora))
        lora.train_last_tokens(model, added)
        identity["lora"] = config.lora.model_dump(exclude={"dropout"})
    speakers = named_speakers(corpus, config.data.reference_max_seconds) if model.config.slots else {}
    emphasis = Emphasis(read_cuts(config.out, corpus), speakers, tagged_rows(corpus) if tags else ())
    job = supervised_job("sft", config, model, ranks, identity, emphasis)
    job = replace(job, parent=source, speakers=speakers, data=job.data | ({"tags": tags} if tags else {}))
    if held := migrations.held_corpus(config.out, read_run(config.out)):
        objective = Supervised(Corpus(held), config, model, ranks, voice.codes if voice else None)
        job = replace(job, trainer=config.trainer, objective=objective)
    return job
