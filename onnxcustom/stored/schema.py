"""Whether plain data from a file fits the schema that its reader counts on."""

from __future__ import annotations

from collections.abc import Mapping
from types import UnionType
from typing import Any, Union, get_args, get_origin


def conforms(value: Any, schema: Any) -> bool:
    """Tell whether a value fits a schema: a type annotation, or a dict of required keys."""
    if isinstance(schema, dict):
        is_complete = isinstance(value, dict) and value.keys() >= schema.keys()
        return is_complete and all(conforms(value[key], schema[key]) for key in schema)
    kind, inner = get_origin(schema) or schema, get_args(schema)
    if kind in (Union, UnionType):
        return any(conforms(value, option) for option in inner)
    if kind is not Any and not isinstance(value, int | float if kind is float else kind):
        return False
    if inner and isinstance(value, Mapping):
        return all(conforms(k, inner[0]) and conforms(v, inner[1]) for k, v in value.items())
    if inner and isinstance(value, list | tuple):
        schemas = [inner[0]] * len(value) if kind is list or inner[-1] is ... else inner
        return len(schemas) == len(value) and all(map(conforms, value, schemas))
    return True
