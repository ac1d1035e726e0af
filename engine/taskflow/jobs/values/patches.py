"""Where a value that has been through JSON differs from the one that was given, and putting a part of it right."""

import dataclasses
import marshal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, time
from enum import Enum
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import is_typeddict

from taskflow.base.annotations import field_types
from taskflow.jobs.values.key_text import spelled
from taskflow.jobs.values.lossless import field_names, rebuilt, zone_name


class Difference(NamedTuple):
    path: tuple[str, ...]
    given: Any
    arrived: Any
    #: "class", "fields set", "value", "keys", "excluded" or "private".
    kind: str

    @property
    def harmless(self) -> bool:
        """It arrives equal, as the base class that its annotation names, or as a float in place of an int."""
        widened = isinstance(self.given, type(self.arrived)) or (type(self.given), type(self.arrived)) == (int, float)
        return self.kind == "class" and widened and not field_names(self.given) and _equal(self.given, self.arrived)

    def __str__(self) -> str:
        """It names fields, and no keys or members, which are part of the value."""
        where = ".".join([self.path[0], *filter(str.isidentifier, self.path[1:])])
        given, arrived = type(self.given).__name__, type(self.arrived).__name__
        return {
            "class": f"{given} would arrive as {arrived}. Name {given} in the annotation of {where}",
            "keys": f"{where} would arrive with other keys or members. JSON's keys are text",
            "excluded": f"{where} is excluded from its model's JSON",
            "private": f"{where} would lose its private attributes",
        }.get(self.kind, f"{where} would arrive changed. Validators and __post_init__ run again as it arrives")


def differences(given: Any, arrived: Any, path: tuple[str, ...] = ()) -> Iterator[Difference]:
    if _same_plain_data(given, arrived):
        return
    ours, theirs = _parts(given), _parts(arrived)
    if type(given) is not type(arrived):
        yield Difference(path, given, arrived, "class")
        if not (isinstance(given, list | tuple | dict) and ours.keys() == theirs.keys()):
            return
    if ours.keys() != theirs.keys():
        yield Difference(path, given, arrived, "keys" if isinstance(given, dict | set | frozenset) else "value")
        return
    if not ours and type(given) is type(arrived) and not _equal(given, arrived):
        yield Difference(path, given, arrived, "value")
    fields = type(given).model_fields if isinstance(given, BaseModel) else {}
    for name, part in ours.items():
        for each in differences(part, theirs[name], (*path, name)):
            yield each._replace(kind="excluded") if name in fields and fields[name].exclude else each
    if isinstance(given, BaseModel):
        if given.__pydantic_private__ != arrived.__pydantic_private__:
            yield Difference(path, given, arrived, "private")
        if given.model_fields_set != arrived.model_fields_set:
            yield Difference(path, given, arrived, "fields set")


def patched(value: Any, patches: Sequence[Sequence[Any]], patch: Callable[..., Any], depth: int = 0) -> Any:
    """Each of `patches` is a path, and then what `patch` takes after the part. One that leads nowhere is skipped."""
    inner: dict[str, list[Sequence[Any]]] = {}
    for each in patches:
        if len(each[0]) > depth:
            inner.setdefault(each[0][depth], []).append(each)
    if inner and (parts := _parts(value)):
        new = [patched(part, inner[name], patch, depth + 1) if name in inner else part for name, part in parts.items()]
        value = rebuilt(value, new)
    for path, *how in patches:
        value = patch(value, *how) if len(path) == depth else value
    return value


def classes_in(annotations: Iterable[Any]) -> dict[str, Any]:
    """By name, the classes that these mention at any depth. Nothing else is ever made from stored data."""
    found: dict[int, Any] = {}
    waiting = list(annotations)
    while waiting:
        if id(each := waiting.pop()) in found:
            continue
        found[id(each)] = each
        waiting += [get_origin(each), *get_args(each), getattr(each, "__value__", None)]
        if isinstance(each, Enum):
            waiting.append(type(each))
        elif isinstance(each, type) and issubclass(each, BaseModel):
            waiting += [field.annotation for field in each.model_fields.values()]
        elif dataclasses.is_dataclass(each) or is_typeddict(each) or hasattr(each, "_fields"):
            waiting += field_types(each if isinstance(each, type) else get_origin(each) or type(each)).values()
    return {class_name(each): each for each in found.values() if isinstance(each, type)}


def class_name(kind: type) -> str:
    """With no module, which is `__main__` only to some processes."""
    return kind.__qualname__


def _same_plain_data(given: Any, arrived: Any) -> bool:
    """A quick answer for most arguments: marshal tells 1 from 1.0, and takes only the built-in classes."""
    try:
        return type(given) is type(arrived) and marshal.dumps(given, 2) == marshal.dumps(arrived, 2)
    except ValueError:
        return False


def _parts(value: Any) -> dict[str, Any]:
    """In the order that `rebuilt` takes, under names that are the same in every process."""
    if isinstance(value, dict):
        named = [(spelled(key, strict=False), key, each) for key, each in value.items()]
        return {name: part for text, key, each in named for name, part in ((f"<{text}", key), (f">{text}", each))}
    if isinstance(value, set | frozenset):
        return {f"<{spelled(each, strict=False)}": each for each in value}
    if isinstance(value, list | tuple | deque):
        return {str(index): each for index, each in enumerate(value)}
    return {name: getattr(value, name) for name in field_names(value)}


def _equal(given: Any, arrived: Any) -> bool:
    """Python's equality overlooks a zone, and takes no NaN, and no time of a repeated hour, to equal its like."""
    if isinstance(given, datetime | time) and isinstance(arrived, datetime | time):
        return (given.isoformat(), zone_name(given.tzinfo)) == (arrived.isoformat(), zone_name(arrived.tzinfo))
    return bool(given == arrived or (given != given and arrived != arrived))
