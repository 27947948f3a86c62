"""The model that vLLM runs: its own Qwen3.5 backbone, between our frame embedding and our heads."""

import os
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from vllm.model_executor.models.qwen3_5 import Qwen3_5Model
from vllm.model_executor.models.utils import maybe_prefix

from gepard_train import fsq
from gepard_train.model.checkpoint import WEIGHTS_FILE, published_names
from gepard_train.model.config import read_config
from gepard_train.model.gepard import FrameEmbedding
from gepard_train.serving.on_vllm.tokens import FIRST_HANDLE, HANDLES_KEY, SERVER_VARIABLE, first_text_id

_BACKBONE = "model."


@cache
def frame_table(handles: int) -> Tensor:
    """The worker's one table. The sampler writes it and the model reads it, and vLLM gives neither the other."""
    return torch.zeros(handles, fsq.CHANNELS, dtype=torch.uint8)


def _exit_with_server() -> None:
    """After a kill -9 of the server, vLLM's worker would keep its GPU. vLLM's core follows its worker."""
    server = int(os.environ.get(SERVER_VARIABLE, os.getpid()))

    def watch() -> None:
        psutil.Process(server).wait()
        os._exit(1)

    if server != os.getpid():
        threading.Thread(target=watch, daemon=True).start()


class GepardStreamingModel(nn.Module):
    allow_patterns_overrides = (WEIGHTS_FILE,)  # vLLM would load every .safetensors in the folder, the last winning.

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        _exit_with_server()
        config, shown = read_config(Path(vllm_config.model_config.model)), vllm_config.model_config.hf_text_config
        self._handles = getattr(shown, HANDLES_KEY)
        # vLLM checks ids against the widened vocabulary, but the text table keeps the checkpoint's size.
        widened, shown.vocab_size = shown.vocab_size, config.backbone["vocab_size"]
        self.model = Qwen3_5Model(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        shown.vocab_size = widened
        self.frames = FrameEmbedding(config.audio_embed_dim, config.width)
        self.code_heads, self.stop_head = nn.Linear(config.width, fsq.TOTAL_LEVELS), nn.Linear(config.width, 1)
        self.frames.to(self.code_heads.weight.device)
        frame_table(self._handles)  # Made here, it lies on the model's device.

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        ids, first_text = input_ids.long(), first_text_id(self._handles)
        codes = frame_table(self._handles)[(ids - FIRST_HANDLE).clamp(0, self._handles - 1)]
        text = self.model.embed_input_ids((ids - first_text).clamp(min=0))
        return torch.where((ids >= first_text)[:, None], text, self.frames(codes.long()).to(text.dtype))

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.model(None, positions, intermediate_tensors, embeddings)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """The heads' own logits, in the first columns. `FrameSampler` turns them into scores for tokens."""
        logits = hidden_states.new_zeros(len(hidden_states), first_text_id(self._handles), dtype=torch.float32)
        logits[:, :FIRST_HANDLE] = torch.cat([self.code_heads(hidden_states), self.stop_head(hidden_states)], 1)
        return logits

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        others: dict[str, Tensor] = {}

        def backbone() -> Iterable[tuple[str, Tensor]]:
            for name, tensor in weights:
                if name.startswith(_BACKBONE):
                    yield name.removeprefix(_BACKBONE), tensor
                else:
                    others[name] = torch.atleast_1d(tensor).clone()

        loaded = {_BACKBONE + name for name in self.model.load_weights(backbone())}
        for name, tensor in self.state_dict().items():
            if not name.startswith(_BACKBONE):
                tensor.copy_(torch.cat([others[stored] for stored in published_names(f"decoder.{name}")]))
                loaded.add(name)
        return loaded
