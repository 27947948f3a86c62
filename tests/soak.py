"""Many clients at once, most of them badly behaved. Each checks what it hears against its own text, voice and seed."""

import asyncio
import base64
import json
import random
from collections import Counter

import aiohttp
from servers import floats, generation, is_same, spoken_whole

KINDS = ("plain", "events", "socket", "slow", "leaves", "leaves early", "drops socket", "cancels", "bad", "half a body")


def cases(voice, texts, references):
    """Requests, each with the audio that it must get."""
    names = [None, *references]
    chosen = [(seed, text, names[seed % len(names)]) for seed, text in enumerate(texts)]
    return [
        (
            generation(text, voice=path.stem if path else "default", seed=seed, temperature=0.6, trim_silence=False),
            spoken_whole(voice, text, path, seed=seed, temperature=0.6),
        )
        for seed, text, path in chosen
    ]


async def _over_a_socket(session, kind, body):
    async with session.ws_connect("/tts/websocket") as socket:
        await socket.send_json(body | {"context_id": "a"})
        heard = b""
        while (event := await socket.receive_json())["type"] == "chunk":
            heard += base64.b64decode(event["data"])
            if kind == "cancels":
                await socket.send_json({"context_id": "a", "cancel": True})
            if kind == "drops socket":
                socket.get_extra_info("socket").shutdown(2)
            if kind != "socket":
                return heard
        assert event["type"] == "done", event
        return heard


async def _leave_unanswered(url, kind, body):
    host, port = url.removeprefix("http://").split(":")
    _, writer = await asyncio.open_connection(host, port)
    content = json.dumps(body).encode()
    head = f"POST /tts/bytes HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(content)}\r\n\r\n".encode()
    writer.write(head + (content[:20] if kind == "half a body" else content))
    await asyncio.sleep(0.002)
    writer.close()
    return b""


async def _hear(session, url, kind, body, rng):
    if kind in ("socket", "drops socket", "cancels"):
        return await _over_a_socket(session, kind, body)
    if kind in ("leaves early", "half a body"):
        return await _leave_unanswered(url, kind, body)
    if kind == "bad":
        content = rng.choice([rng.randbytes(40), json.dumps(body | {"pitch": 1}), json.dumps(body | {"voice": "gone"})])
        async with session.post("/tts/bytes", data=content) as response:
            assert response.status in (400, 404) and (await response.json())["message"]
            return b""
    async with session.post("/tts/sse" if kind == "events" else "/tts/bytes", json=body) as response:
        assert response.status == 200
        if kind == "events":
            events = [json.loads(line[6:]) for line in (await response.text()).splitlines() if line]
            return b"".join(base64.b64decode(event["data"]) for event in events[:-1])
        if kind == "leaves":
            heard = await response.content.readexactly(4_096)
            response.close()
            return heard
        heard = b""
        async for data in response.content.iter_chunked(32_768):
            heard += data
            await asyncio.sleep(0.02 * (kind == "slow"))
        return heard


def soak(url, known, requests, seed=0, clients=12):
    rng, left, done = random.Random(seed), iter(range(requests)), Counter()

    async def client(session):
        for number in left:
            kind, (body, expected) = KINDS[number % len(KINDS)], rng.choice(known)
            heard = floats(await _hear(session, url, kind, body, rng))
            assert len(heard) == len(expected) or kind not in KINDS[:4], (kind, body)
            assert not len(heard) or is_same(heard, expected[: len(heard)]), (kind, body)
            done[kind] += 1

    async def run():
        async with aiohttp.ClientSession(url) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    asyncio.run(run())
    return done
