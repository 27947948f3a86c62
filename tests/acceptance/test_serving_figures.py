"""The server with the demo model, as a command: is it understood, how soon, and does it last?"""

import io
import json
import os
import re
from pathlib import Path

import cartesia
import numpy as np
import openai
import psutil
import pytest
import soundfile
import soxr
from helpers import altered, process, without_stopping
from servers import floats, is_same, served_by_the_command
from soak import cases, soak
from test_full_size import folder  # noqa: F401
from test_nanocodec import archive  # noqa: F401

import gepard_train
from gepard_train.audio.reading import read_recording
from gepard_train.audio.recogniser import Recogniser
from gepard_train.demo.phrases import held_out_development, training_texts
from gepard_train.text.sentences import split_text
from gepard_train.text.wer import total_word_errors

pytestmark = pytest.mark.acceptance
VOICE = "ljspeech"
SENTENCES = [text for text in held_out_development() if len(split_text(text)) == 1]


@pytest.fixture(scope="module")
def keys(demo_run):
    return {"checkpoint": demo_run / "finetune/final", "voices": demo_run / "recordings/references", "device": "cpu"}


@pytest.fixture(scope="module")
def server(keys):
    with served_by_the_command(**keys) as server:
        yield server


@pytest.fixture(scope="module")
def voice(keys):
    return gepard_train.load(keys["checkpoint"], "cpu")


@pytest.fixture(scope="module")
def wer():
    recogniser = Recogniser("openai/whisper-base")

    def measure(texts, clips):
        counts = total_word_errors(zip(texts, recogniser.transcribe(clips), strict=True))
        return counts.errors / counts.words

    return measure


def routes(server):
    """For each route, how the official client gets a text's audio."""
    open_ai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")
    tts = cartesia.Cartesia(base_url=server.url, websocket_base_url=server.url.replace("http", "ws"), api_key="any").tts
    shared = {"model_id": "sonic-3", "voice": {"id": VOICE}, "language": "en"}

    def raw(data, rate, subtype):
        samples, _ = soundfile.read(io.BytesIO(data), samplerate=rate, channels=1, subtype=subtype, format="RAW")
        return soxr.resample(samples, rate, 22_050)

    def speech(text, seed, **fields):
        return open_ai.audio.speech.create(model="tts-1", voice=VOICE, input=text, extra_body=seed, **fields).read()

    def as_bytes(text, seed):
        asked = {"container": "wav", "encoding": "pcm_f32le", "sample_rate": 44_100}
        return read_recording(
            tts.generate(transcript=text, output_format=asked, extra_body=seed, **shared).read()
        ).samples

    def as_events(text, seed):
        asked = {"container": "raw", "encoding": "pcm_mulaw", "sample_rate": 8_000}
        *chunks, _ = tts.generate_sse(transcript=text, output_format=asked, extra_body=seed, **shared)
        return raw(b"".join(chunk.audio for chunk in chunks), 8_000, "ULAW")

    def word_by_word(text, seed):
        asked = {"container": "raw", "encoding": "pcm_s16le", "sample_rate": 16_000}
        with tts.websocket_connect(websocket_connection_options={"proxy": None}) as connection:
            context = connection.context(output_format=asked, **shared)
            for word in re.findall(r"\S+\s*", text):
                context.push(word, **seed)
            context.no_more_inputs()
            *chunks, _ = context.receive()
        return raw(b"".join(chunk.audio for chunk in chunks), 16_000, "PCM_16")

    return {
        "/v1/audio/speech, MP3": lambda text, seed: read_recording(speech(text, seed)).samples,
        "/v1/audio/speech, PCM": lambda text, seed: raw(speech(text, seed, response_format="pcm"), 24_000, "PCM_16"),
        "/tts/bytes, WAV": as_bytes,
        "/tts/sse, mu-law at 8 kHz": as_events,
        "/tts/websocket, word by word": word_by_word,
    }


def test_a_recogniser_understands_every_route_as_it_does_whole_clips(server, voice, keys, wer):
    texts = SENTENCES[:24]
    whole = [speech.audio for speech in voice.generate(texts, keys["voices"] / f"{VOICE}.wav", seed=0)]
    streamed = [
        floats(server.speak(text, voice=VOICE, seed=n, trim_silence=False).content) for n, text in enumerate(texts)
    ]
    error = max(np.abs(one - other).max() for one, other in zip(whole, streamed, strict=True))
    plain, same = wer(texts, whole), wer(texts, streamed)
    print(f"\nWER of whole clips {plain:.1%}, and streamed {same:.1%}; the largest difference is {error:.1e}")
    assert all(map(is_same, streamed, whole)) and same == plain
    for name, fetch in routes(server).items():
        heard = wer(texts, [fetch(text, {"seed": seed}) for seed, text in enumerate(texts)])
        print(f"WER {heard:.1%} through {name}")
        assert heard <= min(plain + 0.05, 0.15)


def test_faster_and_slower_speech_is_understood(server, wer):
    found = {}
    for speed in (1, 0.75, 1.5):
        answers = (server.speak(text, voice=VOICE, seed=seed, speed=speed) for seed, text in enumerate(SENTENCES))
        found[speed] = wer(SENTENCES, [floats(answer.content) for answer in answers])
        print(f"WER {found[speed]:.1%} at speed {speed}, on {len(SENTENCES)} sentences")
    assert max(found.values()) <= found[1] + 0.05


def load(url, **keys):
    # All different, because the decode loop remembers recent prompts.
    Path("texts.txt").write_text("\n".join(dict.fromkeys(training_texts(20_000, 1, 0))))
    done = process("loadtest", keys, url=url, texts="texts.txt", out="load.json")
    print(f"\n{done.stdout}")
    assert done.returncode == 0, done.stderr
    return json.loads(Path("load.json").read_text())["levels"]


def test_latency_with_the_demo_model(server):
    one, sixteen, _ = load(server.url, voice=VOICE, concurrency="1,16", rate=10, seconds=20)
    assert not one["failures"] and not sixteen["failures"] and one["underruns"] == sixteen["underruns"] == 0
    assert one["first_audible_ms"]["p95"] < 50 and sixteen["first_audible_ms"]["p95"] < 300


def test_latency_at_full_size(folder, archive):  # noqa: F811
    """Random weights take as long as real ones, but never stop by themselves."""
    checkpoint = altered(folder / "checkpoint", folder / "endless", without_stopping)
    environment = os.environ | {"GEPARD_CODEC_FILE": str(archive)}
    with served_by_the_command(environment=environment, checkpoint=checkpoint, device="cpu", max_frames=43) as server:
        levels = load(server.url, concurrency="1,16", seconds=30, grace_seconds=300)
    assert all(level["total_speed"] > 0 and not level["failures"] for level in levels)


def test_memory_is_flat_over_2000_unruly_requests(keys, voice):
    known = cases(voice, [*SENTENCES[:30], " ".join(SENTENCES[30:34])], sorted(keys["voices"].iterdir()))
    with served_by_the_command(**keys, max_streams=8) as server:
        running, sizes = psutil.Process(server.pid), []
        for seed in range(5):  # The first round fills the caches.
            assert soak(server.url, known, 500, seed).total() == 500 and server.becomes_idle()
            sizes.append((round(running.memory_info().rss / 1e6, 1), running.num_fds(), running.num_threads()))
        print(f"\nMB, open files and threads after every 500 requests: {sizes}")
        assert not server.metric("gepard_streams_total", outcome="failed")
    growth = np.subtract(sizes[-1], sizes[0])
    assert growth[0] < 10 and growth[1] < 5 and growth[2] <= 0
