"""The base of every typed config. A key's docstring is what `--help` shows for it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Speed = Annotated[float, Field(ge=0.5, le=2)]
LANGUAGE_TAG = r"^[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,8})?$"
# Whether to write numbers and the like in words, or the language to do that in.
Normalise = Annotated[bool | Annotated[str, Field(pattern=LANGUAGE_TAG)], Field(union_mode="left_to_right")]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
# Keys that say where, how fast or how visibly a job runs. Changing one never redoes a result, and never refuses one.
CHANGE_NO_RESULT = {
    *("out", "overwrite", "shrink", "device", "workers", "shards", "fail_on_regression", "listen.device", "callbacks"),
    *("dry_run", "decides", "ray"),
    *(f"trainer.{key}" for key in ("accelerator", "devices", "shard_size", "frame_budget", "activation_checkpointing")),
    *(f"trainer.{key}" for key in ("compile", "save_every", "keep", "previews", "log_every", "wandb", "tensorboard")),
}


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def _sections(self, prefix: str) -> Iterator[tuple["Settings", str]]:
        """Those that are switched on, each with the start of its keys."""
        for name, value in self:
            if isinstance(value, Settings) and dict(value).get("enabled", True):
                yield value, f"{prefix}{name}."

    # A job gets ready in these three steps, and a recipe takes all its stages through each before the first one runs.

    def check_offline(self, prefix: str = "") -> None:
        """Finds a missing extra or a bad file, without the network."""
        for section, inner in self._sections(prefix):
            section.check_offline(inner)

    def look_up(self, prefix: str = "") -> None:
        """Finds a wrong name of a judge, and downloads no weights."""
        for section, inner in self._sections(prefix):
            section.look_up(inner)

    def fetch(self, prefix: str = "") -> None:
        """Downloads what the job will need, so that it does not fail at that after hours of training."""
        for section, inner in self._sections(prefix):
            section.fetch(inner)


Config = TypeVar("Config", bound=Settings)


def is_given(config: Settings, key: str) -> bool:
    """Whether the dotted key was set by the user or a config file, as opposed to having its class's default."""
    name, _, rest = key.partition(".")
    return name in config.model_fields_set and (not rest or is_given(getattr(config, name), rest))


def _with_value(config: Config, key: str, value: Any) -> Config:
    name, _, rest = key.partition(".")
    return config.model_copy(update={name: _with_value(getattr(config, name), rest, value) if rest else value})


def with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """For defaults that follow other keys: sets each of these dotted keys that was not given."""
    for key, value in defaults.items():
        if not is_given(config, key):
            config = _with_value(config, key, value)
    return config


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def overlaid(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: overlaid(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Keys that only one side has are passed over, so that a release may add settings."""
    old, new = flattened(before), flattened(now)
    return [f"{key} was {old[key]} and is now {new[key]}" for key in new if key in old and old[key] != new[key]]
