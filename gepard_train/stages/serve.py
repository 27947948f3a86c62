"""`serve`: a checkpoint behind the OpenAI and Cartesia protocols."""

import importlib.util

from gepard_train.audio.codecs import check_available
from gepard_train.errors import Interrupted, missing_extra, require
from gepard_train.model.sources import find_checkpoint
from gepard_train.serving.address import bind
from gepard_train.serving.config import ServerConfig
from gepard_train.stages.result import Result

Config = ServerConfig
_MODULES = ("fastapi", "uvicorn", "websockets", "prometheus_client", "python_multipart")


def run(config: Config) -> Result:
    listener, url = bind(config)
    with listener:
        for module in (*_MODULES, "vllm") if config.engine == "vllm" else _MODULES:
            if importlib.util.find_spec(module) is None:
                raise missing_extra("vllm" if config.engine == "vllm" else "serve", f"{module} is not installed")
        from gepard_train.serving.voices import read_folder

        recordings = read_folder(config.voices) if config.voices else {}
        source = find_checkpoint(config.checkpoint)
        require(source.config.slots or not recordings, f"{source.name} was trained without cloning. Leave voices= out.")
        require(
            source.is_merged or config.engine == "torch",
            f"vLLM reads only merged checkpoints. Run `gepard-train merge checkpoint={config.checkpoint}` first.",
        )
        check_available(source.config.codec_id)
        from gepard_train.serving.launch import serve

        try:
            serve(config, source, recordings, listener, url)
        except KeyboardInterrupt:
            raise Interrupted("The server has stopped.") from None
    return Result(None)
