import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from helpers import cli, refusal
from hypothesis import given
from hypothesis import strategies as st
from servers import serving

from gepard_train.audio.writing import wav_bytes
from gepard_train.serving.loadtest import UNFINISHED, Attempt, Player, summarise

LOUD, SILENT = (np.full(1_000, value, "<i2").tobytes() for value in (9_000, 3))


def played(*arrivals, buffer_seconds=0.0):
    player = Player(10_000, buffer_seconds)
    for now, data in arrivals:
        player.feed(data, now)
    return player


def test_silence_is_not_sound_and_a_late_chunk_is_an_underrun():
    arrivals = [(0.05, SILENT), (0.06, SILENT[:1_000] + LOUD[:1_000]), (0.24, LOUD), (0.45, LOUD)]
    player = played(*arrivals)
    assert (player.first_audio, player.first_audible) == pytest.approx((0.05, 0.2))
    assert (player.underruns, player.stalled_seconds, player.seconds) == pytest.approx((1, 0.1, 0.4))
    assert played(*arrivals, buffer_seconds=0.11).underruns == 0
    player.break_off(0.6)
    assert player.underruns == 2


@given(st.integers(1, 300))
def test_a_wav_is_read_however_it_is_cut_and_its_header_is_not_audio(step):
    wav = wav_bytes(np.repeat([0.0, 0.5], 441))
    wav, player = wav[:36] + b"LIST\3\0\0\0abc\0" + wav[36:], Player(None)
    player.feed(wav[:56], 0.1)
    for start in range(56, len(wav), step):
        player.feed(wav[start : start + step], 1.0)
    assert (player.first_audio, player.first_audible, player.seconds) == pytest.approx((1.0, 1.02, 0.04))


def test_the_figures():
    attempts = [Attempt(played((number / 1_000, LOUD))) for number in range(1, 101)] + [Attempt(played(), "HTTP 429")]
    figures = summarise(attempts, 2.0)
    assert figures["first_audible_ms"] == {"p50": 51, "p95": 96, "p99": 100} and figures["total_speed"] == 5
    assert figures["failures"] == {"HTTP 429": 1} and figures["stream_speed"]["p5"] == pytest.approx(100 / 96, abs=0.01)


@contextmanager
def other_server(speech):
    """It has no list of models."""
    app, loop, listener = web.Application(), asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0))
    app.router.add_post("/v1/audio/speech", speech)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def levels():
    return json.loads(Path("load.json").read_text())["levels"]


def test_it_ends_on_time_and_arrivals_do_not_wait_for_a_server_that_hangs():
    bodies = []

    async def hangs_after_one(request):
        bodies.append(await request.json())
        await asyncio.sleep(3_600 * (len(bodies) > 1))
        return web.Response(body=LOUD)

    with other_server(hangs_after_one) as url:
        keys = {"format": "pcm", "seconds": 0.3, "grace_seconds": 0.3, "body": '{"seed": 1, "stream_format": null}'}
        cli("loadtest", keys, url=url + "/v1/", concurrency=3, rate=200, out="load.json")
    closed, open_ = levels()
    assert closed["failures"] == {UNFINISHED: 3} and 40 < open_["failures"][UNFINISHED] == open_["requests"] < 80
    assert bodies[0].keys() == {"model", "input", "voice", "response_format", "seed"}


def test_it_measures_our_server_and_names_what_goes_wrong(pretrained, capsys):
    Path("texts.txt").write_text("one two\nplease hold\n")
    with serving(pretrained, api_key="secret") as server:
        keys = {"url": server.url, "api_key": "secret", "texts": "texts.txt", "seconds": 0.2, "out": "load.json"}
        cli("loadtest", keys, concurrency="1,3")
        assert "overwrite=true" in refusal("loadtest", keys)
        assert "HTTP 401" in refusal("loadtest", url=server.url)
        assert "no voice 'nobody'" in refusal("loadtest", keys, voice="nobody", overwrite=True)
        requests = sum(server.service.metrics.streams.labels(name)._value.get() for name in ("stopped", "capped"))
    assert [level["load"] for level in levels()] == ["concurrency=1", "concurrency=3"]
    assert (
        sum(level["requests"] for level in levels()) == requests - 1 and "secret" not in Path("load.json").read_text()
    )
    assert all(level["total_speed"] > 0 and not level["failures"] for level in levels())
    assert "concurrency=3" in capsys.readouterr().out
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Cannot connect" in refusal("loadtest", url=f"127.0.0.1:{closed.getsockname()[1]}")
