"""A command's `--help`, made from its config's types, defaults and docstrings."""

import textwrap
from typing import Any, Literal, get_args, get_origin

from gepard_train.commands import composing, keys
from gepard_train.settings import Settings, flattened


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def of_command(name: str, summary: str, kind: type[Settings]) -> str:
    composed = flattened(composing.defaults(name))
    rows = [("config=", "A YAML file of any of these keys. Typed keys win.")]
    if not keys.find(kind, "config_dir"):
        rows.append(("config_dir=", "A folder laid out like conf/, with your own defaults and model sizes."))
    if keys.find(kind, "model.layers"):
        rows.append(("model=gepard", f"The size, with settings to suit: {' or '.join(composing.model_choices())}."))
    for key, field in keys.leaves(kind):
        required = field.is_required() and key not in composed
        default = composed.get(key, None if field.is_required() else field.get_default(call_default_factory=True))
        description = field.description or ""
        if get_origin(first := keys.alternatives(field.annotation)[0]) is Literal:
            description += f" One of {', '.join(get_args(first))}."
        rows.append((f"{key}={_shown(default)}", description + " Required." * required))
    lines = [f"  {key:<38} " + textwrap.fill(text, 78).replace("\n", "\n" + " " * 41) for key, text in rows]
    return f"usage: gepard-train {name} key=value ...\n\n{summary}\n\n" + "\n".join(lines)
