"""The scheduler turn by turn, trimming, and what happens when generation fails."""

import httpx
import numpy as np
import pytest
from helpers import GOLDEN, altered, without_stopping
from servers import generation, serving

import gepard_train
from gepard_train.audio.builtin import BuiltinCodec
from gepard_train.serving.engine import TorchEngine
from gepard_train.serving.formats import Format
from gepard_train.serving.scheduler import Scheduler
from gepard_train.serving.stream import LARGEST_CHUNK, UNREAD_SECONDS, Chunk, Done, Mark, Order, Renderer, Stream
from gepard_train.serving.voices import ServedVoice
from gepard_train.synthesis.config import Sampling
from gepard_train.text.script import Utterance


class Bench:
    """A scheduler without its thread, on a model that never stops, under a clock that stands still."""

    def __init__(self, slots):
        self.voice = gepard_train.load(GOLDEN / "checkpoint", "cpu")
        self.voice.codec = BuiltinCodec()
        self.voice.model.decoder.stop_head.bias.data -= 100
        self.engine, self.log = TorchEngine(self.voice), []
        self.scheduler = Scheduler(self.engine, slots)

    def add(self, name, frames, utterances=1):
        voice = ServedVoice("a", "a", self.voice.prefix(None), self.voice.model.config, self.voice.reader)
        order = Order(voice, Sampling(max_frames=frames), Format("raw", "pcm_s16le", 22_050), 0, None, False)
        stream = Stream(self.voice, order, 2, lambda event: self.log.append((name, event)))
        stream.extend([*[Utterance("Yes.")] * utterances, Mark.END])
        self.scheduler.streams.append(stream)
        return stream

    def run(self, until=lambda: False):
        while not until() and self.scheduler.turn():
            assert len(self.engine) <= self.scheduler._slots

    def next_chunk(self):
        count = len(self.log)
        self.run(lambda: len(self.log) > count)
        return self.log[-1][0]


@pytest.fixture
def bench(monkeypatch):
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: 0.0)})
    for module in ("stream", "scheduler"):
        monkeypatch.setattr(f"gepard_train.serving.{module}.time", clock)
    return Bench


def test_chunks_start_small_and_grow(bench):
    (bench := bench(4)).add("a", 120)
    bench.run()
    sizes = [round(len(event.data) / 2_048) for _, event in bench.log if isinstance(event, Chunk) and event.data]
    assert sizes[0] == 2 and sizes[:-1] == sorted(sizes[:-1]) and max(sizes) == LARGEST_CHUNK and sum(sizes) == 120
    assert bench.log[-1][1] == Done(120, capped=True) and not bench.scheduler.streams


def test_first_chunks_come_first_and_then_the_stream_nearest_to_running_dry(bench):
    bench = bench(8)
    streams = {name: bench.add(name, 200) for name in "abc"}
    bench.run(lambda: all(stream.dry_at > 1 for stream in streams.values()))
    for _ in range(LARGEST_CHUNK):
        bench.engine.step()
    for name, dry_at in zip("abc", (6.0, 2.0, 4.0), strict=True):
        streams[name].dry_at = dry_at
    new = bench.add("new", 200)
    assert bench.next_chunk() == "new"
    new.dry_at = 9.0
    for name in "bca":
        assert bench.next_chunk() == name
        streams[name].dry_at = 9.0


def test_a_stream_that_keeps_running_dry_takes_larger_chunks(bench):
    stream = (bench := bench(4)).add("a", 60)
    for _ in range(6):
        bench.next_chunk()
        stream.dry_at = -1.0
    assert [round(len(event.data) / 2_048) for _, event in bench.log] == [2, 2, 4, 8, 8, 8]


def test_streams_wait_their_turn_for_a_slot(bench):
    bench = bench(2)
    for name in "abcde":
        bench.add(name, 5, utterances=2)
    bench.run()
    assert list(dict.fromkeys(name for name, _ in bench.log)) == list("abcde")
    assert [event for _, event in bench.log if isinstance(event, Done)] == [Done(10, True)] * 5


def test_a_stream_that_nobody_reads_rests_without_a_slot(bench):
    stream = (bench := bench(8)).add("a", 40, utterances=12)
    bench.run()
    assert UNREAD_SECONDS < stream.made_seconds < UNREAD_SECONDS + 2 and not len(bench.engine)
    stream.read_seconds = 100
    bench.run()
    assert bench.log[-1][1] == Done(480, True)


class Passing:
    """A codec whose frames are their own samples."""

    def push(self, codes):
        return codes.ravel()

    def finish(self):
        return np.zeros(0, np.float32)


@pytest.mark.parametrize(("silent", "kept"), [(100, 100), (5_000, 110), (60_000, 60_000), (70 * 1_024, 70 * 1_024)])
def test_trimming_keeps_the_onset_and_leaves_a_long_silence_alone(silent, kept):
    audio = np.where(np.arange(70 * 1_024) < silent, 1e-3, 0.5).astype(np.float32)
    renderer, frames = Renderer(Passing(), 22_050, trims=True, follows_another=False), audio.reshape(-1, 1_024)
    heard = np.concatenate([renderer.render([frame], n == 69, False) for n, frame in enumerate(frames)])
    assert np.array_equal(heard[kept:], audio[silent:]) and (heard[0] == 0) == (kept < silent)


def test_a_fault_is_an_error_never_short_audio_and_the_server_goes_on(pretrained, monkeypatch):
    endless = altered(pretrained, "endless", without_stopping)
    with serving(endless, max_frames=9, trim_silence=False, max_streams=1) as server:
        engine, text = server.service._engine, "Please hold one two three. " * 4

        def failing_after(count):
            steps = iter(range(count))
            monkeypatch.setattr(engine, "step", lambda: (next(steps), TorchEngine.step(engine))[1])

        failing_after(0)
        assert server.speak(text).status_code == 500
        failing_after(6)
        with pytest.raises(httpx.RemoteProtocolError):
            server.speak(text)
        failing_after(6)
        assert '"type": "error"' in server.http.post("/tts/sse", json=generation(text)).text.splitlines()[-2]
        failing_after(10**6)
        assert server.speak(text).status_code == 200 and server.becomes_idle()
        failing_after(0)
        monkeypatch.setattr(engine, "reset", lambda: 1 / 0)
        assert [server.speak(text).status_code for _ in range(2)] == [500, 503]
        assert server.http.get("/health").status_code == 503
