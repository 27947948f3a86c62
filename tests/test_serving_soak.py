import gc
import json
import logging
import socket
from pathlib import Path

from helpers import tokenised_rows, vowel, write_audio
from servers import RAW, eventually, generation, serving
from soak import cases, soak
from websockets.sync.client import connect

import gepard_train
from gepard_train.serving.stream import Stream


def test_unruly_clients_hear_only_their_own_audio_and_leave_nothing_behind(pretrained, caplog, monkeypatch):
    references = [write_audio(Path(f"voices/{number}.wav"), vowel(number, 1)) for number in range(2)]
    texts = [row["text"] for row in tokenised_rows(6)] + ["Please hold one two three. Thanks, order ready Monday!"]
    known = cases(gepard_train.load(pretrained, "cpu"), texts, references)
    with serving(pretrained, voices=Path("voices"), max_streams=4) as server:
        monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
        assert soak(server.url, known, 120).total() == 120 and server.becomes_idle()
        assert not server.metric("gepard_streams_total", outcome="failed")
        assert server.metric("gepard_streams_total", outcome="cancelled") > 0
        gc.collect()
        own = server.service.synthesiser
        assert not [one for one in gc.get_objects() if type(one) is Stream and one._voice is own]
    assert not [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_client_that_stops_reading_loses_its_stream(pretrained):
    wide = RAW | {"sample_rate": 48_000}
    body = json.dumps(generation("Please hold one two three. " * 700, output_format=wide)).encode()
    with serving(pretrained, idle_seconds=0.3) as server, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4_096)
        client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        client.sendall(
            b"POST /tts/bytes HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        assert eventually(lambda: server.metric("gepard_streams_total", outcome="cancelled")) and server.becomes_idle()


def test_a_websocket_that_stops_reading_loses_its_contexts(pretrained):
    body = generation("Please hold one two three. " * 700, output_format=RAW | {"sample_rate": 48_000})
    with serving(pretrained, idle_seconds=0.3) as server:
        url = server.url.replace("http", "ws") + "/tts/websocket"
        with connect(url, proxy=None, max_queue=1, close_timeout=0.1) as client:
            client.send(json.dumps(body))
            assert eventually(lambda: server.metric("gepard_streams_total", outcome="cancelled"))
            assert server.becomes_idle()
