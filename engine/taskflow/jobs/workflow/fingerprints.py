"""Fingerprints of a step's arguments, which are alike in every process, and show when the step has changed one.

Only data has one. A client, a session or a file is made anew in each pass, and nothing of it is replayed.
Records hold these, so a change to their spelling would hold every waiting run.
"""

import dataclasses
import hashlib
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import NoneType, SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel, SecretBytes, SecretStr

from taskflow.jobs.broker import broker

_SCALARS = {str, int, float, bool, bytes, NoneType}
_CONTAINERS = (list, tuple, deque, dict, set, frozenset)
_PRINT_IN_FULL = (str, int, float, complex, Decimal, Fraction, date, time, timedelta, UUID, PurePath, range)
_HEAP_TYPE = 1 << 9
#: Each dict around a text doubles its backslashes. About 14 deep it has so many, and 30 deep it would fill the memory.
_MANY_ESCAPES = "\\" * 2**12


class _NoData(Exception):
    pass


def fingerprint(value: Any) -> str | None:
    try:
        text = _spelled(value, whole=False)
    except Exception:  # it is no data, holds itself, or has a property that raises
        return None
    if "Traceback (most recent call last)" in text:  # which shows a step's frames only in the pass that called it
        return None
    return _digest(text)


def fingerprints(named: Mapping[str, Any]) -> dict[str, str]:
    return {name: found for name, value in named.items() if (found := fingerprint(value))}


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _spelled(value: Any, *, whole: bool) -> str:
    """An object of any other class is data only as a `whole`: if all that it holds is."""
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)
    each_of = partial(_each_spelled, whole=whole)
    if issubclass(kind, Enum):
        return f"{kind.__name__}.{value.name}"
    if issubclass(kind, _PRINT_IN_FULL):
        return repr(str(value))
    if issubclass(kind, bytes | bytearray):
        return repr(bytes(value))
    if issubclass(kind, SecretStr | SecretBytes):
        return repr(value.get_secret_value())
    if issubclass(kind, dict):
        if kind.__module__ not in ("builtins", "collections") and not _is_the_apps(kind):  # such as an app's config
            raise _NoData
        text = f"{{{sorted(zip(each_of(value), each_of(value.values()), strict=True))}}}"
        return _digest(text) if _MANY_ESCAPES in text else text
    if issubclass(kind, set | frozenset):
        return f"{{{','.join(sorted(each_of(value)))}}}"
    if issubclass(kind, _CONTAINERS):
        return f"[{','.join(each_of(value))}]"
    if hasattr(kind, "_sa_class_manager"):  # a row, which may well have other contents by now
        return f"{kind.__name__}{value._sa_instance_state.identity}"
    if issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind):
        return _spelled(_fields(value), whole=False)
    if not is_an_object(value):
        raise _NoData
    return _spelled(attributes_of(value), whole=True)


def is_an_object(value: Any) -> bool:
    """Whether it is of one of the app's own classes, and has all its state in its attributes."""
    kind: type = type(value)
    return kind is SimpleNamespace or (
        _is_the_apps(kind) and not issubclass(kind, (*_CONTAINERS, *_PRINT_IN_FULL, Enum))
    )


def is_data(value: Any) -> bool:
    """Whether it says that it is, as a dataclass or a model does, and holds nothing else."""
    with suppress(Exception):
        says_so = isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))
        return says_so and bool(_spelled(_fields(value), whole=True))
    return False


@lru_cache(maxsize=1000)
def _is_the_apps(kind: type) -> bool:
    """A library's classes are left alone. So are rows, whose state is the database's."""
    if hasattr(kind, "_sa_class_manager") or not kind.__flags__ & _HEAP_TYPE:
        return False
    if issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind):
        return True
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package == "taskflow":
        return False
    has_a_job = any(
        str(getattr(each.fn, "__module__", "")).partition(".")[0] == package for each in broker.actors.values()
    )
    return has_a_job or "-packages" not in (getattr(sys.modules.get(package), "__file__", None) or "")


def attributes_of(value: Any) -> dict[str, Any]:
    """With its slots, and without what it only caches."""
    kind = type(value)
    slots = (name for each in kind.__mro__ for name, it in vars(each).items() if inspect.ismemberdescriptor(it))
    names = [*getattr(value, "__dict__", ()), *(each for each in slots if not each.startswith("__"))]
    own = (name for name in names if not isinstance(inspect.getattr_static(kind, name, None), cached_property))
    return {name: getattr(value, name) for name in own if hasattr(value, name)}


def _each_spelled(parts: Iterable[Any], *, whole: bool) -> list[str]:
    if _SCALARS.issuperset(map(type, parts)):
        return list(map(repr, parts))
    spelled = []
    for each in parts:
        try:
            spelled.append(_spelled(each, whole=whole))
        except _NoData:
            if whole:
                raise
            spelled.append("?")
    return spelled


def _fields(value: Any) -> dict[str, Any]:
    """Without those at their default, so that a deploy may add one."""
    declared: dict[str, tuple[Any, Any]]
    if isinstance(value, BaseModel):
        declared = {name: (each.default, each.default_factory) for name, each in type(value).model_fields.items()}
        declared |= dict.fromkeys(value.model_extra or (), (dataclasses.MISSING, None))
    else:
        declared = {each.name: (each.default, each.default_factory) for each in dataclasses.fields(value)}
    found = {name: getattr(value, name) for name in declared}
    return {name: each for name, each in found.items() if not _is_default(each, *declared[name])}


def _is_default(value: Any, default: Any, factory: Any) -> bool:
    if factory in _CONTAINERS:
        default = factory()
    return type(value) is type(default) and (value is default or (value == default) is True)


def is_a_value(value: Any) -> bool:
    """Whether it is immutable, and has no parts."""
    return type(value) in _SCALARS or issubclass(type(value), (*_PRINT_IN_FULL, Enum))
