"""Servers on loopback, in this process or their own, and what their audio should be."""

import asyncio
import re
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
from helpers import COMMAND, arguments
from prometheus_client.parser import text_string_to_metric_families

from gepard_train.model.sources import find_checkpoint
from gepard_train.serving import launch
from gepard_train.serving.config import ServerConfig, bind
from gepard_train.serving.voice_folder import VoiceFolder, read_folder
from gepard_train.synthesis import joins
from gepard_train.text.sentences import split_text

RAW = {"container": "raw", "encoding": "pcm_f32le", "sample_rate": 22_050}
_ADDRESS = re.compile(r"^Serving .* at (\S+)\n", re.MULTILINE)


@dataclass
class Server:
    url: str
    service: object = None
    pid: int | None = None

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def close(self):
        self.http.close()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())

    def becomes_idle(self):
        names = ("gepard_streams_open", "gepard_slots_in_use", "gepard_streams_queued")
        return eventually(lambda: not any(self.metric(name) for name in names))

    def speak(self, text, **fields):
        return self.http.post("/tts/bytes", json=generation(text, **fields))


def generation(text, **fields):
    return {"transcript": text, "voice": "default", "output_format": RAW} | fields


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return True


@contextmanager
def serving(checkpoint, device="cpu", **keys):
    """Uploads go to a folder of its own, since servers that outlive a test would share the default one."""
    store = tempfile.TemporaryDirectory()
    config = ServerConfig(checkpoint=str(checkpoint), port=0, device=device, **{"voice_store": store.name} | keys)
    listener, url = bind(config)
    service = launch.load_service(
        config, find_checkpoint(checkpoint), read_folder(config.voices) if config.voices else VoiceFolder()
    )
    server = launch.http_server(service)
    thread = threading.Thread(target=lambda: asyncio.run(launch.run(service, server, listener, lambda: None)))
    thread.start()
    try:
        eventually(lambda: server.started or not thread.is_alive())
        with closing(Server(url, service)) as running:
            yield running
    finally:
        server.should_exit = True
        thread.join()
        store.cleanup()


@contextmanager
def served_by_the_command(command=COMMAND, environment=None, **keys):
    words = [*command, *arguments("serve", keys, port=0)]
    with tempfile.NamedTemporaryFile() as log:
        running, output = subprocess.Popen(words, stdout=log, env=environment), Path(log.name)
        try:
            eventually(lambda: _ADDRESS.search(output.read_text()) or running.poll() is not None, 600)
            assert running.poll() is None, output.read_text()
            yield Server(_ADDRESS.search(output.read_text())[1], pid=running.pid)
        finally:
            running.terminate()
            status = running.wait(60)
        assert status in (0, -signal.SIGKILL)


def spoken_whole(voice, text, reference=None, **options):
    """The plain path: whole clips from the Python API, end to end."""
    clips = [
        speech.audio for speech in voice.generate(split_text(text, longest=voice.reader.longest), reference, **options)
    ]
    parts = [part for clip in clips for part in (joins.lead_in(clip[0]), clip, joins.lead_out(clip[-1]))]
    return np.concatenate(parts[1:-1])


def floats(data):
    return np.frombuffer(data, "<f4")


def is_same(heard, expected, within=0.003):
    """The built-in codec's network rounds differently in other chunks, which can give one pulse a harmonic more."""
    if len(heard) != len(expected):
        return False
    error = heard - expected
    return np.linalg.norm(error) <= within * np.linalg.norm(expected) and np.abs(error).max() < 0.05
