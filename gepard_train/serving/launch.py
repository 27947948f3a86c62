"""From a config to a running server."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable

import torch
import uvicorn
from threadpoolctl import threadpool_limits

from gepard_train import console
from gepard_train.devices import check_fast_enough, choose_device
from gepard_train.model.config import read_metadata, trained_languages
from gepard_train.model.loading import load_model
from gepard_train.model.sources import Source
from gepard_train.serving.app import create_app
from gepard_train.serving.config import ServerConfig
from gepard_train.serving.engine import Engine, TorchEngine
from gepard_train.serving.service import Service
from gepard_train.serving.voice_folder import VoiceFolder
from gepard_train.serving.voices import VoiceRegistry
from gepard_train.synthesis.api import Synthesiser, load

_SHUTDOWN_SECONDS = 10


def load_service(config: ServerConfig, source: Source, folder: VoiceFolder) -> Service:
    check_fast_enough(config.device, source.config.layer_parameters, "device=cpu")
    engine: Engine
    if config.engine == "vllm":
        from gepard_train.serving.on_vllm.engine import VllmEngine

        device = choose_device(config.device)
        model = load_model(source, widens=False)
        # Loading it has checked every tensor, which vLLM does not. From here on, only vLLM's copy is needed.
        del model.decoder.backbone
        engine = VllmEngine(source, config.max_streams, config.handles, config.engine_arguments())
        synthesiser = Synthesiser(model.to(device))
    else:
        synthesiser = load(source.folder, config.device)
        engine = TorchEngine(synthesiser)
    engine.check(config)
    voices = VoiceRegistry(synthesiser, config, folder)
    tags = trained_languages(source.config.language, read_metadata(source.folder))
    return Service(config, synthesiser, engine, voices, tags)


def http_server(service: Service) -> uvicorn.Server:
    config = service.config
    settings = uvicorn.Config(
        create_app(service),
        ws="websockets-sansio",
        ws_max_size=config.max_json_bytes,
        ws_per_message_deflate=False,  # Audio hardly compresses, and trying costs more than generating it.
        lifespan="off",
        log_level="warning",
        access_log=False,  # A WebSocket's address can hold the key.
        ssl_certfile=config.tls_certificate,
        ssl_keyfile=config.tls_key,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(settings)


async def run(service: Service, server: uvicorn.Server, listener: socket.socket, announce: Callable[[], None]) -> None:
    service.scheduler.start()
    try:
        await service.warm_up()
        listener.listen()
        announce()
        await server.serve([listener])
    finally:
        service.scheduler.stop()


def _is_not_a_cancellation(record: logging.LogRecord) -> bool:
    """A stream that outlasts the shutdown's grace is cancelled. uvicorn says so in a line, and again as a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def serve(config: ServerConfig, source: Source, folder: VoiceFolder, listener: socket.socket, url: str) -> None:
    def announce() -> None:
        # A full collection of what torch and transformers import would silence every stream for 0.2 s.
        gc.collect()
        gc.freeze()
        if config.max_voices:
            console.say(f"Uploaded voices are kept in {config.store_folder}.")
        console.result(f"Serving {source.name} at {url}")

    # By default the signal would skip all cleaning up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if config.threads:
        torch.set_num_threads(config.threads)
    service = load_service(config, source, folder)
    server = http_server(service)
    # uvicorn finishes its streams and raises the signal again. Exiting inside the event loop would leave a traceback.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    logging.getLogger("uvicorn.error").addFilter(_is_not_a_cancellation)
    try:
        with threadpool_limits(1, "blas"):  # For the built-in codec, whose matrices are small too.
            asyncio.run(run(service, server, listener, announce))
    finally:
        gc.unfreeze()
