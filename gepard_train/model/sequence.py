"""The one place that lays out `[speaker slots] [prompt] [frames]`, for training and decoding alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gepard_train import fsq
from gepard_train.devices import to_device


@dataclass(frozen=True)
class Row:
    prompt: Sequence[int]
    codes: np.ndarray = field(default_factory=lambda: np.zeros((0, fsq.CHANNELS), np.uint8))  # [T, 32]


@dataclass(frozen=True)
class Packed:
    """Rows end to end, with no padding: N positions, of which F are frames."""

    text_ids: Tensor
    codes: Tensor  # [F, 32]
    order: Tensor  # [N]: each position's place in the concatenation of all slots, all text and all frames
    positions: Tensor  # [N], from 0 in each row
    outputs: Tensor  # The positions that the heads read: SOS and every frame, T + 1 a row.
    lengths: list[int]
    frame_counts: list[int]


def pack(rows: Sequence[Row], slots: int, device: torch.device) -> Packed:
    text_at = len(rows) * slots
    frames_at = text_at + sum(len(row.prompt) for row in rows)
    order, outputs, lengths, end = [], [], [], 0
    for index, row in enumerate(rows):
        tokens, frames = len(row.prompt), len(row.codes)
        order += [index * slots + np.arange(slots), text_at + np.arange(tokens), frames_at + np.arange(frames)]
        text_at, frames_at = text_at + tokens, frames_at + frames
        lengths.append(slots + tokens + frames)
        end += lengths[-1]
        outputs.append(np.arange(end - frames - 1, end))

    def joined(parts: Sequence[np.ndarray | Sequence[int]]) -> Tensor:
        return to_device(np.concatenate(parts), device).long()

    return Packed(
        text_ids=joined([row.prompt for row in rows]),
        codes=joined([row.codes for row in rows]),
        order=joined(order),
        positions=joined([np.arange(length) for length in lengths]),
        outputs=joined(outputs),
        lengths=lengths,
        frame_counts=[len(row.codes) for row in rows],
    )


def continuation(codes: Tensor, positions: Tensor) -> Packed:
    """One more frame for each of several rows whose past is in a cache."""
    each, ones = torch.arange(len(codes), device=codes.device), [1] * len(codes)
    return Packed(each[:0], codes, order=each, positions=positions, outputs=each, lengths=ones, frame_counts=ones)
