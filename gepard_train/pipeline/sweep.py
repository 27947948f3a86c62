"""A sweep: one stage or recipe, run with each combination of some keys' values, and one table of the results."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.errors import GepardError, Interrupted, require
from gepard_train.pipeline.records import StageRecord
from gepard_train.pipeline.registry import Stage
from gepard_train.stages.result import Result

FORMAT_VERSION = 1
SWEEP_FILE = "sweep.json"
MOST_RUNS = 1_000
_LONGEST_NAME = 120


def _folder_names(choices: list[dict[str, str]]) -> list[str]:
    """They come from the values, so that a sweep with one more value finds its finished runs again."""
    names: list[str] = []
    for choice in choices:
        name = re.sub(r"[^\w.=+-]+", "-", "_".join(f"{key}={value}" for key, value in choice.items()))
        name = name[-_LONGEST_NAME:].strip(".") or "run"
        # Some file systems ignore case.
        is_taken = name.casefold() in map(str.casefold, names)
        names.append(f"{name}-{len(names) + 1}" if is_taken else name)
    return names


def _run_once(stage: Stage, config: Any) -> Result:
    """The other stages know their own finished work. These would refuse to overwrite it."""
    if stage.name not in ("speak", "merge", "loadtest"):
        return stage.run(config)
    record = StageRecord(config)
    if (finished := record.result()) and not record.changes():
        return finished
    result = stage.run(config)
    record.write(result)
    return result


def sweep(
    stage: Stage, swept: Mapping[str, Sequence[str]], out: Path, build: Callable[[dict[str, str]], Any]
) -> Result:
    """`build` makes the stage's config, given the keys of one run."""
    count = math.prod(map(len, swept.values()))
    require(count <= MOST_RUNS, f"That sweep has {count:,} runs, and the limit is {MOST_RUNS:,}. Give fewer values.")
    files.check_output_folder(out, "a sweep", (out / SWEEP_FILE).is_file())
    choices = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    # All are validated before the first one runs.
    folders = [out / name for name in _folder_names(choices)]
    suffix = {"speak": ".wav", "inspect": ".html", "loadtest": ".json"}.get(stage.name)
    outs = [folder / f"{stage.name}{suffix}" if suffix else folder for folder in folders]
    configs = [build(choice | {"out": str(own)}) for choice, own in zip(choices, outs, strict=True)]
    if stage.name == "speak" and configs[0].texts:  # It then writes a folder.
        configs = [config.model_copy(update={"out": folder}) for config, folder in zip(configs, folders, strict=True)]

    rows: list[dict[str, Any]] = []
    files.write_json(out / SWEEP_FILE, {"format_version": FORMAT_VERSION, "runs": rows})
    for number, (choice, folder, config) in enumerate(zip(choices, folders, configs, strict=True), 1):
        console.say(f"\nRun {number} of {count}: {' '.join(f'{key}={value}' for key, value in choice.items())}")
        try:
            result = _run_once(stage, config)
            console.result(result.summary)
            figures = {name: value for name, value in result.figures.items() if not isinstance(value, list)}
        except Interrupted:
            raise
        except GepardError as error:  # A rate that diverges is a finding, and must not cost the other runs.
            console.say(f"That run failed: {error}")
            figures = {"failed": True}
        rows.append(choice | figures | {"folder": str(folder)})
        files.write_json(out / SWEEP_FILE, {"format_version": FORMAT_VERSION, "runs": rows})

    if failed := sum("failed" in row for row in rows):
        console.result(console.table(rows))
        raise GepardError(f"{failed} of the {count} runs failed, for the reasons above. The same command resumes them.")
    return Result(out, console.table(rows), {"runs": rows})
