"""The HTTP routes, through the official clients and without them."""

import base64
import io
import json
import socket
from pathlib import Path

import cartesia
import numpy as np
import openai
import pytest
import soundfile
import soxr
from helpers import refusal, vowel, write_audio
from hypothesis import given
from hypothesis import strategies as st
from servers import RAW, floats, generation, is_same, served_by_the_command, serving, spoken_whole

import gepard_train
from gepard_train.audio.writing import wav_bytes

TEXT = "Please hold one two three."
LONG = f"{TEXT} Thanks, order ready Monday! Code two yes please hold. " * 3


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("voices") / "Zoe\u0301 B.FLAC", vowel(0, 2, 44_100), 44_100).parent


@pytest.fixture(scope="module")
def server(pretrained, voices):
    with serving(pretrained, voices=voices, trim_silence=False, max_upload_mb=1, max_voices=2) as server:
        yield server


@pytest.fixture(scope="module")
def voice(pretrained):
    return gepard_train.load(pretrained, "cpu")


@pytest.fixture(scope="module")
def expected(voice):
    return voice.generate(TEXT, seed=1).audio


@pytest.fixture(scope="module")
def open_ai(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0)


@pytest.fixture(scope="module")
def cartesian(server):
    return cartesia.Cartesia(base_url=server.url, api_key="any", max_retries=0)


def create(client, text=TEXT, voice="default", extra=None, **fields):
    return client.audio.speech.create(
        model="tts-1", voice=voice, input=text, extra_body={"seed": 1} | (extra or {}), **fields
    )


def likeness(heard, expected):
    """The best correlation at any delay, since lossy formats add one."""
    best = np.correlate(np.pad(heard, 2_000), expected, "valid").max()
    return best / np.linalg.norm(heard) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", [openai.omit, "wav", "flac", "opus", "pcm", "mulaw", "alaw"])
def test_openais_formats_at_their_usual_rates(open_ai, expected, name):
    raw = {"pcm": (24_000, "PCM_16"), "mulaw": (8_000, "ULAW"), "alaw": (8_000, "ALAW")}.get(name)
    options = {"samplerate": raw[0], "subtype": raw[1], "channels": 1, "format": "RAW"} if raw else {}
    audio, rate = soundfile.read(io.BytesIO(create(open_ai, response_format=name).content), **options)
    wanted = soxr.resample(expected, 22_050, rate)
    assert rate == (raw or [24_000])[0] and likeness(audio, wanted) > 0.9
    assert name in (openai.omit, "opus") or is_same(audio, wanted, 0.04)


def test_openais_events_models_and_errors(open_ai, expected):
    lines = create(open_ai, response_format="pcm", stream_format="sse", speed=1, extra={"sample_rate": 22_050}).text
    *deltas, done = [json.loads(line.removeprefix("data: ")) for line in lines.splitlines() if line]
    chunks = [np.frombuffer(base64.b64decode(delta["audio"]), "<i2") / 32_768 for delta in deltas]
    assert is_same(np.concatenate(chunks), expected) and len(chunks[0]) <= 2_048 and len(chunks) > 1
    assert done == {"type": "speech.audio.done", "frames": len(expected) // 1_024, "capped": False}
    assert [model.id for model in open_ai.models.list()] == ["gepard"]
    with pytest.raises(openai.BadRequestError, match="instructions: this server does not support it") as caught:
        create(open_ai, instructions="Whisper.")
    assert caught.value.param == "instructions"
    with pytest.raises(openai.NotFoundError, match="The voices are default, Zoé B"):
        create(open_ai, voice="anna")


@pytest.mark.parametrize(("encoding", "rate"), [("pcm_f32le", 44_100), ("pcm_s16le", 16_000), ("pcm_mulaw", 8_000)])
def test_cartesias_bytes_and_events(cartesian, expected, encoding, rate):
    fields = {"model_id": "sonic-3", "transcript": TEXT, "voice": {"mode": "id", "id": "default"}, "language": "en"}
    fields |= {"extra_body": {"seed": 1}}
    asked = {"encoding": encoding, "sample_rate": rate}
    wav = cartesian.tts.generate(output_format=asked | {"container": "wav"}, **fields).read()
    *chunks, done = cartesian.tts.generate_sse(output_format=asked | {"container": "raw"}, context_id="c", **fields)
    for content in (wav, wav[:44] + b"".join(chunk.audio for chunk in chunks)):
        audio, found = soundfile.read(io.BytesIO(content))
        assert found == rate and is_same(audio, soxr.resample(expected, 22_050, rate), 0.04)
    assert (done.type, done.context_id, done.capped) == ("done", "c", False) and cartesian.get_status().ok


def test_a_long_text_comes_in_order_in_the_folders_voice(server, voice, voices):
    heard = floats(server.speak(LONG, voice="Zoé B", seed=4, temperature=1).content)
    assert is_same(heard, spoken_whole(voice, LONG, next(voices.iterdir()), seed=4, temperature=1))


def test_a_capped_request_delivers_every_frame_and_says_so(server, expected):
    before, live = server.metric("gepard_streams_total", outcome="capped"), server.speak(TEXT, seed=1, max_frames=3)
    assert len(floats(live.content)) == 3 * 1_024 and is_same(floats(live.content)[:2_900], expected[:2_900])
    outcome = server.http.get(f"/requests/{live.headers['x-request-id']}").json()
    assert (outcome["capped"], outcome["frames"]) == (True, 3)
    whole = server.speak(TEXT, seed=1, max_frames=3, stream=False, output_format=RAW | {"container": "wav"})
    assert whole.headers["x-capped"] == "true" and int.from_bytes(whole.content[40:44], "little") == 3 * 4_096
    assert '"capped": true' in server.http.post("/tts/sse", json=generation(TEXT, seed=1, max_frames=3)).text
    assert server.metric("gepard_streams_total", outcome="capped") == before + 3


def test_uploads_are_checked_encoded_once_and_limited(server, open_ai, cartesian, voice, monkeypatch):
    codec, calls = server.service.synthesiser.codec, []
    monkeypatch.setattr(codec, "encode", lambda audio, encode=codec.encode: calls.append(1) or encode(audio))
    clip = write_audio(Path("clip.wav"), vowel(5, 2))
    first, again = (cartesian.voices.clone(clip=clip, name="../<b>", language="en") for _ in range(2))
    heard = floats(server.speak(TEXT, voice={"id": first.id}, seed=2, temperature=1).content)
    assert first.id == again.id and is_same(heard, voice.generate(TEXT, clip, seed=2, temperature=1).audio)
    assert len(calls) == 1 and cartesian.voices.get(first.id).name == "../<b>"
    for content, message in [
        (wav_bytes(np.zeros(50_000)), "silent"),
        (wav_bytes(np.pad(vowel(0, 0.3), 20_000)), "only 0.3 s of sound"),
        (b"not audio", "unreadable"),
        (bytes(1_100_000), "the limit is 1 MB"),
    ]:
        with pytest.raises(cartesia.APIStatusError, match=message):
            cartesian.voices.clone(clip=("a.wav", content), name="a", language="en")
    second = open_ai.audio.voices.create(audio_sample=("b.wav", wav_bytes(vowel(6, 2))), name="b", consent="mine")
    assert [one.id for one in cartesian.voices.list(limit=1)] == ["default", "Zoé B", first.id, second.id]
    with pytest.raises(cartesia.ConflictError, match="max_voices"):
        cartesian.voices.clone(clip=("c.wav", wav_bytes(vowel(7, 2))), name="c", language="en")
    cartesian.voices.delete(first.id)
    assert open_ai.audio.voices.delete(second.id).deleted and server.speak(TEXT, voice=first.id).status_code == 404
    assert server.http.delete("/voices/default").status_code == 403


def test_no_request_can_name_a_file(server, voices):
    path = str(next(voices.iterdir()))
    assert server.speak(TEXT, voice=path).status_code == 404
    assert "'reference' is not supported" in server.speak(TEXT, reference=path).text
    assert "send the recording itself" in server.http.post("/voices/clone", data={"clip": path, "name": "a"}).text


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"transcript": " "}, 400, "nothing to say"),
        ({"transcript": None}, 400, "'transcript' is missing"),
        ({"transcript": "a\ud800"}, 400, "transcript"),
        ({"transcript": "a" * 20_001}, 413, "the limit is 20,000"),
        ({"transcript": "a" * 300_000}, 413, "20,000 characters"),
        ({"temprature": 1, "pitch": 2}, 400, "Did you mean 'temperature'? The field 'pitch' is not supported"),
        ({"temperature": -1}, 400, "temperature: "),
        ({"max_frames": 4_001}, 400, "max_frames: "),
        ({"add_timestamps": True}, 400, "add_timestamps: bare audio has no place"),
        ({"speed": 2.5}, 400, "speed: "),
        ({"transcript": 'a <break time="11s"/>'}, 400, "up to 10 s"),
        ({"transcript": 'a <break time="10s"/>' * 200}, 413, "the limit is 20,000"),
        ({"generation_config": {"emotion": "sad"}}, 400, "generation_config.emotion"),
        ({"voice": {"mode": "embedding", "embedding": [1]}}, 400, "embedding is not supported"),
        ({"output_format": RAW | {"sample_rate": 10**6}}, 400, "output_format.sample_rate"),
        ({"output_format": {"container": "mp3", "sample_rate": 9_000}}, 400, "only the rates"),
    ],
)
def test_bad_requests_are_named(server, fields, status, message):
    answer = server.http.post("/tts/bytes", content=json.dumps(generation(TEXT) | fields))
    assert answer.status_code == status and message in answer.json()["message"]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["id", "mode", "\ud800"]), inner),
    max_leaves=3,
)
names = st.sampled_from(
    ["voice", "output_format", "seed", "temperature", "top_k", "speed", "language", "cfg_scale", "x"]
)


@given(st.binary(max_size=20) | st.dictionaries(names, values, max_size=2))
def test_any_body_gets_audio_or_a_reason(server, body):
    content = body if isinstance(body, bytes) else json.dumps(generation("Yes.", max_frames=1) | body)
    answer = server.http.post("/tts/bytes", content=content)
    assert len(answer.content) == 4_096 if answer.status_code == 200 else answer.json()["status_code"] in (400, 404)


def test_a_body_without_a_length_is_limited_too(server):
    assert server.http.post("/v1/audio/speech", content=iter([b" " * 100_000] * 3)).status_code == 413


def test_without_a_key_other_sites_pages_are_refused(server):
    for headers in ({"Origin": "https://site.invalid"}, {"Host": "site.invalid"}, {"Origin": "null"}):
        assert server.http.get("/voices", headers=headers).status_code == 403
    assert server.http.get("/voices", headers={"Origin": "http://localhost:3000"}).status_code == 200


def test_only_tags_that_training_used_reach_the_prompt(server, monkeypatch):
    monkeypatch.setattr(server.service, "_tags", ["ar", "pt-PT", "pt-BR"])
    tags = [server.service._tag(language) for language in (None, "ar-EG", "pt_br", "pt", "en")]
    assert tags == [None, "ar", "pt-BR", "pt-PT", ""]


def test_mistakes_come_before_the_checkpoint_is_looked_for(monkeypatch):
    monkeypatch.delenv("GEPARD_API_KEY", raising=False)
    keys = {"checkpoint": "./nowhere", "port": 0}
    assert "needs an API key" in refusal("serve", keys, host="0.0.0.0")
    assert "tls_certificate=gone.pem" in refusal("serve", keys, tls_certificate="gone.pem")
    assert "Add engine=vllm" in refusal("serve", keys, vllm_handles=5)
    assert "not a JSON object" in refusal("serve", keys, engine="vllm", vllm_args="dtype=float32")
    assert "holds no audio" in refusal("serve", keys, voices=".")
    write_audio(Path("quiet/mine.wav"), np.zeros(50_000))
    assert "mine.wav is silent" in refusal("serve", keys, voices="quiet")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in refusal("serve", keys, port=taken.getsockname()[1])


@pytest.mark.full
def test_the_command_serves_on_loopback(pretrained, expected):
    with served_by_the_command(checkpoint=pretrained, trim_silence=False) as server:
        assert server.url.startswith("http://127.0.0.1:") and server.http.get("/health").json()["ok"]
        assert is_same(floats(server.speak(TEXT, seed=1).content), expected)
