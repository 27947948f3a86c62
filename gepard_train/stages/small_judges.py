"""The judges that suit a CPU. They are the defaults of any job that starts from checkpoint=builtin."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gepard_train.errors import GepardError
from gepard_train.model.sources import BUILTIN, Source, find_checkpoint
from gepard_train.scoring.config import RESEMBLYZER
from gepard_train.settings import Config, with_defaults

# For the verdict.
RECOGNISER = "openai/whisper-base"
# For hearing many clips. It takes a quarter of Whisper's time, since Whisper pads every clip to 30 seconds. It also
# keeps the judge that chooses apart from the one that gives the verdict.
QUICK_RECOGNISER = "facebook/wav2vec2-base-960h"
# For choosing a step where the quick one gives the reward, so that the verdict's judge does neither.
THIRD_RECOGNISER = "openai/whisper-tiny"
# For writing transcripts, which need punctuation and few errors.
TRANSCRIBER = "openai/whisper-small"


def judges(key: str, recogniser: str) -> dict[str, str]:
    return {f"{key}.recogniser": recogniser, f"{key}.speaker": RESEMBLYZER}


def local_checkpoint(name: str | None) -> Source | None:
    """It downloads nothing, since the judges are checked before that."""
    if not name or not (name == BUILTIN or Path(name).expanduser().is_dir()):
        return None
    try:
        return find_checkpoint(name)
    except GepardError:  # The stage itself will say what is wrong with it.
        return None


def any_comes_from_builtin(names: Iterable[str | None]) -> bool:
    return any(source and source.comes_from_builtin for source in map(local_checkpoint, names))


def with_defaults_for(checkpoints: Iterable[str | None], config: Config, with_builtin: Mapping[str, Any]) -> Config:
    """If one of the checkpoints comes from builtin, the keys in `with_builtin` get those defaults."""
    return with_defaults(config, with_builtin) if any_comes_from_builtin(checkpoints) else config
