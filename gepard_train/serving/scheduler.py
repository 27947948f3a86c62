"""The one thread that runs the engine and the codec, and chooses at each turn what is most urgent.

Both want the same device, so a second thread would add no speed, and would leave the choice to the system.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gepard_train.errors import GepardError, first_line
from gepard_train.serving.engine import Engine
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.stream import Stream
from gepard_train.synthesis.request import Request

# A playing stream with less than this left gets a slot for its next sentence before a new stream gets one.
_NEEDS_A_SLOT_SECONDS = 2.0
_STOP_SECONDS = 10
_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, engine: Engine, slots: int) -> None:
        self._engine, self._slots = engine, slots
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self.streams: list[Stream] = []
        # For other threads to read.
        self.slots_in_use = self.queued = 0
        self.fault: str | None = None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join(_STOP_SECONDS)
        self._engine.close()

    def call(self, command: Callable[[], object]) -> None:
        """From any thread: runs `command` on the scheduler's, between two turns."""
        self._commands.put(command)

    def remove(self, stream: Stream) -> None:
        if stream in self.streams:
            self.streams.remove(stream)
            for request in stream.running:
                self._engine.cancel(request)

    def _run(self) -> None:
        is_busy = False
        while True:
            try:
                while not is_busy or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    is_busy = True
                    command()
                    del command  # It would keep its stream alive while the server is idle.
                is_busy = self.turn()
            except Exception as error:  # The thread must outlive any fault, or every client would hang.
                self._recover(error)
            self.slots_in_use = len(self._engine)

    def turn(self) -> bool:
        """Decodes one chunk, or steps the engine once. False if there was nothing to do."""
        now = time.monotonic()
        # First chunks come first, in the order of arrival; then whichever stream is nearest to running dry.
        streams = sorted((one for one in self.streams if one.has_work), key=lambda one: (one.has_begun, one.dry_at))
        self._admit(streams, now)
        active = [one for one in streams if not one.is_queued]
        self.queued = len(streams) - len(active)
        ready = next((one for one in active if one.is_ready(now)), None)
        # If the most urgent stream is waiting for frames, only one that is about to run dry may hold the engine up.
        if ready and (ready is active[0] or ready.is_pressing(now)):
            for stream in _decoded_with(ready, active, now):
                self._advance(stream)
        elif len(self._engine):
            self._engine.step()
        else:
            return False
        return True

    def _admit(self, streams: list[Stream], now: float) -> None:
        def offer(request: Request) -> bool:
            if has_room := self._engine.has_room(request):
                self._engine.add(request)
            return has_room

        queued = [one for one in streams if one.is_queued]
        queued.sort(key=lambda one: not (one.has_begun and one.dry_at - now < _NEEDS_A_SLOT_SECONDS))
        for stream in queued:
            if len(self._engine) >= self._slots or not stream.admit_next(offer):
                return
        # Later sentences share the batch, but leave half of it to whoever comes next.
        for stream in streams:
            if stream.has_begun and (2 * len(self._engine) >= self._slots or not stream.admit_next(offer)):
                return

    def _advance(self, stream: Stream) -> None:
        try:
            stream.advance()
        except Exception as error:  # The codec keeps no state between streams, so the others are sound.
            stream.deliver(_failure(error))
            stream.is_over = True
        if stream.is_over:
            self.remove(stream)

    def _recover(self, error: Exception) -> None:
        failure, streams, self.streams, self.queued = _failure(error), self.streams, [], 0
        try:
            self._engine.reset()
        except Exception as fatal:
            self.fault = first_line(fatal)
        for stream in streams:
            stream.deliver(failure)


def _decoded_with(first: Stream, streams: list[Stream], now: float) -> list[Stream]:
    """`first`, and the ready streams whose chunks the codec has now decoded in one batch with its own."""
    codec: Any
    codec, frames = first.next_chunk() or (None, [])
    if not frames or codec.most_together == 1:
        return [first]
    chunks = {one: one.next_chunk() for one in [first, *streams] if one.is_ready(now)}
    alike = {one: chunk for one, chunk in chunks.items() if chunk and len(chunk[1]) == len(frames)}
    batch = list(alike)[: codec.most_together]
    if len(batch) > 1:
        codec.decode_ahead([alike[one][0] for one in batch], [np.stack(alike[one][1]) for one in batch])
    return batch


def _failure(error: Exception) -> Refusal:
    _log.error("Generation failed: %s", first_line(error), exc_info=None if isinstance(error, GepardError) else error)
    reason = str(error) if isinstance(error, GepardError) else "The server's log has the cause."
    return Refusal(500, f"Generation failed. {reason}")
