"""A server's voices: their names, where uploads are kept, and several fine-tunes of one base."""

import json
import logging
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import cartesia
import httpx
import numpy as np
import pytest
import torch
from helpers import ROOT, cli, refusal, vowel, write_audio
from servers import eventually, floats, generation, is_same, served_by_the_command, serving
from websockets.sync.client import connect

import gepard_train
from gepard_train.audio.writing import wav_bytes
from gepard_train.model.checkpoint import write_tensors
from gepard_train.model.loading import TRAINED_FILE
from gepard_train.serving.config import ServerConfig
from gepard_train.serving.voice_folder import read_folder
from gepard_train.serving.voices import VoiceRegistry
from gepard_train.synthesis.config import Sampling

TEXT = "Please hold one two three."
NAMES = ("anna", "ben", "cleo")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, pretrained, corpus):
    """Three fine-tunes of different shapes: a run, a link to a run's result, and an adapter with its own stop head."""
    folder = tmp_path_factory.mktemp("tuned")
    (voices := folder / "voices").mkdir()
    shapes = ({"lora.rank": 2}, {"lora.layers": 1, "repetition.enabled": True}, {"lora.targets": "up_proj,q_proj"})
    for seed, (out, shape) in enumerate(zip((voices / "anna", folder / "b", folder / "c"), shapes, strict=True)):
        keys = shape | {"trainer.steps": 4, "trainer.learning_rate": 0.01, "trainer.seed": seed}
        clip = write_audio(folder / f"{seed}.wav", vowel(seed, 2))
        cli("finetune", keys, checkpoint=pretrained, corpus=corpus, voice=clip, out=out)
    (voices / "ben").symlink_to(folder / "b/final")
    shutil.copytree(folder / "c/adapter", voices / "cleo")
    head = gepard_train.load(pretrained, "cpu").model.decoder.stop_head
    write_tensors({"stop_head.weight": head.weight, "stop_head.bias": head.bias - 100}, voices / "cleo" / TRAINED_FILE)
    return voices


def upload(server, seed, name):
    return server.http.post("/voices/clone", data={"name": name}, files={"clip": ("a.wav", wav_bytes(vowel(seed, 2)))})


def listed(server):
    return {voice["id"]: voice["name"] for voice in server.http.get("/v1/audio/voices").json()["voices"]}


@pytest.mark.parametrize("cfg_scale", [1, 2])
def test_three_fine_tunes_in_one_batch_give_the_frames_of_each_alone(pretrained, tuned, cfg_scale):
    base = gepard_train.load(pretrained, "cpu")
    voices, loop = VoiceRegistry(base, ServerConfig(), read_folder(tuned)), base.decode_loop()
    options = {"temperature": 0, "max_frames": 60, "cfg_scale": cfg_scale}
    requests = {}
    for text in (TEXT, "Yes."):  # The second four join while the first are under way.
        for voice in voices.all():
            requests[voice.id, text] = request = base.request(
                text, voice.prefix, Sampling(**options), 0, None, voice.config
            )
            request.adapter = voice.adapter
            loop.add(request)
        unfinished = sum(not request.is_finished for request in requests.values())
        assert len(loop.step()) == unfinished > len(requests) - 4
    list(loop.run([]))
    alone = {name: gepard_train.load(tuned / name, "cpu") for name in NAMES} | {"default": base}
    for (name, text), request in requests.items():
        expected = alone[name].generate(text, **options)
        assert torch.from_numpy(request.codes).equal(expected.codes.byte()) and request.stopped == expected.stopped
    assert len({request.codes.tobytes() for (_, text), request in requests.items() if text == TEXT}) == 4


def test_a_server_speaks_in_each_fine_tune_by_name_or_alias(pretrained, tuned):
    keys = {"voices": tuned, "aliases": {"nova": "ben"}, "trim_silence": False, "temperature": 0, "max_frames": 20}
    asked = {name: tuned / name for name in NAMES} | {"nova": tuned / "ben"}
    asked |= dict.fromkeys(("alloy", "f786b574-daa5-4673-aa0c-cbe3e8534c02"), pretrained)
    with serving(pretrained, **keys) as server, ThreadPoolExecutor(6) as pool:
        heard = list(pool.map(lambda name: floats(server.speak(TEXT, voice=name).content), asked))
        assert list(listed(server)) == ["default", *NAMES]
    for audio, checkpoint in zip(heard, asked.values(), strict=True):
        assert is_same(audio, gepard_train.load(checkpoint, "cpu").generate(TEXT, temperature=0, max_frames=20).audio)


def test_voices_that_cannot_be_served_are_refused_at_the_start(pretrained, tuned):
    keys = {"checkpoint": pretrained, "port": 0, "voices": tuned}
    assert "engine=vllm serves one set of weights" in refusal("serve", keys, engine="vllm")
    assert "Serve the base that the fine-tunes share" in refusal("serve", keys, checkpoint=tuned / "anna")
    shutil.copytree(pretrained / "final", "voices/whole")
    assert "whole is not an adapter" in refusal("serve", keys, voices="voices")
    with pytest.raises(gepard_train.GepardError, match=r"aliases\.nova=nobody names no voice"):
        serving(pretrained, aliases={"nova": "nobody"}).__enter__()


def test_uploads_outlive_a_restart_with_their_names(pretrained):
    with serving(pretrained, voice_store="store") as server:
        kept, twin, gone = (upload(server, seed, "Ann").json()["id"] for seed in range(3))
        assert server.speak(TEXT, voice="Ann").status_code == 409
        client = cartesia.Cartesia(base_url=server.url, api_key="any")
        assert client.voices.update(kept, name="Zoé").name == "Zoé"
        client.voices.delete(gone)
        assert [voice.id for voice in client.voices.list(is_owner=True, expand=["preview_file_url"])] == [kept, twin]
        assert [voice.id for voice in client.voices.list(ending_before=twin, limit=1).data] == [kept]
        assert not client.voices.list(gender="feminine").data
        assert server.http.patch("/voices/alloy", json={"name": "a"}).status_code == 403
        before = floats(server.speak(TEXT, voice="Zoé", seed=0, temperature=1).content)
    with serving(pretrained, voice_store="store") as server:
        assert listed(server) == {"default": "default", kept: "Zoé", twin: "Ann"}
        assert is_same(floats(server.speak(TEXT, voice=kept, seed=0, temperature=1).content), before)
    Path(f"store/{kept}.json").write_text('{"format_version": 1}')
    with pytest.raises(gepard_train.GepardError, match=f"{kept}.json is damaged"):
        serving(pretrained, voice_store="store").__enter__()


def test_uploads_are_kept_by_default_and_for_their_checkpoint_alone(pretrained):
    for name in ("anna", "ben"):
        shutil.copytree(pretrained / "final", f"models/{name}")
    with serving("models/anna", voice_store=None) as server:
        assert not Path("runs").exists()
        kept = upload(server, 0, "Ann").json()["id"]
    assert Path(f"runs/voices/models--anna/{kept}.json").is_file()
    with serving(f"{Path.cwd()}/models/anna/", voice_store=None) as server:
        assert listed(server) == {"default": "default", kept: "Ann"}
    with serving("models/ben", voice_store=None) as server:
        assert list(listed(server)) == ["default"]


def test_a_store_of_version_1_opens(pretrained):
    shutil.copytree(ROOT / "tests/stored/voice-store-1", "store")
    with serving(pretrained, voice_store="store") as server:
        assert np.array_equal(server.service.voices.find("Sample").upload.codes[:2, :4], [[0, 0, 0, 0], [1, 1, 1, 1]])


@pytest.mark.full
def test_a_kill_during_uploads_loses_no_stored_voice(pretrained):
    confirmed = {}

    def keep_uploading(server):
        with suppress(httpx.TransportError):
            while True:  # Every other one replaces a stored voice's file.
                confirmed[upload(server, len(confirmed), "new").json()["id"]] = True
                upload(server, 0, "again")

    for goal in (3, 8, 12):
        with served_by_the_command(checkpoint=pretrained, voice_store="store") as server:
            assert confirmed.keys() <= listed(server).keys()
            (uploading := threading.Thread(target=keep_uploading, args=(server,))).start()
            eventually(
                lambda goal=goal: (
                    len(confirmed) >= goal and (any(Path("store").glob(".*.partial")) or len(confirmed) > goal + 2)
                )
            )
            os.kill(server.pid, signal.SIGKILL)
            uploading.join()
    with serving(pretrained, voice_store="store") as server:
        assert all(server.speak("Yes.", voice=name).status_code == 200 for name in confirmed)


def test_a_container_needs_its_host_allowed_and_refusals_show_on_both_sides(pretrained, caplog):
    with serving(pretrained, allowed_hosts=["Host.Docker.Internal:8000"]) as server, caplog.at_level(logging.WARNING):
        assert server.http.get("/v1/audio/voices", headers={"Host": "host.docker.internal:8000"}).status_code == 200
        assert "allowed_hosts=site.invalid" in server.http.get("/voices", headers={"Host": "site.invalid"}).text
        for agent, is_done in (("LiveKit Agents Cartesia Plugin/1.8.9", False), ("another", True)):
            with connect(
                server.url.replace("http", "ws") + "/tts/websocket", proxy=None, user_agent_header=agent
            ) as socket:
                socket.send(json.dumps(generation(TEXT, voice="nobody")))
                assert json.loads(socket.recv(60))["done"] is is_done
    assert "Refused '/voices' with 403" in caplog.text and "There is no voice 'nobody'" in caplog.text
