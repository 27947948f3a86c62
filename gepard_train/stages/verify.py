"""`verify`: whether vLLM will serve a checkpoint correctly."""

from typing import Literal

from gepard_train import console
from gepard_train.errors import require, some
from gepard_train.export import omni, verify
from gepard_train.export.contents import Contents, find_contents
from gepard_train.prompt import tagged
from gepard_train.settings import Settings
from gepard_train.stages.result import Result
from gepard_train.synthesis.reading import reader_for

_FRAMES = 48


class Config(Settings):
    checkpoint: str
    """A folder, a run, or a Hub name with an optional @revision."""
    engine: Literal["none", "vllm"] = "none"
    """vllm also runs the checkpoint in vLLM-Omni, and compares its frames with ours. That takes a minute or more."""
    python: str | None = None
    """The Python that has vllm-omni. Unset: GEPARD_VLLM_PYTHON, this one, or .venv-vllm's."""


def _compare_with_engine(python: str, found: Contents) -> str:
    from gepard_train.export.agreement import TEXTS, count_equal
    from gepard_train.model.loading import load_model

    console.say("The rules hold. Starting vLLM-Omni.")
    tag = found.source.config.language
    spoken = map(reader_for(found.source.config).spoken, TEXTS)
    result = omni.speak(python, found, [tagged(text, tag) for text in spoken], _FRAMES, "float32")
    require(not result["unloaded"], f"[engine] vLLM-Omni left {some(result['unloaded'])} unloaded. Do not serve it.")
    equal = count_equal(load_model(found.source), TEXTS, result["spoken"], _FRAMES)
    frames, stops = sum(len(one["codes"]) for one in result["spoken"]), sum(one["stopped"] for one in result["spoken"])
    return (
        f"vLLM-Omni {result['version']} loaded all {result['parameters']:,} of its parameters. Its greedy fp32 frames "
        f"equal ours for {equal} of {len(TEXTS)} texts{'' if equal == len(TEXTS) else ', and the rest but for ties'} "
        f"({frames} frames, {stops} stops, {result['largest_batch']} requests at a time)."
    )


def run(config: Config) -> Result:
    require(config.engine == "vllm" or not config.python, "python= is for engine=vllm. Add that, or leave it out.")
    python = omni.find_python(config.python) if config.engine == "vllm" else None
    found = find_contents(config.checkpoint, with_weights=bool(python))
    verify.check(found, found.source.name)
    lines = [f"{found.source.name} passes all {verify.RULE_COUNT} rules."]
    if not found.has_values:
        lines.append("The weights were not downloaded, so only their names, shapes and types were checked.")
    if python:
        lines.append(_compare_with_engine(python, found))
    return Result(None, "\n".join([*lines, *verify.cautions(found), "To serve it:", verify.serving_command(found)]))
