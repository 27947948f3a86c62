"""The seeded work that both sides get: a random model, a corpus with the published clip lengths, and rollouts."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

from gepard_train import fsq
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.corpus.store import CorpusWriter, Encoded, Entry
from gepard_train.methods.config import FinetuneConfig, PretrainConfig
from gepard_train.model.checkpoint import write_checkpoint
from gepard_train.model.fresh import fresh_model
from gepard_train.pipeline import composing
from gepard_train.prompt import Repetition

MEDIAN_SECONDS, SIGMA, LONGEST_SECONDS, TOKENS_A_SECOND = 7.44, 0.59, 40, 3.65
ROLLOUTS, CAP = 8, 95
_CLIPS_A_SPEAKER = 16
# Both sides do the published recipe's work. A fine-tune's own defaults adapt more, and leave some rows textless.
_PUBLISHED_LORA = {"lora.rank": 16, "lora.alpha": 32, "lora.targets": "q_proj,k_proj,v_proj,o_proj"}
_PUBLISHED_LORA |= {"lora.dropout": 0.05, "data.textless_share": 0, "trainer.min_steps": "null"}


@dataclass(frozen=True)
class Workload:
    folder: Path
    device: str
    layers: int
    clips_a_step: int
    groups: int
    clips: int = 20_000
    text_ids: int = 30_000
    # Keys for `pretrain`, by which a test makes the model small; and keys for both commands.
    model_keys: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    def _keys(self, out: str) -> dict[str, Any]:
        places = {"corpus": self.folder / "corpus", "out": self.folder / out, "trainer.accelerator": self.device}
        return places | {"trainer.batch_size": self.clips_a_step, "trainer.previews": 0} | self.keys

    def pretrain_config(self) -> PretrainConfig:
        keys = self._keys("pretrain") | {"model.backbone": self.folder / "backbone", "model.layers": self.layers}
        return composing.build("pretrain", PretrainConfig, [(k, str(v)) for k, v in (keys | self.model_keys).items()])

    def lora_config(self) -> FinetuneConfig:
        keys = self._keys("lora") | {"checkpoint": self.checkpoint} | _PUBLISHED_LORA
        return composing.build("finetune", FinetuneConfig, [(key, str(value)) for key, value in keys.items()])

    def texts(self, lengths: np.ndarray, rng: np.random.Generator) -> list[str]:
        """A word is a token, drawn by Zipf's law."""
        chances = 1 / np.arange(1, self.text_ids + 1)
        ids = rng.choice(self.text_ids, int(lengths.sum()), p=chances / chances.sum())
        return [" ".join(f"w{number}" for number in part) for part in np.split(ids, np.cumsum(lengths)[:-1])]

    def rollout_plan(self) -> tuple[list[str], list[np.ndarray], np.ndarray]:
        """Each group's text and reference, and each rollout's length."""
        rng, shape = np.random.default_rng(1), (self.groups, ROLLOUTS)
        references = [rng.integers(0, fsq.LEVELS, (150, fsq.CHANNELS)).astype(np.uint8) for _ in range(self.groups)]
        lengths = np.where(rng.random(shape) < 0.8, rng.integers(10, 41, shape), CAP)
        return self.texts(rng.integers(1, 7, self.groups), rng), references, lengths

    def create(self) -> None:
        self._write_corpus()
        self._write_backbone()
        config = self.pretrain_config()
        model = fresh_model(config.model, BUILTIN_ID, [], config.trainer.seed)
        model.config = replace(model.config, repetition=Repetition(enabled=True), normalise=False)
        self.checkpoint.mkdir()
        write_checkpoint(model, self.checkpoint)

    def _write_corpus(self) -> None:
        rng, folder = np.random.default_rng(0), self.folder / "corpus"
        seconds = np.minimum(rng.lognormal(np.log(MEDIAN_SECONDS), SIGMA, self.clips), LONGEST_SECONDS)
        texts = self.texts(np.ceil(seconds * TOKENS_A_SECOND).astype(int), rng)
        folder.mkdir(parents=True)
        writer = CorpusWriter(folder, BUILTIN_ID, [{"name": "bench", "share": None, "language": None}])
        for number, (text, frames) in enumerate(zip(texts, np.ceil(seconds * fsq.FRAME_RATE), strict=True)):
            tokens = Encoded(rng.integers(0, fsq.GROUP_SIZE, (fsq.GROUPS, int(frames)), np.uint16))
            writer.add(Entry(str(number), text, str(number // _CLIPS_A_SPEAKER), "bench", None, "train", tokens))
        writer.finish()

    def _write_backbone(self) -> None:
        model, folder = self.pretrain_config().model, self.folder / "backbone"
        sizes: dict[str, Any] = {
            "hidden_size": model.width,
            "intermediate_size": model.mlp_width,
            "num_attention_heads": model.heads,
            "num_key_value_heads": model.kv_heads,
            "head_dim": model.head_dim,
            "vocab_size": model.vocabulary,
            "num_hidden_layers": model.layers,
            "layer_types": ["full_attention"] * model.layers,
        }
        torch.manual_seed(0)
        Qwen3_5TextModel(Qwen3_5TextConfig(**sizes)).to(getattr(torch, model.dtype)).save_pretrained(folder)
        tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(self.text_ids)}, "w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


@dataclass(frozen=True)
class Done:
    """What one repeat did."""

    frames: int
    # Both count speaker slots and text. The second counts padding too, and rows that decode after their end.
    real_positions: int
    computed_positions: int
    loss: float | None = None
