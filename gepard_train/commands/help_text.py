"""`--help`, made from a config's types, defaults and docstrings, and `--cfg`."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from gepard_train.pipeline import composing
from gepard_train.pipeline.recipes import Recipe, planned_stages, read_recipe
from gepard_train.pipeline.registry import COMMANDS, Stage
from gepard_train.settings import Settings, flattened

_FEW_KEYS = 30
# Of a command with more keys than that, --help shows those of these that it has.
_USUAL = (
    *("checkpoint", "baseline", "source", "corpus", "prompts", "texts", "voices", "voice", "out", "method", "rounds"),
    *("speaker", "language", "codec", "codec_of", "transcriber", "check.enabled", "validation_share", "limit", "terms"),
    *("trainer.steps", "trainer.learning_rate", "trainer.batch_size", "trainer.devices", "lora.rank", "distil.enabled"),
    *("judges.language", "judges.recogniser", "listen.judges.language", "rewards", "host", "port", "engine", "api_key"),
    *("dry_run", "overwrite"),
)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _of_command(name: str, summary: str, kind: type[Settings], shows_all: bool) -> str:
    composed = flattened(composing.defaults(name))
    rows = [("config=", "A YAML file of any of these keys. Typed keys win.")]
    if not composing.find(kind, "config_dir"):
        rows.append(("config_dir=", "A folder laid out like conf/, with your own defaults and model sizes."))
    if composing.find(kind, "model.layers"):
        rows.append(("model=gepard", f"The size, with settings to suit: {' or '.join(composing.choices('model'))}."))
    if composing.has_preset(name):
        listed = " or ".join(composing.choices("preset"))
        rows.append(
            ("preset=", f"Whose defaults to take: {listed}. Unset: the checkpoint's. Those shown are gepard's.")
        )
    everything = dict(composing.leaves(kind))
    usual = (
        everything
        if shows_all or len(everything) <= _FEW_KEYS
        else {key: everything[key] for key in _USUAL if key in everything}
    )
    for key, field in usual.items():
        required = field.is_required() and key not in composed
        default = composed.get(key, None if field.is_required() else field.get_default(call_default_factory=True))
        description = field.description or ""
        if get_origin(first := composing.alternatives(field.annotation)[0]) is Literal:
            description += f" One of {', '.join(get_args(first))}."
        rows.append((f"{key}={_shown(default)}", description + " Required." * required))
    if len(usual) < len(everything):
        rows.append(("--help all", f"Lists the other {len(everything) - len(usual)} keys too."))
    lines = [f"  {key:<38} " + textwrap.fill(text, 78).replace("\n", "\n" + " " * 41) for key, text in rows]
    return f"usage: gepard-train {name} key=value ...\n\n{summary}\n\n" + "\n".join(lines)


def _of_recipe(name: str, recipe: Recipe) -> str:
    comments = recipe.comments()
    inputs = [
        f"  {f'{key}={_shown(default)}':<38} {comments.get(key, '')}{' Required.' * (default == '')}".rstrip()
        for key, default in recipe.inputs.items()
    ]
    stages = [f"  {stage:<38} {keys['command']}" for stage, keys in recipe.stages.items()]
    return "\n".join(
        [
            f"usage: gepard-train run recipe={name} key=value ...\n",
            f"{recipe.description()}\n\nInputs:",
            *inputs,
            "\nStages, and their commands:",
            *stages,
            "\nSTAGE.KEY=VALUE sets a key of a stage. stop_after=STAGE, skip=STAGE and redo=STAGE choose what runs.",
        ]
    )


def of_stage(stage: Stage, arguments: Sequence[str]) -> str:
    typed = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    if stage.name == "run" and "recipe" in typed:
        config_dir = Path(typed["config_dir"]).expanduser() if "config_dir" in typed else None
        return _of_recipe(typed["recipe"], read_recipe(typed["recipe"], config_dir))
    return _of_command(stage.name, COMMANDS[stage.name], stage.config_class, "all" in arguments)


def resolved(stage: Stage, config: Any) -> str:
    """As YAML that `config=` takes. For a recipe, the config of each of its stages."""
    if stage.name == "run":
        planned = planned_stages(config.recipe, flattened(config.model_extra or {}), config.config_dir)
        tree = {one.name: one.config.model_dump(mode="json") for one in planned}
    else:
        tree = config.model_dump(mode="json")
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
