"""`serve`: a checkpoint behind the OpenAI and Cartesia protocols."""

import importlib.util

from gepard_train.audio.codecs import check_available
from gepard_train.errors import Interrupted, missing_extra, require
from gepard_train.model.sources import find_checkpoint
from gepard_train.serving.config import ServerConfig, bind
from gepard_train.serving.voice_folder import VoiceFolder, read_folder
from gepard_train.stages.result import Result
from gepard_train.synthesis.reading import read_lexicon

Config = ServerConfig
_MODULES = ("fastapi", "uvicorn", "websockets", "prometheus_client", "python_multipart")


def run(config: Config) -> Result:
    listener, url = bind(config)
    with listener:
        read_lexicon(config.lexicon)
        folder = read_folder(config.voices) if config.voices else VoiceFolder()
        folder.check_engine(config.engine)
        for module in (*_MODULES, "vllm") if config.engine == "vllm" else _MODULES:
            if importlib.util.find_spec(module) is None:
                raise missing_extra("vllm" if config.engine == "vllm" else "serve", f"{module} is not installed")
        source = find_checkpoint(config.checkpoint)
        folder.check_suits(source)
        require(
            source.is_merged or config.engine == "torch",
            f"vLLM reads only merged checkpoints. Run `gepard-train merge checkpoint={config.checkpoint}` first.",
        )
        check_available(source.config.codec_id)
        from gepard_train.serving.launch import serve

        try:
            serve(config, source, folder, listener, url)
        except KeyboardInterrupt:
            raise Interrupted("The server has stopped.") from None
    return Result(None)
