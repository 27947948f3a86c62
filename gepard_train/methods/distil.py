"""Distillation: the model speaks in one pass, and learns its teacher's distribution on that speech, by the exact KL.

It needs no transcripts, codec or judge. Because the speech is the student's own, it is corrected where it really errs.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, cycle, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gepard_train.corpus.sampler import divide
from gepard_train.corpus.store import Corpus
from gepard_train.devices import to_device
from gepard_train.methods.config import DistilConfig, FinetuneConfig, GroupConfig
from gepard_train.methods.guidance import Guidance, guided_logits
from gepard_train.methods.rollouts import PromptSampler, PromptSet, kl_divergences, shipped_prompts, without
from gepard_train.methods.vocabulary import tagged_rows
from gepard_train.model import lora
from gepard_train.model.gepard import Gepard, Logits
from gepard_train.model.loading import load_adapted, load_model
from gepard_train.model.sequence import Row, pack
from gepard_train.model.sources import DISTIL_FOLDER, Source
from gepard_train.prompt import primary_language
from gepard_train.scoring import table
from gepard_train.scoring.listening import Listener
from gepard_train.scoring.terms import mentions
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import MAX_CHARACTERS
from gepard_train.synthesis.request import Request
from gepard_train.synthesis.samples import Prompt, generate, prefix_for
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice, corpus_voices
from gepard_train.text.markup import sound_tags
from gepard_train.training.config import TrainerConfig
from gepard_train.training.job import PROMPT_ALLOWANCE, Job, MicroBatch, pass_size
from gepard_train.training.optimiser import freeze
from gepard_train.training.ranks import Ranks, WholeModel

MOST_VOICES = 50
# Decoding is efficient only in a large batch. So a round samples several steps' rollouts, and goes over them twice.
_BATCHES_A_ROUND = 6
_STEPS_A_ROUND = 2 * _BATCHES_A_ROUND
# A little hotter than serving, so that the student meets the slips that it has to recover from.
_SAMPLING = GroupConfig(temperature=0.5)
# Both sides are sharpened, so that the loss is about the levels that serving really draws.
_LOSS_TEMPERATURE = 0.7
_WARMUP_STEPS = 8
_MOST_CORPUS_TEXTS = 500
_LONGEST_TEXT_WORDS = 16
_SENTENCE_WORDS = 4
_ONE_NEW_PROMPT_IN = 3
_KEPT_VOICE_SHARE = 0.3
_INVENTED_FRAMES = 110


class _Rollout(NamedTuple):
    row: Row
    prefix: Tensor
    teacher: Synthesiser
    teachers_prefix: Tensor


class Distillation:
    # Each round has new rollouts, so the loss says little about progress. Listening stops a run that gets worse.
    watched_loss = "loss"
    diverged_at = math.inf
    has_validation = False

    def __init__(
        self,
        out: Path,
        trainer: TrainerConfig,
        prompts: PromptSet,
        teacher: Synthesiser,
        guidance: Guidance,
        model: Gepard,
        ranks: Ranks,
        null_share: float = _SAMPLING.null_share,
    ) -> None:
        self._out = out
        self._model = model
        self._ranks = ranks
        self._prompts = prompts
        self._teacher = teacher
        self._guidance = guidance
        self._whole = WholeModel(model, ranks, on_every_rank=True)
        settings = _SAMPLING.model_copy(update={"null_share": null_share})
        self._sampler = PromptSampler(prompts, _BATCHES_A_ROUND * trainer.batch_size, trainer.seed, settings)
        self.items = max(len(prompts.texts), trainer.batch_size)  # Too few are repeated.
        self.steps_per_epoch = self._sampler.draws_per_epoch * _STEPS_A_ROUND
        self.positions_per_step = (self._sampler.mean_frames() + PROMPT_ALLOWANCE) * trainer.batch_size
        self._round = -1
        self._rollouts: list[_Rollout] = []
        self._targets: dict[tuple[int, ...], Logits] = {}

    def summary(self) -> str:
        voices = f"{len(self._prompts.voices):,} voices" if self._prompts.voices else "the default voice"
        return f"{len(self._prompts.texts):,} prompts in {voices}; the teacher has {self._guidance}"

    def token_ids(self) -> set[int]:
        return set()  # Distillation never trains the text table.

    def names(self, step: int) -> list[str]:
        return [prompt.text for prompt in self._sampler.draw(step // _STEPS_A_ROUND)]

    def prompts(self, count: int) -> list[Prompt]:
        return [replace(prompt, sampling=Sampling()) for prompt in self._sampler.draw(0)[:count]]

    def _begin_round(self, step: int) -> None:
        """Its rollouts are stored, since a run that resumes within it no longer has the weights that spoke them."""
        ranks = self._ranks
        self._round = step // _STEPS_A_ROUND
        prompts = self._sampler.draw(self._round)
        path = self._out / "rollouts" / f"round-{self._round}.parquet"
        with self._whole.speaking() as student:
            assert student is not None
            if ranks.from_first(step % _STEPS_A_ROUND > 0 and path.is_file()):
                spoken = [table.unpacked(row["codes"]) for row in table.read(path)]
            else:
                shares = ranks.gathered([one.codes for one in generate(student, prompts[ranks.rank :: ranks.count])])
                spoken = [shares[number % ranks.count][number // ranks.count] for number in range(len(prompts))]
                if ranks.is_first:
                    table.write(({"codes": table.packed(codes)} for codes in spoken), path)
            prefixes: dict[tuple[object, ...], Tensor] = {}

            def prefix(model: Synthesiser, prompt: Prompt) -> Tensor:
                if (key := (model, prompt.voice, prompt.clones)) not in prefixes:
                    prefixes[key] = prefix_for(model, prompt)
                return prefixes[key]

            self._rollouts = []
            for prompt, codes in zip(prompts, spoken, strict=True):
                teacher = self._teacher.for_text(prompt.text, prompt.language)
                row = Row(student.prompt(prompt.text, prompt.language), codes)
                self._rollouts.append(_Rollout(row, prefix(student, prompt), teacher, prefix(teacher, prompt)))
        self._targets = {}

    def micro_batches(self, step: int | None) -> Iterator[MicroBatch]:
        assert step is not None
        ranks = self._ranks
        if step // _STEPS_A_ROUND != self._round:
            self._begin_round(step)
        count = len(self._rollouts)
        batch = range(step % _BATCHES_A_ROUND % count, count, _BATCHES_A_ROUND)
        lengths = [len(self._rollouts[number].row.codes) for number in batch]
        costs = [length + PROMPT_ALLOWANCE for length in lengths]
        for places in divide(costs, pass_size(self._model, ranks), ranks.count)[ranks.rank]:
            # A rank with no rollout for a pass still has to take part in it, at weight zero.
            yield self._loss(tuple(batch[place] for place in places or [0]), bool(places), sum(lengths) + len(batch))

    def _taught(self, rollouts: Sequence[_Rollout]) -> Logits:
        parts = []
        for teacher, group in groupby(rollouts, lambda one: one.teacher):
            rows, _, _, prefixes = zip(*group, strict=True)
            parts.append(guided_logits(teacher.model, self._guidance, rows, torch.stack(prefixes)))
        return Logits(*map(torch.cat, zip(*parts, strict=True)))

    def _loss(self, numbers: tuple[int, ...], counts: bool, step_outputs: int) -> MicroBatch:
        rollouts = sorted((self._rollouts[number] for number in numbers), key=lambda one: one.teacher is self._teacher)
        rows, prefixes, _, _ = zip(*rollouts, strict=True)
        packed = pack(rows, self._model.config.slots, self._ranks.device)
        self._model.decoder.train()  # Sampling has left it in eval mode, where activation checkpointing is off.
        with self._ranks.autocast():
            if numbers not in self._targets:
                self._targets[numbers] = self._taught(rollouts)
            logits = self._model.decoder(packed, torch.stack(prefixes))
        student, target = (one.at_temperature(_LOSS_TEMPERATURE) for one in (logits, self._targets[numbers]))
        loss = kl_divergences(student, target).sum() * (counts / step_outputs)
        return MicroBatch(loss, {"kl": loss}, counts * sum(packed.lengths), counts * sum(packed.frame_counts))


def english_texts() -> list[str]:
    """Sentences, short phrases, and pairs of sentences, at whose first full stop the model must not end."""
    everyday = shipped_prompts("grpo")
    sentences = [text for text in everyday if len(text.split()) >= _SENTENCE_WORDS]
    pairs = [f"{first} {second}" for first, second in zip(sentences[::6], sentences[3::6], strict=False)]
    return list(dict.fromkeys(everyday + pairs + shipped_prompts("dpo")[::5]))


def _corpus_texts(corpus: Corpus) -> list[str]:
    """The openings of long ones, since a teacher that loses its place teaches nothing. And some short phrases."""
    # Other sources may be in other languages, and would be spoken with the wrong tag.
    rows = corpus.training_rows[corpus.index["source"][corpus.training_rows] == 0]
    texts = [
        corpus.value(row, "text").split() for row in np.random.default_rng(0).permutation(rows)[:_MOST_CORPUS_TEXTS]
    ]
    whole = [" ".join(words[:_LONGEST_TEXT_WORDS])[:MAX_CHARACTERS] for words in texts]
    phrases = [" ".join(words[:count])[:MAX_CHARACTERS] for words, count in zip(texts[::4], cycle((1, 2, 3)))]
    return list(dict.fromkeys(whole + phrases))


def _with_tags_of(tagged: str, text: str) -> str:
    """Each tag stands as far through the text as it does in `tagged`."""
    words, tags = text.split(), sound_tags(tagged)
    lengths = [len(part.split()) for part in re.split("|".join(map(re.escape, tags)), tagged)]
    for tag, before in reversed(list(zip(tags, accumulate(lengths), strict=False))):
        words.insert(round(len(text.split()) * before / max(sum(lengths), 1)), tag)
    return " ".join(words)


def _practising_what_is_new(texts: list[str], corpus: Corpus, config: FinetuneConfig, listener: Listener) -> list[str]:
    """Prompts with the corpus's tags and the user's terms, or distillation would train those away again."""
    spare = [text for text in texts if not sound_tags(text)][::_ONE_NEW_PROMPT_IN]
    tagged = [corpus.value(row, "text") for row in tagged_rows(corpus)] if config.tags else []
    with_terms = [text for text in texts if mentions(text, listener.terms, listener.language)]
    with_tags = [_with_tags_of(example, text) for example, text in zip(cycle(tagged), spare)]
    return [text for text in with_tags if len(text) <= MAX_CHARACTERS] + list(islice(cycle(with_terms), len(spare)))


def prompts_for_corpus(
    config: FinetuneConfig,
    source: Source,
    listener: Listener,
    default: ReferenceVoice | None,
    named: Sequence[ReferenceVoice],
) -> PromptSet:
    """In the voices that the fine-tune will serve: a new `default`, and the `named` ones. Or else in the corpus's."""
    corpus = Corpus(config.corpus)
    tags = {}
    if config.distil.prompts:
        texts = read_prompts(config.distil.prompts, "distil.prompts")
    else:
        is_english = primary_language(listener.language) == "en"
        texts = _corpus_texts(corpus) + (english_texts() if is_english else [])
        texts += _practising_what_is_new(texts, corpus, config, listener)
        if not is_english and not source.knows(corpus.sources[0]["language"]):
            # After a new language, the starting model teaches the result its English again.
            tags = dict.fromkeys(english_texts(), source.english_tag)
            texts = [text for text in texts if text not in tags] + list(tags)
    held_out = [*listener.texts, *(corpus.value(row, "text") for row in corpus.validation_rows[:_MOST_CORPUS_TEXTS])]
    voices = [*filter(None, [default]), *named] or corpus_voices(corpus, MOST_VOICES, 0)
    clones = any(prompt.clones for prompt in listener.prompts)
    return without(PromptSet(texts, voices if clones else [], default, listener.language, tags=tags), held_out)


def invented_voices(model: Synthesiser, texts: Sequence[str], seed: int) -> list[ReferenceVoice]:
    """References for a user who has none. From a prefix that is half noise, a model makes a speaker up."""
    rng = np.random.default_rng(seed)
    default = model.prefix(None)
    longest = sorted(texts, key=len)[-MOST_VOICES:]
    sampling = Sampling(temperature=_SAMPLING.temperature, max_frames=_INVENTED_FRAMES)
    requests: list[Request] = []
    for number, text in zip(range(MOST_VOICES), cycle(longest)):
        noise = to_device(rng.standard_normal(default.shape, np.float32), default.device) * default.std()
        requests.append(model.request(model.spoken(text), (default + noise) / 2**0.5, sampling, (seed, number)))
    model.run(requests)
    return [ReferenceVoice(f"invented {number}", request.codes) for number, request in enumerate(requests)]


def _recorded_data(prompts: PromptSet, guidance: Guidance) -> dict[str, Any]:
    return {"prompts": len(prompts.texts), "voices": len(prompts.voices), "guidance": asdict(guidance)}


def distillation_job(
    config: DistilConfig, source: Source, prompts: PromptSet, teacher: Synthesiser, guidance: Guidance, ranks: Ranks
) -> Job:
    model = load_model(source)
    torch.manual_seed(config.trainer.seed)
    lora.attach(model, lora.peft_config(config.lora))
    # Invented voices depend on the device's rounding, and a run may resume on another one.
    given = prompts if config.voices else replace(prompts, voices=[])
    identity = {
        "checkpoint": f"weights with fingerprint {source.fingerprint}",
        "the fingerprint of the prompts and voices": given.fingerprint(bool(config.prompts)),
        "lora": config.lora.model_dump(exclude={"dropout"}),
        "teacher": asdict(guidance),
    }
    objective = Distillation(config.out, config.trainer, prompts, teacher, guidance, model, ranks)
    data = _recorded_data(prompts, guidance)
    return Job(
        "distil", config.out, config.trainer, model, objective, config.model_dump(mode="json"), identity, source, data
    )


def second_phase_job(
    config: FinetuneConfig,
    tuned: Source,
    source: Source,
    prompts: PromptSet,
    teacher: Synthesiser,
    guidance: Guidance,
    ranks: Ranks,
) -> Job:
    """It goes on training the first phase's weights, so that a LoRA fine-tune ends as one adapter on `source`."""
    model = load_adapted(tuned)
    freeze(model, [*config.freeze, "voice", "text_table"])
    for name, module in list(model.decoder.named_modules()):
        if isinstance(module, nn.Dropout):  # The student that learns must be the one that spoke.
            model.decoder.set_submodule(name, nn.Identity())
    phase, out = config.distil, config.out / DISTIL_FOLDER
    changes: dict[str, Any] = {"steps": phase.steps, "batch_size": phase.batch_size, "warmup_steps": _WARMUP_STEPS}
    changes |= {"learning_rate": min(phase.learning_rate, config.trainer.learning_rate), "validate_every": None}
    trainer = config.trainer.model_copy(update=changes)
    identity = {"checkpoint": f"weights with fingerprint {tuned.fingerprint}", "teacher": asdict(guidance)}
    # The export writes a new default voice over the null prefix. One that stays is still all that vLLM-Omni serves.
    null_share = 0.0 if prompts.default_voice else _KEPT_VOICE_SHARE
    objective = Distillation(out, trainer, prompts, teacher, guidance, model, ranks, null_share)
    data = _recorded_data(prompts, guidance)
    described = config.model_dump(mode="json") | {"trainer": trainer.model_dump(mode="json")}
    rates = config.trainer.rates.model_dump()
    return Job("distil", out, trainer, model, objective, described, identity, source, data, tuned, rates)
