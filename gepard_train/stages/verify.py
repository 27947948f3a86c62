"""`verify`: whether vLLM will serve a checkpoint correctly."""

import shlex
from pathlib import Path
from typing import Literal

from gepard_train import console
from gepard_train.errors import require, some
from gepard_train.export import omni, verify
from gepard_train.export.contents import Contents, find_contents
from gepard_train.model.enrolled_voice import is_voice_file, read_voice
from gepard_train.prompt import tagged
from gepard_train.settings import Settings
from gepard_train.stages.result import Result
from gepard_train.synthesis.reading import reader_for

_FRAMES = 48


class Config(Settings):
    checkpoint: str
    """A folder, a run, or a Hub name with an optional @revision."""
    voice: Path | None = None
    """A file from `enrol`, to check that it fits the checkpoint, and to say how to serve it."""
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


def _check_voice(path: Path, found: Contents) -> str:
    require(path.is_file(), f"voice={path} does not exist. Give a file that `enrol` wrote.")
    voice = read_voice(path)
    from gepard_train.model.loading import load_model

    voice.check_fits(load_model(found.source).decoder_fingerprint)
    merging = shlex.join(["gepard-train", "merge", f"checkpoint={found.source.name}", f"voice={path}"])
    return (
        f"The voice '{voice.name}' fits it, and `gepard-train serve` takes the file with either engine. vLLM-Omni "
        f"cannot take it, since it has only a checkpoint's default voice. To make it that, run: {merging}"
    )


def run(config: Config) -> Result:
    require(config.engine == "vllm" or not config.python, "python= is for engine=vllm. Add that, or leave it out.")
    require(
        not is_voice_file(Path(config.checkpoint).expanduser()),
        f"checkpoint={config.checkpoint} is an enrolled voice. Give it as voice=, and its model as checkpoint=.",
    )
    python = omni.find_python(config.python) if config.engine == "vllm" else None
    found = find_contents(config.checkpoint, with_weights=bool(python or config.voice))
    verify.check(found, found.source.name)
    lines = [f"{found.source.name} passes all {verify.RULE_COUNT} rules."]
    if not found.has_values:
        lines.append("The weights were not downloaded, so only their names, shapes and types were checked.")
    if config.voice:
        lines.append(_check_voice(config.voice, found))
    if python:
        lines.append(_compare_with_engine(python, found))
    return Result(None, "\n".join([*lines, *verify.cautions(found), "To serve it:", verify.serving_command(found)]))
