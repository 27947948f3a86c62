"""CUDA graphs. A frame is over a thousand small kernels, and launching them one by one takes most of its time."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from gepard_train import console
from gepard_train.devices import is_out_of_memory
from gepard_train.errors import first_line

# From new inputs, flattened, to the output.
Replay = Callable[[list[Any]], Tensor]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs reuse a pool's memory only if they were captured on the same stream."""
    return torch.cuda.Stream(device)


def capture(function: Callable[[], Tensor], device: torch.device, pool: Any) -> Callable[[], Tensor]:
    """What it returns runs the same kernels again, on whatever the tensors that they read then hold."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        # A capture that fails does not switch back from its stream, so this does.
        torch.cuda.stream(torch.cuda.current_stream(device)),
        # A server's other threads may use the GPU meanwhile.
        torch.cuda.graph(graph, pool, _capture_stream(device), "thread_local"),
    ):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output.clone()

    return replay


def memory_pool(device: torch.device) -> Any:
    """For graphs that never run at the same time, and so can share their scratch memory. None: it has no graphs."""
    return torch.cuda.graph_pool_handle() if device.type == "cuda" else None


class Graphs:
    """Runs a function of tensors through one graph for each set of shapes.

    The function must not wait for the device, and a second call with the same inputs must change nothing further.
    """

    has_failed = False

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.forget()

    def forget(self) -> None:
        """For when a tensor that the function reads, other than its arguments, has been replaced."""
        self._replays: dict[Any, Replay] = {}
        self._pool = memory_pool(self._device)

    @property
    def is_on(self) -> bool:
        return self._pool is not None and not Graphs.has_failed

    def __call__(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if not self.is_on:
            return function(*arguments)
        leaves, structure = tree_flatten(arguments)
        shapes = tuple(leaf is not None and leaf.shape for leaf in leaves)
        if shapes in self._replays:
            return self._replays[shapes](leaves)
        # The plain call sets up what cuBLAS cannot during a capture, and gives the result to hold the graph to.
        plain = function(*arguments)
        inputs = [None if leaf is None else leaf.clone() for leaf in leaves]
        try:
            replay = _fed(
                capture(lambda: function(*tree_unflatten(inputs, structure)), self._device, self._pool), inputs
            )
            agrees = torch.allclose(replay(leaves)[:, -1], plain[:, -1], rtol=0.05, atol=0.1, equal_nan=True)
            fault = None if agrees else "their results differ from the plain way's"
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            fault = first_line(error)
        if fault:
            Graphs.has_failed = True
            console.say(f"CUDA graphs are not used ({fault}). Speech is as right without them, but slower.")
            return function(*arguments)  # The graph may have written wrong keys into the cache.
        self._replays[shapes] = replay
        return plain


def _fed(replay: Callable[[], Tensor], inputs: list[Any]) -> Replay:
    def run(leaves: list[Any]) -> Tensor:
        for held, leaf in zip(inputs, leaves, strict=True):
            if held is not None:
                held.copy_(leaf)
        return replay()

    return run
