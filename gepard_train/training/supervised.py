"""The objective of pretraining and fine-tuning: next-frame prediction, and the speaker regularisers."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gepard_train import fsq
from gepard_train.corpus.examples import Example, Examples
from gepard_train.corpus.sampler import Sampler, divide
from gepard_train.corpus.store import NO_SPEAKER, Corpus
from gepard_train.model.gepard import Gepard, Voices
from gepard_train.model.likelihood import likelihood
from gepard_train.model.sequence import Row, pack
from gepard_train.training.config import SupervisedConfig
from gepard_train.training.objective import PROMPT_ALLOWANCE, Prompt, Share
from gepard_train.training.ranks import Ranks
from gepard_train.training.speaker_losses import contrastive_loss, diversity_losses, query_similarities, ramp

# A rank with no clip for a pass still has to take part in it, and runs this at weight zero.
_BLANK = np.zeros((1, fsq.CHANNELS), np.uint8)
FILLER = Example(Row([0], _BLANK), _BLANK, None, NO_SPEAKER)


class Supervised:
    def __init__(self, corpus: Corpus, config: SupervisedConfig, model: Gepard, ranks: Ranks) -> None:
        self._corpus, self._config, self._model, self._ranks = corpus, config, model, ranks
        self._examples = Examples(corpus, model.config, model.tokenizer, config.data)
        rows, trainer = corpus.training_rows, config.trainer
        speakers = corpus.index["speaker"][rows]
        self._sampler = Sampler(len(rows), trainer.batch_size, trainer.seed, speakers, self._examples.weights())
        self._held_out = np.random.default_rng(0).permutation(corpus.validation_rows)[: trainer.validation_size]
        self._trains_voice = any(parameter.requires_grad for parameter in model.voice.parameters())
        self.steps_per_epoch, self.has_validation = self._sampler.steps_per_epoch, len(self._held_out) > 0

    def summary(self) -> str:
        corpus = self._corpus
        hours = corpus.index["frames"][corpus.training_rows].sum() / fsq.FRAME_RATE / 3_600
        return (
            f"{len(corpus.training_rows):,} clips, {hours:,.2f} hours, {corpus.description['speakers']:,} speakers; "
            f"{len(self._held_out):,} validation clips"
        )

    def _rows(self, step: int) -> np.ndarray:
        return self._corpus.training_rows[self._sampler.batch(step)]

    def names(self, step: int) -> list[str]:
        return [self._corpus.value(row, "id") for row in self._rows(step)]

    def prompts(self, count: int) -> list[Prompt]:
        rows = [*self._held_out[:count], *self._corpus.training_rows[:count]][:count]
        examples = self._examples.make(rows, [[row] for row in rows], training=False)
        return [
            Prompt(self._corpus.value(row, "text"), self._corpus.value(row, "language") or "", example.reference)
            for row, example in zip(rows, examples, strict=True)
        ]

    def shares(self, step: int | None) -> Iterator[Share]:
        if step is not None:
            rows = self._rows(step)
            yield from self._batch(rows, rows, step)
            return
        size = self._config.trainer.batch_size
        for start in range(0, len(self._held_out), size):
            yield from self._batch(self._held_out[start : start + size], self._held_out, None)

    def _batch(self, rows: np.ndarray, counted: np.ndarray, step: int | None) -> Iterator[Share]:
        """The losses are sums over `rows`, divided by the frames of `counted`."""
        ranks, trainer, lengths = self._ranks, self._config.trainer, self._corpus.index["frames"]
        costs = (lengths[rows].astype(int) + PROMPT_ALLOWANCE).tolist()
        passes = divide(costs, trainer.frame_budget, ranks.count)[ranks.rank]
        places = [place for members in passes for place in members]
        seeds = [[rows[place]] if step is None else [trainer.seed, step, place] for place in places]
        examples = [*self._examples.make(rows[places].tolist(), seeds, training=step is not None), FILLER]
        with ranks.autocast():
            voices = self._model.voice([example.reference for example in examples])
        # The contrastive loss needs the whole step's prefixes at once, however many passes the decoder takes. So the
        # passes leave their gradients here, and the Q-Former's one backward pass comes last.
        learns_voice = self._trains_voice and step is not None
        prefixes = voices.prefixes.detach().requires_grad_(learns_voice)
        frames, start = int(lengths[counted].sum()), 0
        for members in passes:
            part = slice(start, start + len(members)) if members else slice(-1, None)
            yield self._predict(examples[part], prefixes[part], bool(members), frames, frames + len(counted))
            start += len(members)
        if step is not None:
            nulls = sum(example.reference is None for example in examples[:-1])
            metrics = {"null_share": torch.tensor(nulls / len(rows))}
            loss = torch.zeros(())
            if learns_voice:
                assert prefixes.grad is not None
                referenced = {p: e.speaker for p, e in zip(places, examples, strict=False) if e.reference is not None}
                loss = self._regularise(voices, referenced, len(rows), step, metrics)
                # Worth nothing, but it hands the passes' gradient on. `Ranks.backward` had scaled that already.
                loss = loss + ((voices.prefixes - prefixes.detach()) * prefixes.grad).sum() / ranks.count
            yield Share(loss, metrics)

    def _predict(self, examples: list[Example], prefixes: Tensor, counts: bool, frames: int, outputs: int) -> Share:
        config, device = self._config.loss, self._ranks.device
        packed = pack([example.row for example in examples], self._model.config.slots, device)
        with self._ranks.autocast():
            logits = self._model.decoder(packed, prefixes)
        targets = torch.from_numpy(np.concatenate([example.targets for example in examples])).to(device).long()
        terms = likelihood(logits, packed, targets)
        channels = -terms.codes.sum(0) * (counts / frames)
        stop = terms.stop_cross_entropy(config.stop_positive_weight).sum() * (counts / outputs)
        metrics = {"code_loss": channels.sum(), "stop_loss": stop, "channel_loss": channels}
        return Share(
            channels.sum() + config.stop_weight * stop, metrics, counts * sum(packed.lengths), counts * len(targets)
        )

    def _regularise(
        self, voices: Voices, speakers: dict[int, int], size: int, step: int, metrics: dict[str, Tensor]
    ) -> Tensor:
        """`speakers` maps this rank's places in the step's batch, those with a reference, to their speakers."""
        ranks, config = self._ranks, self._config.loss
        places = torch.tensor(list(speakers), dtype=torch.long, device=ranks.device)
        labels = torch.zeros(size, dtype=torch.long, device=ranks.device)
        labels[places] = torch.tensor(list(speakers.values()), dtype=torch.long, device=ranks.device) + 1
        labels = ranks.sum(labels) - 1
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
