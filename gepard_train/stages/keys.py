"""Walking a config's typed keys, for parsing, suggestions and `--help`."""

import types
from collections.abc import Iterator
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from gepard_train.settings import Settings

ANY_NAME = "NAME"


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [member for argument in get_args(annotation) for member in alternatives(argument)]
    return [annotation]


def leaves(kind: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key. Where users name the entries of a table, the key has NAME in that place."""
    for name, field in kind.model_fields.items():
        inner, path = alternatives(field.annotation)[0], prefix + name
        if get_origin(inner) is dict:
            inner, path = get_args(inner)[1], f"{path}.{ANY_NAME}"
        if isinstance(inner, type) and issubclass(inner, Settings):
            yield from leaves(inner, f"{path}.")
        else:
            yield path, field


def find(kind: type[Settings], key: str) -> FieldInfo | None:
    parts = key.split(".")
    for path, field in leaves(kind):
        pattern = path.split(".")
        if len(pattern) == len(parts) and all(p in (ANY_NAME, part) for p, part in zip(pattern, parts, strict=True)):
            return field
    return None
