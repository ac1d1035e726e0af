"""Fingerprints of a step's arguments, which are alike in every process, and show when the step has changed one.

Only data has one. A client, a session or a file is made anew in each pass, and nothing of it is replayed.
Records hold these, so a change to their spelling would hold every waiting run.
"""

import dataclasses
import hashlib
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from pathlib import PurePath
from types import CellType, CodeType, FrameType, ModuleType, NoneType
from typing import Any
from uuid import UUID

from pydantic import BaseModel, SecretBytes, SecretStr

from taskflow.jobs.values import callee_of

_SCALARS = {str, int, float, bool, bytes, NoneType}
_CONTAINERS = (list, tuple, deque, dict, set, frozenset)
_PRINT_IN_FULL = (str, int, float, complex, Decimal, Fraction, date, time, timedelta, UUID, PurePath, range)


class _NoData(Exception):
    pass


class _Plain:
    pass


def fingerprint(value: Any) -> str | None:
    try:
        text = _spelled(value, whole=False)
    except Exception:  # it is no data, holds itself, or has a property that raises
        return None
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def fingerprints(named: Mapping[str, Any]) -> dict[str, str]:
    return {name: found for name, value in named.items() if (found := fingerprint(value))}


class Arguments:
    """All that the workflow hands to a step's function: arguments, a method's object, and the variables it closes over.

    What the job's function found outside itself, such as a global, outlasts the pass, and is left out.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType,
        job: Any,
        supplied: int = 0,
    ) -> None:
        """The engine has `supplied` arguments of its own to put first."""
        self.args, self.kwargs, callee = args, kwargs, callee_of(function)
        args = (_Plain,) * supplied + args
        while isinstance(function, partial):
            args, kwargs, function = (*function.args, *args), function.keywords | kwargs, function.func
        self.callee = _name_of(callee)
        self.given = _by_name(function, callee, args) | kwargs
        self._cells = _own_cells(callee, caller.f_code, job)
        self._own = self.given
        if (owner := getattr(function, "__self__", None)) is not None and _is_local_data(owner, caller):
            self._own = self._own | {"self": owner}
        if "<" in self.callee:  # as in `lambda item=item: …`
            self._own = _defaults(callee) | self._own
        if not _SCALARS.issuperset(map(type, self._own.values())):
            outside = set(map(id, _outside(caller, job)))
            self._own = {name: each for name, each in self._own.items() if id(each) not in outside or _is_scalar(each)}

    def values(self) -> dict[str, Any]:
        return _contents(self._cells) | self._own if self._cells else self._own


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
        return f"{{{sorted(zip(each_of(value), each_of(value.values()), strict=True))}}}"
    if issubclass(kind, set | frozenset):
        return f"{{{','.join(sorted(each_of(value)))}}}"
    if issubclass(kind, _CONTAINERS):
        return f"[{','.join(each_of(value))}]"
    if hasattr(kind, "_sa_class_manager"):  # a row, which may well have other contents by now
        return f"{kind.__name__}{value._sa_instance_state.identity}"
    if issubclass(kind, BaseModel) or _is_record(value):
        return _spelled(_fields(value), whole=False)
    if inspect.isroutine(value) or issubclass(kind, type | ModuleType) or not hasattr(value, "__dict__"):
        raise _NoData
    if kind.__basicsize__ > _Plain.__basicsize__ or not vars(value):  # its state is somewhere else
        raise _NoData
    return _spelled(vars(value), whole=True)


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


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or issubclass(type(value), (*_PRINT_IN_FULL, Enum))


def _name_of(callee: Any) -> str:
    name = f"{getattr(callee, '__module__', None)}:{getattr(callee, '__qualname__', type(callee).__name__)}"
    if name.endswith("<lambda>"):  # they all have that name
        code = callee.__code__
        name += f" {fingerprint([code.co_names, code.co_freevars, code.co_consts])}"
    return name


def _by_name(function: Any, callee: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """So that it is the same argument whether it is given by place or by name."""
    code = getattr(callee.__init__ if inspect.isclass(callee) else callee, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    if code and (inspect.ismethod(function) or code.co_name in ("__init__", "__call__")):
        names = names[1:]
    return {names[place] if place < len(names) else f"number {place + 1}": each for place, each in enumerate(args)}


def _defaults(callee: Any) -> dict[str, Any]:
    if not (defaults := getattr(callee, "__defaults__", None)):
        return {}
    return dict(zip(reversed(callee.__code__.co_varnames[: callee.__code__.co_argcount]), defaults[::-1], strict=False))


def _own_cells(callee: Any, caller: CodeType, job: Any) -> dict[str, CellType]:
    if not (cells := _cells_of(callee)):
        return {}
    own = set(caller.co_cellvars)
    if caller.co_qualname.startswith(f"{getattr(job, '__qualname__', '')}."):
        own |= set(caller.co_freevars) - _cells_of(job).keys()
    return {name: cell for name, cell in cells.items() if name in own}


def _cells_of(function: Any) -> dict[str, CellType]:
    closure = getattr(function, "__closure__", None)
    return dict(zip(function.__code__.co_freevars, closure, strict=True)) if closure else {}


def _contents(cells: Mapping[str, CellType]) -> dict[str, Any]:
    found = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return found


def _outside(caller: FrameType, job: Any) -> list[Any]:
    return [*map(caller.f_globals.get, caller.f_code.co_names), *_contents(_cells_of(job)).values()]


def _is_local_data(owner: Any, caller: FrameType) -> bool:
    """A method's object is more often a service than data, so it counts only if it plainly is data."""
    is_data = issubclass(type(owner), (*_CONTAINERS, BaseModel)) or _is_record(owner)
    return is_data and any(each is owner for each in caller.f_locals.values())
