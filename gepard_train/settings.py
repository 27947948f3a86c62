"""The base of every typed config. A key's docstring is what `--help` shows for it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Precision = Literal["auto", "bf16", "fp32"]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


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
