"""The published recipe, written plainly. Its rows are prepared before the clock starts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor

from bench.plain_model import PlainGepard
from bench.workload import ROLLOUTS, Done, Workload
from gepard_train.corpus.examples import Emphasis, Examples
from gepard_train.corpus.sampler import Sampler
from gepard_train.corpus.store import Corpus
from gepard_train.devices import uses_bf16
from gepard_train.methods.config import FinetuneConfig, SupervisedConfig
from gepard_train.methods.dpo.config import SampleConfig
from gepard_train.model.lora import peft_config
from gepard_train.model.tokenizer import TextTokenizer
from gepard_train.prompt import prompt_ids
from gepard_train.synthesis.voices import named_speakers

BATCH = 16


def _computes_in(work: Workload) -> torch.dtype:
    precision = work.lora_config().trainer.precision
    return torch.bfloat16 if uses_bf16(torch.device(work.device), precision) else torch.float32


class Training:
    """LoRA holds its frozen weights in bf16; pretraining has fp32 master weights and checkpoints its activations."""

    def __init__(self, work: Workload, config: SupervisedConfig, steps: int) -> None:
        self._work, self._config, self._dtype = work, config, _computes_in(work)
        is_lora = isinstance(config, FinetuneConfig)
        self.model = model = PlainGepard(work.checkpoint, self._dtype if is_lora else torch.float32)
        if isinstance(config, FinetuneConfig):
            model.requires_grad_(False)
            peft.inject_adapter_in_model(peft_config(config.lora), model.model)
        else:
            model.model.gradient_checkpointing_enable({"use_reentrant": False})
        model.to(work.device).train().ref_compressor.train(not is_lora)
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._adamw = torch.optim.AdamW(self._trained, 1e-6, weight_decay=0, fused=True)
        corpus, trainer = Corpus(config.corpus), config.trainer
        layout = replace(model.config, repetition=model.config.repetition.model_copy(update={"enabled": is_lora}))
        # The same references as ours, so that both sides do the same work.
        emphasis = Emphasis(speakers=named_speakers(corpus, config.data.reference_max_seconds) if is_lora else {})
        examples = Examples(corpus, layout, TextTokenizer.read(work.checkpoint), config.data, emphasis=emphasis)
        sampler = Sampler(len(corpus), trainer.batch_size, trainer.seed, corpus.index["speaker"])
        self._steps = [
            examples.make(rows.tolist(), [[trainer.seed, step, place] for place in range(len(rows))], training=True)
            for step, rows in enumerate(map(sampler.batch, range(steps)))
        ]

    def backward(self) -> Done:
        examples, losses, computed = self._steps.pop(0), [], 0
        frames = sum(len(example.targets) for example in examples)
        for start in range(0, len(examples), BATCH):
            with torch.autocast(self._work.device, self._dtype, enabled=self._dtype != torch.float32):
                loss, positions = self.model.loss(examples[start : start + BATCH], frames, len(examples))
            loss.backward()
            losses.append(loss.item())
            computed += positions
        real = frames + sum(len(example.row.prompt) + self.model.config.slots for example in examples)
        return Done(frames, real, computed, sum(losses))

    def __call__(self) -> Done:
        done = self.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, self._config.trainer.clip_norm)
        self._adamw.step()
        self._adamw.zero_grad()
        return done


class Rollouts:
    """One group at a time, all guided, with a second pass while guidance lasts, until its last row has ended."""

    def __init__(self, work: Workload) -> None:
        self._work, self._dtype, self._settings = work, _computes_in(work), SampleConfig()
        self._model = PlainGepard(work.checkpoint, self._dtype).to(work.device).eval()
        self._tokenizer, self._plan = TextTokenizer.read(work.checkpoint), work.rollout_plan()

    def _start(self, prefix: Tensor, ids: list[int]) -> Any:
        text = self._model.model.embed_tokens(torch.tensor([ids], device=prefix.device))
        return self._model.model(inputs_embeds=torch.cat([prefix, text], 1).expand(ROLLOUTS, -1, -1), use_cache=True)

    def _advance(self, state: Any, frames: Tensor) -> Any:
        return self._model.model(inputs_embeds=frames, past_key_values=state.past_key_values, use_cache=True)

    def group(
        self, text: str, reference: np.ndarray, longest: int, pick: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        """Codes [rows, longest, 32], and the length of the text branch's prompt."""
        model, settings, config = self._model, self._settings, self._model.config
        (ids,), prefix = self._tokenizer.encode([text]), model.prefixes([reference])
        prompt = prompt_ids(ids, config.special_tokens, config.repetition.copies(len(ids)))
        with_text, without = self._start(prefix, prompt), self._start(prefix, prompt_ids([], config.special_tokens))
        frames = []
        for frame in range(longest):
            hidden, channels = with_text.last_hidden_state[:, -1], []
            model.stop_head(hidden).sigmoid().tolist()  # Read as ever, although the lengths are fixed.
            for head in model.codebook_heads:
                logits = head(hidden).float()
                if frame < settings.cfg_frames:
                    plain = head(without.last_hidden_state[:, -1]).float()
                    logits = plain + settings.cfg_scale * (logits - plain)
                channels.append(pick(logits))
            frames.append(torch.cat(channels, 1))
            if frame + 1 < longest:
                embedded = model.frames(frames[-1][:, None])
                with_text = self._advance(with_text, embedded)
                without = self._advance(without, embedded) if frame + 1 < settings.cfg_frames else without
        return torch.stack(frames, 1), config.slots + len(prompt)

    @torch.no_grad()
    def __call__(self) -> Done:
        def sample(logits: Tensor) -> Tensor:
            return torch.multinomial((logits / self._settings.temperature).softmax(-1), 1)

        frames = real = computed = 0
        for text, reference, lengths in zip(*self._plan, strict=True):
            codes, prompt = self.group(text, reference, int(lengths.max()), sample)
            frames, real = frames + int(lengths.sum()), real + int(lengths.sum()) + prompt
            computed += codes.shape[0] * (codes.shape[1] + prompt)
        return Done(frames, real, computed)


def contestant(task: str, work: Workload, repeats: int) -> Callable[[], Done]:
    if task == "rollouts":
        return Rollouts(work)
    return Training(work, work.lora_config() if task == "lora" else work.pretrain_config(), repeats + 1)
