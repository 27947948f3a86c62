"""How frames travel as vLLM's tokens, of which a step has only one.

A generated token is a handle: the row of a table in the worker, where the frame's 32 codes are. So the tokens alone
rebuild a preempted request's cache. The frame itself goes out as the scores of ids 0 to 7, which vLLM reports as
"logprobs". Text ids lie above all these, so that a row of logits need not span the text vocabulary.

    0 to 7: the frame's packed tokens | STOP | FAULT | from FIRST_HANDLE: handles | then: text
"""

from collections import deque

from gepard_train import fsq

STOP, FAULT = fsq.GROUPS, fsq.GROUPS + 1
# Before sampling, the columns below this hold the heads' 216 logits and the stop logit.
FIRST_HANDLE = fsq.TOTAL_LEVELS + 1
# The chosen token's score, above every packed token's.
CHOSEN = float(fsq.GROUP_SIZE)
REPORTED = fsq.GROUPS + 1
# What the server tells the worker: in the model's config, in a request's `extra_args`, and in the environment.
HANDLES_KEY, SETTINGS_KEY, SERVER_VARIABLE = "gepard_handles", "gepard", "GEPARD_SERVER_PID"


def first_text_id(handles: int) -> int:
    return FIRST_HANDLE + handles


class HandlePool:
    """A request owns a handle for every frame up to its cap, from joining to leaving. Nothing else writes to them."""

    def __init__(self, size: int) -> None:
        self.size, self._free = size, deque(range(size))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise RuntimeError(f"{count} handles were asked for, and {self.free} are free.")
        return [self._free.popleft() for _ in range(count)]

    def release(self, handles: list[int]) -> None:
        self._free += handles
