"""The load test: sending requests, playing each response as a listener would, and the figures of each level."""

import asyncio
import contextlib
import itertools
import random
import struct
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import aiohttp
import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from gepard_train.audio.levels import first_audible
from gepard_train.errors import GepardError, first_line, require
from gepard_train.settings import Seed, Settings

_EXTENSIBLE = 0xFFFE
# By WAV's format tag and the bits in a sample: the type, and full scale.
_SAMPLE_TYPES = {(1, 16): ("<i2", 2**15), (1, 32): ("<i4", 2**31), (3, 32): ("<f4", 1)}
_LONGEST_HEADER = 1 << 16
UNFINISHED = "unfinished when the time was up"
# Model-written.
TEXTS = (
    "Thanks for calling. How can I help you today?",
    "Your order is on its way, and should arrive on Thursday.",
    "I have moved your appointment to nine in the morning.",
    "Could you read me the number on the back of your card?",
    "One moment, please, while I look that up.",
    "I'm sorry, but that flight is fully booked. The next one leaves at noon.",
    "Your code is four seven two nine.",
    "Is there anything else that I can do for you?",
)
_ROUTE = "/audio/speech"


class LoadConfig(Settings):
    url: str
    """The server, such as http://127.0.0.1:8000, with or without /v1/audio/speech."""
    concurrency: list[Annotated[int, Field(ge=1, le=4_096)]] = Field(default_factory=list)
    """Clients that each ask again as soon as they have their audio. Several, as in 1,16, run in turn."""
    rate: list[Annotated[float, Field(gt=0, le=2_000)]] = Field(default_factory=list)
    """Requests a second that arrive at random (Poisson), however the server copes. With neither key: concurrency=1."""
    seconds: float = Field(default=20, gt=0, le=86_400)
    """How long each level goes on starting requests."""
    grace_seconds: NonNegativeFloat = 30
    """How long those still under way then get, and the limit on the one warm-up request."""
    texts: Path | None = None
    """A file with one text a line. Unset: eight sentences of a voice agent."""
    encoding: str | None = None
    """That file's encoding, if it is not UTF-8, UTF-16 or Windows-1252."""
    voice: list[str] = Field(default=["default"], min_length=1)
    """The voice to ask for. Repeat the key for several."""
    model: str | None = None
    """The model to ask for. Unset: the first that the server lists."""
    format: Literal["wav", "pcm"] = "wav"
    """The response_format to ask for."""
    pcm_rate: PositiveInt = 24_000
    """The rate of the server's pcm, which has no header to tell it. vLLM-Omni's Gepard has 22050."""
    body: str = "{}"
    """More fields for each request, as JSON, such as {"seed": 1}. null takes one of ours out."""
    buffer_ms: NonNegativeFloat = 0
    """How long the imagined player waits after its first audio before it plays."""
    api_key: str | None = Field(default=None, repr=False)
    """The server's key, if it needs one."""
    seed: Seed = 0
    """For the arrivals and the choice of texts."""
    out: Path | None = None
    """A JSON file for the figures."""
    overwrite: bool = False
    """Replace out if it exists."""

    @field_validator("concurrency", "rate", mode="before")
    @classmethod
    def _split_at_commas(cls, values: Any) -> Any:
        return [part for value in values for part in str(value).split(",")] if isinstance(values, list) else values


class Player:
    """Times are in seconds since the request was due."""

    def __init__(self, pcm_rate: int | None, buffer_seconds: float = 0.0) -> None:
        self._rate, self._channels, (self._type, self._scale) = pcm_rate or 0, 1, _SAMPLE_TYPES[1, 16]
        self._in_header, self._unread, self._buffer_seconds = pcm_rate is None, b"", buffer_seconds
        self._dry_at = 0.0
        self.first_audio: float | None = None
        self.first_audible: float | None = None
        self.seconds = self.stalled_seconds = self.last_arrival = 0.0
        self.underruns = 0

    def _read_header(self) -> None:
        head, position = self._unread, 12
        require(
            b"RIFF".startswith(head[:4]) and len(head) < _LONGEST_HEADER,
            f"the answer is not WAV audio: it begins {head[:24]!r}. Try format=pcm",
        )
        while position + 8 <= len(head):
            name, size = struct.unpack_from("<4sI", head, position)
            position += 8
            if name == b"data":
                require(self._rate, "the WAV answer does not give its rate. Try format=pcm")
                self._in_header, self._unread = False, head[position:]
                return
            if name == b"fmt " and size >= 16 and position + size <= len(head):
                tag, self._channels, self._rate, _, _, bits = struct.unpack_from("<HHIIHH", head, position)
                tag = struct.unpack_from("<H", head, position + 24)[0] if tag == _EXTENSIBLE and size >= 26 else tag
                if (tag, bits) not in _SAMPLE_TYPES or not self._channels:
                    raise GepardError("the WAV answer is not 16-bit or 32-bit PCM. Try format=pcm")
                self._type, self._scale = _SAMPLE_TYPES[tag, bits]
            position += size + size % 2

    def feed(self, data: bytes, now: float) -> None:
        self._unread += data
        if self._in_header:
            self._read_header()
        width = np.dtype(self._type).itemsize * self._channels
        count = 0 if self._in_header else len(self._unread) // width
        if not count:
            return
        whole, self._unread = self._unread[: count * width], self._unread[count * width :]
        if self.first_audio is None:
            self.first_audio, self._dry_at = now, now + self._buffer_seconds
        elif now > self._dry_at:
            if self.first_audible is not None:  # Before that, a gap only delays the first sound.
                self.underruns, self.stalled_seconds = self.underruns + 1, self.stalled_seconds + now - self._dry_at
            self._dry_at = now
        if self.first_audible is None:
            onset = first_audible(np.frombuffer(whole, self._type) / self._scale)
            self.first_audible = None if onset is None else self._dry_at + onset // self._channels / self._rate
        self._dry_at += count / self._rate
        self.seconds, self.last_arrival = self.seconds + count / self._rate, now

    def break_off(self, now: float) -> None:
        """The rest never came. If the player had run dry by then, that is an underrun too."""
        if self.first_audible is not None and now > self._dry_at:
            self.underruns, self.stalled_seconds = self.underruns + 1, self.stalled_seconds + now - self._dry_at


@dataclass
class Attempt:
    player: Player
    failure: str | None = None


def _percentiles(values: Sequence[float], *points: int) -> dict[str, float | None]:
    """Always a value that was measured, and never one between two that flatters the tail."""
    return {
        f"p{point}": round(float(np.percentile(values, point, method="lower" if point < 50 else "higher")), 2)
        if values
        else None
        for point in points
    }


def summarise(attempts: Sequence[Attempt], elapsed: float) -> dict[str, Any]:
    players = [attempt.player for attempt in attempts]
    audio = [1_000 * player.first_audio for player in players if player.first_audio is not None]
    audible = [1_000 * player.first_audible for player in players if player.first_audible is not None]
    return {
        "requests": len(attempts),
        "failures": dict(Counter(attempt.failure for attempt in attempts if attempt.failure).most_common()),
        "elapsed_seconds": round(elapsed, 2),
        "first_audio_ms": _percentiles(audio, 50, 95, 99),
        "first_audible_ms": _percentiles(audible, 50, 95, 99),
        "stream_speed": _percentiles([one.seconds / one.last_arrival for one in players if one.seconds], 50, 5),
        "total_speed": round(sum(player.seconds for player in players) / elapsed, 2),
        "underruns": sum(player.underruns for player in players),
        "streams_with_underruns": sum(player.underruns > 0 for player in players),
        "stalled_seconds": round(sum(player.stalled_seconds for player in players), 3),
    }


def _row(*cells: object) -> str:
    widths = (16, 9, 7, 26, 22, 9, 10)
    return f"{cells[0]!s:<{widths[0]}}" + "".join(f"{c!s:>{w}}" for c, w in zip(cells[1:], widths[1:], strict=True))


HEADING = _row("load", "requests", "failed", "first sound ms p50/95/99", "x real time p50/p5", "in all", "underruns")


def table_rows(load: str, figures: dict[str, Any]) -> str:
    def shown(name: str, digits: int) -> str:
        return " / ".join("-" if value is None else f"{value:.{digits}f}" for value in figures[name].values())

    failures, total = figures["failures"], f"{figures['total_speed']:.2f}"
    cells = (shown("first_audible_ms", 0), shown("stream_speed", 2), total, figures["underruns"])
    reasons = [f"  {count} x {reason}" for reason, count in list(failures.items())[:5]]
    return "\n".join([_row(load, figures["requests"], sum(failures.values()), *cells), *reasons])


def speech_url(url: str) -> str:
    base = (url if "://" in url else f"http://{url}").rstrip("/")
    require(base.startswith(("http://", "https://")), f"url={url} is not HTTP. Give one like http://127.0.0.1:8000.")
    return base if base.endswith(_ROUTE) else base.removesuffix("/v1") + "/v1" + _ROUTE


class Driver:
    def __init__(
        self, config: LoadConfig, texts: Sequence[str], extra: dict[str, Any], session: aiohttp.ClientSession
    ) -> None:
        self._config, self._extra, self._session = config, extra, session
        self._url, self._model, self._rng = speech_url(config.url), config.model, random.Random(config.seed)
        # None comes again before all have come, since a server may remember a prompt.
        self._texts = itertools.cycle(self._rng.sample(texts, len(texts)))
        self._attempts: list[Attempt] = []

    async def prepare(self) -> None:
        """Finds the model's name, and makes one request that is not counted, to fail early and to warm the server."""
        limit = max(self._config.grace_seconds, 5)
        if self._model is None:
            # The route is optional, and the request below reports a server that is not there.
            with contextlib.suppress(aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError):
                listing = self._url.removesuffix(_ROUTE) + "/models"
                async with asyncio.timeout(5), self._session.get(listing, allow_redirects=False) as response:
                    self._model = (await response.json())["data"][0]["id"]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._request(time.monotonic()), limit)
        (first,) = self._attempts
        is_only_slow = first.failure == UNFINISHED and first.player.seconds
        require(
            first.failure is None or is_only_slow,
            f"The first request to {self._url} failed: {first.failure}. Check url=, voice=, model= and api_key=; for "
            "a slow server, raise grace_seconds=.",
        )

    def _body(self) -> dict[str, Any]:
        fields = {
            "model": self._model or "tts-1",
            "input": next(self._texts),
            "voice": self._rng.choice(self._config.voice),
            "response_format": self._config.format,
            "stream_format": "audio",  # Without it, vLLM-Omni answers only when it has finished.
        }
        return {key: value for key, value in (fields | self._extra).items() if value is not None}

    async def _request(self, due: float) -> bool:
        """Timed from when it was due, so that a late start counts against the result and not for it."""
        config = self._config
        player = Player(config.pcm_rate if config.format == "pcm" else None, config.buffer_ms / 1_000)
        self._attempts.append(attempt := Attempt(player, UNFINISHED))
        try:
            async with self._session.post(self._url, json=self._body(), allow_redirects=False) as response:
                if response.status != 200 or response.content_type.startswith(("text/", "application/json")):
                    answer = " ".join((await response.content.read(300)).decode(errors="replace").split())
                    raise GepardError(f"HTTP {response.status} {answer}")
                async for data in response.content.iter_any():
                    player.feed(data, time.monotonic() - due)
            attempt.failure = None if player.first_audible is not None else "the answer held no audible sound"
        except (aiohttp.ClientError, GepardError, OSError) as error:
            attempt.failure = first_line(error)
        finally:
            if attempt.failure:
                player.break_off(time.monotonic() - due)
        return attempt.failure is None

    @contextlib.asynccontextmanager
    async def _level(self) -> AsyncIterator[tuple[asyncio.TaskGroup, float]]:
        self._attempts = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.seconds + self._config.grace_seconds), asyncio.TaskGroup() as tasks:
                yield tasks, time.monotonic() + self._config.seconds

    async def at_concurrency(self, clients: int) -> dict[str, Any]:
        async def client(end: float) -> None:
            while (due := time.monotonic()) < end:
                if not await self._request(due):
                    await asyncio.sleep(0.1)  # A refusal is instant, and asking again at once would only flood.

        began = time.monotonic()
        async with self._level() as (tasks, end):
            for _ in range(clients):
                tasks.create_task(client(end))
        return summarise(self._attempts, time.monotonic() - began)

    async def at_rate(self, per_second: float) -> dict[str, Any]:
        began = due = time.monotonic()
        arrivals = random.Random(f"arrivals {self._config.seed}")
        async with self._level() as (tasks, end):
            while (due := due + arrivals.expovariate(per_second)) < end:
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(self._request(due))
        return summarise(self._attempts, max(time.monotonic() - began, self._config.seconds))


async def measure(
    config: LoadConfig, texts: Sequence[str], extra: dict[str, Any]
) -> AsyncIterator[tuple[str, dict[str, Any]]]:
    """Each level's name and figures, as it ends."""
    headers = {"Authorization": f"Bearer {config.api_key}"} if config.api_key else {}
    # The defaults would hold back all but 100 connections, and end a request after five minutes.
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        driver = Driver(config, texts, extra, session)
        await driver.prepare()
        for clients in config.concurrency or ([] if config.rate else [1]):
            yield f"concurrency={clients}", await driver.at_concurrency(clients)
        for rate in config.rate:
            yield f"rate={rate:g}", await driver.at_rate(rate)
