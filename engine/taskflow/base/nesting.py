"""How deep a value may be nested. All that stores, spells or masks one recurses, so this is asked first."""

import dataclasses
from collections import UserList, deque
from collections.abc import Collection, Iterable, Mapping, Set
from types import NoneType, SimpleNamespace
from typing import Any

from pydantic import BaseModel, Secret

MAX_DEPTH = 100
#: More than fit in a megabyte of JSON.
MAX_VALUES = 1_000_000
TOO_DEEP = f"is nested over {MAX_DEPTH} deep"
_FLAT = frozenset({str, int, float, bool, bytes, NoneType})


def nesting_problem(values: Iterable[Any]) -> str | None:
    """It completes a sentence about one of the values.

    A part that is shared is read once in each level, and counted as often as it would be written.
    """
    level, written = [(each, 1) for each in values if type(each) not in _FLAT], 0
    if not level:
        return None
    for depth in range(MAX_DEPTH + 1):
        below: dict[int, tuple[Any, int]] = {}
        for value, times in level:
            if (parts := _parts(value)) is None:
                continue
            if depth == MAX_DEPTH:
                return f"{TOO_DEEP}, or contains itself"
            if (written := written + times * len(parts)) > MAX_VALUES:
                return f"holds over {MAX_VALUES:,} values, or contains itself"
            for part in () if _FLAT.issuperset(map(type, parts)) else parts:
                if type(part) not in _FLAT:
                    seen = below.get(id(part))
                    below[id(part)] = (part, times + seen[1] if seen else times)
        if not (level := list(below.values())):
            break
    return None


def _parts(value: Any) -> Collection[Any] | None:
    if type(value) is dict and _FLAT.issuperset(map(type, value)):  # the usual one, for which the rest is slow
        return value.values()
    if isinstance(value, list | tuple | deque | UserList | Set):
        return value
    if isinstance(value, Mapping):
        return [*value.values(), *(key for key in value if type(key) not in _FLAT)]
    if isinstance(value, BaseModel):
        return [*vars(value).values(), *(value.model_extra or {}).values()]
    if isinstance(value, SimpleNamespace):
        return list(vars(value).values())
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value) if each.compare]
    return [value.get_secret_value()] if isinstance(value, Secret) else None
