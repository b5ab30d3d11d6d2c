"""Checks JSON against an SDK's request types. It refuses unknown keys, and reads every iterable."""

import collections.abc
import types
import typing
from functools import cache

from typing_extensions import get_type_hints, is_typeddict

_fields = cache(lambda kind: get_type_hints(kind, include_extras=True))


def fits(value, kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, part) for part in parts)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, parts[0])
    if origin is typing.Literal:
        return value in parts
    if is_typeddict(kind):
        fields = _fields(kind)
        required = {name for name, part in fields.items() if typing.get_origin(part) is typing.Required}
        known = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return known and all(fits(part, fields[name]) for name, part in value.items())
    if origin is dict:
        return isinstance(value, dict) and all(fits(part, parts[1]) for part in value.values())
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return isinstance(value, list) and all(fits(part, parts[0]) for part in value)
    return isinstance(kind, type) and isinstance(value, kind)
