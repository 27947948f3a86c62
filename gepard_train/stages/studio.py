"""`studio`: the browser app."""

import importlib.util

from gepard_train.errors import Interrupted, missing_extra
from gepard_train.serving.config import bind
from gepard_train.stages.result import Result
from gepard_train.studio.config import StudioConfig

Config = StudioConfig


def run(config: Config) -> Result:
    config.check()
    for module in ("gradio", "psutil", "uvicorn"):
        if importlib.util.find_spec(module) is None:
            raise missing_extra("studio", f"{module} is not installed")
    listener, url = bind(config.address())
    with listener:
        from gepard_train.studio.server import serve

        try:
            serve(config, listener, url)
        except KeyboardInterrupt:
            raise Interrupted("The studio has stopped. Jobs that it started go on.") from None
    return Result(None)
