"""Sampling a frame inside vLLM's worker, as a logits processor: only those know which request a row is."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from gepard_train import fsq
from gepard_train.model.gepard import WIDEST, by_channel
from gepard_train.serving.on_vllm.model import frame_table
from gepard_train.serving.on_vllm.tokens import CHOSEN, FAULT, FIRST_HANDLE, HANDLES_KEY, SETTINGS_KEY, STOP
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.sampling import sample_frame


class _Row:
    """A request in the batch. It is made anew after a preemption, from the tokens that vLLM kept."""

    def __init__(self, settings: str, tokens: list[int], table: Tensor) -> None:
        fields = json.loads(settings)
        self._sampling, self._first_state = Sampling(**fields["sampling"]), fields["rng"]
        self._handles, self._tokens, self._table = fields["handles"], tokens, table  # vLLM appends to `tokens`.
        self._rng = np.random.default_rng(0)
        self._frames: list[np.ndarray] = []
        self._rewind()

    def _rewind(self) -> None:
        """Puts the generator where the frames so far left it."""
        self._frames = list(self._table[self._handles[: len(self._tokens)]].cpu().numpy())
        self._rng.bit_generator.state = self._first_state
        for _ in self._frames:
            sample_frame(np.zeros((fsq.CHANNELS, WIDEST), np.float32), self._sampling, [], self._rng)

    def choose(self, logits: np.ndarray, stop_logit: float) -> tuple[int, np.ndarray | None]:
        # vLLM also samples after each part of a chunked prefill, and throws that token away.
        if len(self._frames) != len(self._tokens):
            self._rewind()
        if self._frames and stop_logit > self._sampling.stop_logit:
            return STOP, None
        self._frames.append(sample_frame(logits, self._sampling, self._frames, self._rng))
        return FIRST_HANDLE + self._handles[len(self._tokens)], self._frames[-1]


class FrameSampler(LogitsProcessor):
    """It uses the decode loop's own sampling, so that a seed gives the same speech on both engines."""

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._handles = getattr(vllm_config.model_config.hf_text_config, HANDLES_KEY)
        self._rows: dict[int, _Row] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        def new_row(params: Any, prompt: list[int] | None, tokens: list[int]) -> _Row | None:
            settings = (params.extra_args or {}).get(SETTINGS_KEY)  # vLLM's warm-up requests have none.
            return _Row(settings, tokens, frame_table(self._handles)) if settings else None

        process_dict_updates(self._rows, batch_update, new_row)

    def apply(self, logits: Tensor) -> Tensor:
        heads = logits[:, :FIRST_HANDLE].cpu()
        codes, stops, is_sound = by_channel(heads[:, :-1]).numpy(), heads[:, -1].tolist(), heads.isfinite().all(1)
        chosen, frames = np.full(len(logits), FAULT), np.zeros((len(logits), fsq.CHANNELS), np.uint8)
        for index, is_finite in enumerate(is_sound.tolist()):
            if is_finite and index in self._rows:
                chosen[index], frame = self._rows[index].choose(codes[index], stops[index])
                frames[index] = 0 if frame is None else frame
        table, is_frame = frame_table(self._handles), chosen >= FIRST_HANDLE
        table[torch.from_numpy(chosen[is_frame] - FIRST_HANDLE)] = torch.from_numpy(frames[is_frame]).to(table.device)
        logits.fill_(-1)
        logits[:, : fsq.GROUPS] = torch.from_numpy(fsq.pack(frames).T.astype(np.float32))
        return logits.scatter_(1, torch.from_numpy(chosen).to(logits.device)[:, None], CHOSEN)
