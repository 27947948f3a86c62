"""The decode loop, the codec and the server."""

import asyncio
import importlib
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from bench.dataset import contest as encoding_contest
from omegaconf import OmegaConf

import gepard_train
from gepard_train import fsq
from gepard_train.audio.nano_batches import NEAR
from gepard_train.audio.nanocodec import NanoCodec
from gepard_train.devices import autocast, choose_device, gpus
from gepard_train.model.gepard import by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.model.sources import find_checkpoint
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.graphs import Graphs
from gpu_check.material import workload
from gpu_check.parity import GOLDEN
from gpu_check.runner import Setting, Skipped

_TEXT = "w1 w2 w3 w4 w5 w6 w7 w8"
_FRAMES = 60


def _never_stop(voice: Synthesiser) -> Synthesiser:
    voice.model.decoder.stop_head.bias.data.fill_(-1e4)
    return voice


@torch.no_grad()
def _worst_choice(voice: Synthesiser, text: str, codes: torch.Tensor) -> float:
    """How far a greedy code falls below the best one of a pass with no cache, in spreads of the logits."""
    model = voice.model
    packed = pack([Row(voice.prompt(text), codes.numpy())], model.config.slots, model.device)
    with autocast(model.device, voice.dtype):
        logits = model.decoder(packed, voice.prefix(None)[None]).codes[:-1].float().cpu()
    scores = by_channel(logits)
    return ((scores.amax(-1) - scores.gather(-1, codes[..., None])[..., 0]).max() / logits.std()).item()


def _seconds_a_frame(voice: Synthesiser) -> float:
    loop = voice.decode_loop(1)
    seconds = []
    for _ in range(3):  # The first captures the graph.
        started = time.perf_counter()
        list(loop.run([voice.request(_TEXT, voice.prefix(None), Sampling(max_frames=_FRAMES), 0)]))
        seconds.append(time.perf_counter() - started)
    return min(seconds) / _FRAMES


def decoding(setting: Setting) -> dict[str, Any]:
    """The paged cache and CUDA graphs against a plain forward pass, and what the graphs gain at a batch of 1."""
    voice = _never_stop(gepard_train.load(workload(setting).checkpoint))
    texts = [_TEXT[: 3 * words] for words in (1, 3, 8)]
    spoken = voice.generate(texts, temperature=0, max_frames=_FRAMES)
    worst = max(_worst_choice(voice, one.text, one.codes) for one in spoken)
    fast = _seconds_a_frame(voice)
    assert not Graphs.has_failed, "CUDA graphs failed, and so speaking will not use them"
    assert worst < 0.25, f"a code was chosen that is {worst:.2g} spreads below the best"
    with patch.object(Graphs, "has_failed", True):
        plain = _seconds_a_frame(voice)
    return {"worst_choice": worst, "ms_a_frame": 1_000 * fast, "gain_from_graphs": plain / fast}


def _archive(setting: Setting) -> Path:
    return setting.folder / "random.nemo"


def nanocodec(setting: Setting) -> dict[str, Any]:
    """Our streaming decoder on the device, against NeMo's own on the CPU."""
    models = importlib.import_module("nemo.collections.tts.models")
    torch.manual_seed(0)
    theirs = models.AudioCodecModel(cfg=OmegaConf.load(GOLDEN / "nanocodec-architecture.yaml")).cpu().eval()
    theirs.save_to(str(_archive(setting)))
    codes = np.random.default_rng(0).integers(0, fsq.LEVELS, (6, fsq.CHANNELS)).astype(np.uint8)
    tokens = torch.from_numpy(fsq.pack(codes).astype(np.int32))[None]
    with torch.no_grad():
        expected = theirs.decode(tokens=tokens, tokens_len=torch.tensor([len(codes)]))[0][0].numpy()
    ours = NanoCodec(_archive(setting), str(choose_device()))
    stream = ours.stream()
    audio = np.concatenate([stream.push(part) for part in np.split(codes, [1, 3])])
    error = float(np.linalg.norm(audio - expected) / np.linalg.norm(expected))
    assert error < 0.01 and fsq.are_codes(ours.encode(audio)), f"the audio has a relative error of {error:.2g}"
    return {"error": error}


def dataset(setting: Setting) -> dict[str, Any]:
    """Our batches against a plain loop over NeMo's `encode`: the same codes, and how much sooner."""
    if not setting.is_small and not gpus().usable:
        raise Skipped("there is no usable GPU; --small runs it on a CPU")
    found = encoding_contest(setting.folder, choose_device(), repeats=1)
    assert not found["differing"], f"{found['differing']} clips got other codes than they get alone"
    assert found["latent_error"] < NEAR, f"a batch moves a latent by {found['latent_error']:.2g}, over {NEAR:g}"
    return found


def first_audio(setting: Setting) -> dict[str, Any]:
    """From a request to its first chunk, in the server but without HTTP."""
    from gepard_train.serving import launch
    from gepard_train.serving.bodies import Speaking
    from gepard_train.serving.config import ServerConfig
    from gepard_train.serving.formats import Format
    from gepard_train.serving.refusals import Refusal
    from gepard_train.serving.stream import Chunk, Done, Mark
    from gepard_train.serving.voice_folder import DEFAULT, VoiceFolder
    from gepard_train.text.script import script

    checkpoint = workload(setting).checkpoint
    config = ServerConfig(checkpoint=str(checkpoint), trim_silence=False)
    service = launch.load_service(config, find_checkpoint(checkpoint), VoiceFolder())
    voice = _never_stop(service.synthesiser)
    if has_nanocodec := _archive(setting).is_file():
        voice.codec = NanoCodec(_archive(setting), str(voice.model.device))
    body = Speaking(voice=DEFAULT, max_frames=config.first_chunk_frames + 2)
    order = service.order(body, Format("raw", "pcm_s16le", fsq.SAMPLE_RATE), None)

    async def waited(text: str) -> float:
        started = time.perf_counter()
        stream, events = service.new_stream(order)
        service.scheduler.call(lambda: stream.extend([*script(text, order.reader), Mark.END]))
        arrivals = []
        while not isinstance(event := await events.get(), Done):
            if isinstance(event, Refusal):
                raise event
            if isinstance(event, Chunk):
                arrivals.append(time.perf_counter() - started)
        return arrivals[0]

    async def measured() -> float:
        await service.warm_up()
        return median([await waited(f"{_TEXT} w{number}") for number in range(5)])

    service.scheduler.start()
    try:
        return {"ms": 1_000 * asyncio.run(measured()), "codec": "nanocodec" if has_nanocodec else "builtin"}
    finally:
        service.scheduler.stop()
