"""Sending the requests."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp

from gepard_train.errors import GepardError, first_line, require
from gepard_train.serving.load.config import LoadConfig
from gepard_train.serving.load.figures import UNFINISHED, Attempt, summarise
from gepard_train.serving.load.player import Player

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
