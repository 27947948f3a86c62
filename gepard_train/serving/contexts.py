"""A Cartesia context: one stream, whose text arrives in pieces."""

import asyncio

from pydantic import Field

from gepard_train.serving.bodies import Name
from gepard_train.serving.cartesia_routes import Generation
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.service import Service
from gepard_train.serving.stream import Mark
from gepard_train.text.script import lines_of
from gepard_train.text.sentences import SentenceBuffer

# Text that ends like a sentence is spoken once nothing has followed it for this long.
SETTLE_SECONDS = 0.15
# Text that breaks off in a number or a tag waits this long for the rest, whatever max_buffer_delay_ms says.
UNFINISHED_SECONDS = 5.0
# "It is 12." is more often a whole sentence, and waits less.
POINT_SECONDS = 1.0
_MAY_CHANGE = {"transcript", "continues", "flush", "max_buffer_delay_ms", "model_id"}


class Input(Generation):
    context_id: Name
    transcript: str = ""
    continues: bool = Field(default=False, alias="continue")
    flush: bool = False
    max_buffer_delay_ms: int = Field(default=3_000, ge=0, le=5_000)


class Context:
    def __init__(self, service: Service, first: Input) -> None:
        self._service, self._first, self._loop = service, first, asyncio.get_running_loop()
        order = first.order(service, in_events=True)
        self._reader = order.reader
        self._buffer = SentenceBuffer(keeps_lines=order.reader.normalises)
        self._delay = first.max_buffer_delay_ms / 1_000
        self._timer: asyncio.TimerHandle | None = None
        self._held_since = self._heard_at = self._loop.time()
        self.has_ended = False
        self.channel = service.open(order)

    def take(self, message: Input) -> None:
        # The official client fills a message without text with a voice and a format of its own.
        if message.transcript:
            self._check(message)
        if self.has_ended:
            return
        if "max_buffer_delay_ms" in message.model_fields_set:
            self._delay = message.max_buffer_delay_ms / 1_000
        self._heard_at, was_empty = self._loop.time(), not self._buffer
        # Without a delay each message is a sentence, and the next comes with no space before it.
        is_full_stop = self._buffer.ends_in_a_point and message.transcript[:1].isalpha() and not self._delay
        utterances = self._buffer.push("", is_last=True) if is_full_stop else []
        is_due = not self._delay and not self._buffer.is_unfinished(message.transcript)
        utterances += self._buffer.push(message.transcript, message.flush or not message.continues or is_due)
        if utterances or was_empty:
            self._held_since = self._heard_at
        self.has_ended = not message.continues
        marks = [Mark.FLUSH] * message.flush + [Mark.END] * self.has_ended
        self.channel.say([*lines_of(utterances, self._reader), *marks])
        self._set_timer()

    def _check(self, message: Input) -> None:
        if self.has_ended:
            raise Refusal(400, "This context's text has ended. Use a new context_id.", "context_id")
        for name in sorted(message.model_fields_set - _MAY_CHANGE):
            if getattr(message, name) != getattr(self._first, name):
                raise Refusal(400, f"{name} cannot change within a context. Use a new context_id.", name)

    @property
    def waiting_characters(self) -> int:
        return self.channel.waiting_characters + len(self._buffer)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.has_ended:
            self._timer = None
        elif self._buffer.is_unfinished():
            seconds = max(self._delay, POINT_SECONDS) if self._buffer.ends_in_a_point else UNFINISHED_SECONDS
            self._timer = self._loop.call_at(self._heard_at + seconds, self._stop_waiting)
        elif self._buffer:
            settled = [self._heard_at + SETTLE_SECONDS] if self._buffer.seems_complete else []
            self._timer = self._loop.call_at(min([self._held_since + self._delay, *settled]), self._stop_waiting)
        else:
            self._timer = self._loop.call_later(self._service.config.idle_seconds, self._expire)

    def _stop_waiting(self) -> None:
        self._held_since = self._loop.time()
        is_arriving = self._held_since - self._heard_at < SETTLE_SECONDS and not self._buffer.seems_complete
        utterances = self._buffer.whole_words() if is_arriving else self._buffer.push("", is_last=True)
        self.channel.say(lines_of(utterances, self._reader))
        self._set_timer()

    def _expire(self) -> None:
        self.has_ended = True
        self.channel.say([Mark.END])

    def close(self) -> None:
        self.has_ended = True
        self._set_timer()
        self.channel.close()
