"""Cartesia's WebSocket, through the official client."""

import json
import re

import cartesia
import httpx
import numpy as np
import pytest
import trustme
from servers import RAW, eventually, floats, generation, is_same, serving, spoken_whole
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import gepard_train

FIRST, SECOND = "Please hold one two three.", "Thanks, order ready Monday!"


@pytest.fixture(scope="module")
def server(pretrained):
    with serving(pretrained, trim_silence=False, max_streams=2, max_queue=1) as server:
        yield server
        assert server.becomes_idle()


@pytest.fixture(scope="module")
def voice(pretrained):
    return gepard_train.load(pretrained, "cpu")


@pytest.fixture
def connection(server):
    client = cartesia.Cartesia(base_url=server.url, websocket_base_url=server.url.replace("http", "ws"), api_key="any")
    with client.tts.websocket_connect(websocket_connection_options={"proxy": None}) as connection:
        yield connection
    assert server.becomes_idle()


def context(connection, **options):
    return connection.context(model_id="sonic-3", voice="default", output_format=RAW, timeout=60, **options)


def audio(events):
    return floats(b"".join(event.audio for event in events if event.type == "chunk"))


def test_two_contexts_word_by_word_each_sound_like_their_whole_text(connection, voice):
    texts = [f"{FIRST} {SECOND}", f"{SECOND} {FIRST}"]
    contexts = [context(connection, max_buffer_delay_ms=5_000) for _ in texts]
    for words in zip(*(re.findall(r"\s*\S+", text) for text in texts), strict=True):
        for seed, (one, word) in enumerate(zip(contexts, words, strict=True)):
            one.push(word, seed=seed, continue_=word != texts[seed][texts[seed].rindex(" ") :])
    for seed, one in enumerate(contexts):
        one.no_more_inputs()
        events = list(one.receive())
        assert is_same(audio(events), spoken_whole(voice, texts[seed], seed=seed)) and events[-1].type == "done"


@pytest.mark.parametrize(("text", "options"), [(FIRST, {}), ("one two", {"max_buffer_delay_ms": 20})])
def test_speech_begins_while_the_context_is_open(connection, text, options):
    one = context(connection, **options)
    one.push(text)
    events = one.receive()
    assert next(events).type == "chunk"
    one.no_more_inputs()
    assert list(events)[-1].type == "done"


def test_flushes_mark_their_audio_and_a_cap_is_reported(connection):
    one = connection.context(timeout=60)  # Its closing message then names a voice that we do not have.
    for text in ("one two", "three please"):
        one.send(transcript=text, voice="default", output_format=RAW, flush=True, max_frames=1)
    one.no_more_inputs()
    *events, done = one.receive()
    order = list(dict.fromkeys((event.type, event.flush_id) for event in events))
    assert order == [("chunk", 1), ("flush_done", 1), ("chunk", 2), ("flush_done", 2)]
    assert (done.frames, done.capped) == (2, True)


def test_cancelling_frees_the_slots_and_leaves_the_connection_usable(server, connection, voice):
    before = server.metric("gepard_streams_total", outcome="cancelled")
    doomed, kept = context(connection), context(connection, context_id="kept")
    doomed.push(f"{FIRST} " * 700, continue_=False)
    assert next(doomed.receive()).type == "chunk"
    doomed.cancel()
    kept.push(SECOND, continue_=False, seed=0)
    events = list(kept.receive())
    own = [event for event in events if event.context_id == "kept"]
    assert is_same(audio(own), voice.generate(SECOND, seed=0).audio) and events[events.index(own[0]) :] == own
    assert server.becomes_idle() and server.metric("gepard_streams_total", outcome="cancelled") == before + 1


def test_a_full_server_says_429_and_never_speaks_half_a_context(server, connection):
    held = [context(connection) for _ in range(3)]
    for one in held:
        one.push("")
    eventually(lambda: server.metric("gepard_streams_open") == 3)
    answer, late = server.speak(FIRST), context(connection, context_id="late")
    assert answer.status_code == 429 and answer.headers["retry-after"] == "1"
    late.push("Do not")
    assert next(late.receive()).status_code == 429
    held[0].cancel()
    late.push(" press one.", continue_=False)
    assert "earlier part" in next(late.receive()).message


def test_bad_messages_are_named_and_end_only_their_context(server):
    with connect(server.url.replace("http", "ws") + "/tts/websocket", proxy=None) as socket:

        def answer(*messages):
            for message in messages:
                socket.send(message if isinstance(message, str) else json.dumps(message))
            while (event := json.loads(socket.recv(60)))["type"] == "chunk":
                pass
            return event

        opening = generation("one", context_id="a") | {"continue": True}
        assert "not valid JSON" in answer("{")["message"]
        assert "add_phoneme_timestamps" in answer(generation(FIRST, add_phoneme_timestamps=True))["message"]
        assert "voice cannot change" in answer(opening, opening | {"voice": "other"})["message"]
        assert answer(generation("a" * 20_001))["status_code"] == 413
        assert answer(generation(FIRST))["type"] == "done"


def test_over_tls_with_a_key_the_base_url_is_all_that_changes(pretrained, voice, tmp_path, monkeypatch):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(pretrained, tls_certificate=pem, api_key="secret", trim_silence=False, idle_seconds=2) as server:
        with cartesia.Cartesia(base_url=server.url, api_key="secret").tts.websocket_connect() as connection:
            one = context(connection)
            one.push(FIRST, seed=0)  # Left open, it ends by itself after idle_seconds.
            heard, expected = audio(one.receive()), voice.generate(FIRST, seed=0).audio
            assert is_same(heard[: len(expected)], expected) and np.abs(heard[-1]) < 1e-6
        stranger = cartesia.Cartesia(base_url=server.url, api_key="wrong")
        with pytest.raises(cartesia.AuthenticationError):
            stranger.voices.list()
        with pytest.raises(InvalidStatus, match="401"):
            stranger.tts.websocket_connect().enter()
        stranger.close()
        assert [httpx.get(server.url + path).status_code for path in ("/health", "/metrics")] == [200, 401]
