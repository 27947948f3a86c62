"""The commands that the README and the docs show."""

import re
import shlex
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import COMMAND, ROOT, WORDS, succeed, vowel, write_audio
from servers import served_by_the_command

from gepard_train.commands import multirun
from gepard_train.pipeline import composing
from gepard_train.pipeline.recipes import planned_stages
from gepard_train.pipeline.registry import find_stage

SHORTENED = [
    "corpus.check.enabled=false",  # The recordings are vowels, and do not say their texts.
    "skip=doctor",  # Nor does the model say any.
    "corpus.workers=1", "finetune.trainer.steps=2", "finetune.trainer.previews=0", "eval.limit=1", "eval.repeats=1",
    "finetune.listen.limit=1", "finetune.distil.steps=2", "enrol.trainer.steps=2", "enrol.listen.limit=1",
    "eval.general=none", "eval.edges=none", "eval.short=none", "eval.sampling.max_frames=12",
    "eval.judges.recogniser=openai/whisper-tiny", "eval.judges.speaker=resemblyzer", "eval.judges.quality=false",
]  # fmt: skip


def documented_commands():
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        for block in re.findall(r"```sh\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                if line.startswith("gepard-train "):
                    yield path.name, shlex.split(line, comments=True)[1:]


def test_every_documented_command_has_valid_keys():
    commands = list(documented_commands())
    for _, (name, *arguments) in commands:
        if "--multirun" in arguments:
            arguments, swept = multirun.split(find_stage(name), [one for one in arguments if one != "--multirun"])
            assert swept
            arguments += [f"{key}={values[-1]}" for key, values in swept.items()]
        arguments = [one for one in arguments if one not in ("--cfg", "--help")]
        config = composing.from_arguments(name, find_stage(name).config_class, arguments)
        assert name != "run" or planned_stages(config.recipe, config.model_extra)
    assert len(commands) > 15


@pytest.mark.full
def test_the_readme_leads_from_recordings_to_a_served_voice(pretrained):
    rng = np.random.default_rng(0)
    for number in range(24):
        write_audio(Path(f"my-recordings/{number}.wav"), vowel(number, 0.5 + number / 40))
        Path(f"my-recordings/{number}.txt").write_text(" ".join(rng.choice(WORDS, 3)))
    _, run, speak, (name, *keys) = (words for page, words in documented_commands() if page == "README.md")
    succeed(*COMMAND, *run, f"checkpoint={pretrained / 'final'}", *SHORTENED)
    succeed(*COMMAND, *speak)
    assert soundfile.info("got-it.wav").frames >= 1_024 and name == "serve"
    with served_by_the_command(**dict(key.split("=") for key in keys)) as server, closing(server):
        assert server.speak("Got it.", trim_silence=False).raise_for_status().content
