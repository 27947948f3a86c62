"""`loadtest`: a speech server's latency and throughput."""

import asyncio
from typing import Any

from gepard_train import console, files
from gepard_train.errors import Interrupted, require
from gepard_train.serving.config import json_key
from gepard_train.serving.loadtest import HEADING, LoadConfig, table_rows
from gepard_train.stages.result import Result
from gepard_train.synthesis.inputs import read_texts

Config = LoadConfig


def run(config: Config) -> Result:
    if config.out:
        files.check_output_file(config.out, config.overwrite)
    extra = json_key("body", config.body, '{"seed": 1}')
    require(
        not {"response_format", "input"} & extra.keys(),
        "body= cannot set the format or the text. Use format= or texts=.",
    )
    from gepard_train.serving.loadtest import TEXTS, measure

    texts = read_texts(config.texts, "texts", config.encoding) if config.texts else TEXTS
    levels: list[dict[str, Any]] = []

    async def report() -> None:
        async for load, figures in measure(config, texts, extra):
            console.result(f"{HEADING}\n" * (not levels) + table_rows(load, figures))
            levels.append({"load": load, **figures})
            if config.out:
                settings = config.model_dump(mode="json", exclude={"api_key", "out", "overwrite"})
                files.write_json(config.out, {"format_version": 1, "settings": settings, "levels": levels})

    try:
        asyncio.run(report())
    except KeyboardInterrupt:
        raise Interrupted("The load test was stopped. The levels that ended are reported above.") from None
    return Result(config.out, figures={"levels": levels})
