"""All that a workflow hands to a step's function: arguments, a method's object, and the variables it closes over.

What the job's function found outside itself, such as a global, outlasts the pass, and is left out.

Among it are the app's own objects, such as a cart, a client or a workflow's `self`. Nothing shows whether one is
state, whose changes a later pass needs, or a service that keeps a token or a count. So what a step assigns to its
attributes is recorded, and a later pass assigns that again, to an object that lacks it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from taskflow.jobs.values.ordered_sets import in_stored_order
from taskflow.jobs.values.pickling import pickled, signed, unpickled, verified
from taskflow.jobs.values.returned import callee_of
from taskflow.jobs.workflow.fingerprints import (
    attributes_of,
    fingerprint,
    fingerprints,
    is_a_value,
    is_an_object,
    is_data,
)
from taskflow.jobs.workflow.origins import Changes

#: How many of a variable's attributes or items are searched for a method's object.
MAX_PARTS = 100


class Arguments:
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
        args = (object(),) * supplied + args
        while isinstance(function, partial):
            args, kwargs, function = (*function.args, *args), function.keywords | kwargs, function.func
        self.callee = _name_of(callee)
        self._own = self.given = _by_name(function, callee, args) | kwargs
        self._cells: dict[str, CellType] = {}
        self.objects: dict[str, Any] = {}
        owner = getattr(function, "__self__", function if is_an_object(function) else None)
        #: False for a plain function of plain values, which spares most steps the rest.
        self.may_change = "<" in self.callee or owner is not None or not all(map(is_a_value, self._own.values()))
        if not self.may_change:
            return
        frames = list(_frames_of_the_job(caller))
        outside = {id(each) for each in _outside(frames, job) if not is_a_value(each)}
        if "<" in self.callee:
            _add_own_cells(self._cells, callee, frames, job)
            self._own = _defaults(callee) | self._own  # as in `lambda item=item: …`
        if owner is not None and (name := "self" if is_an_object(owner) else _variable_of(owner, frames, outside)):
            self._own = self._own | {name: owner}
        self._own = {name: each for name, each in self._own.items() if id(each) not in outside}
        self.objects = {name: each for name, each in self._all().items() if is_an_object(each)}

    def values(self) -> dict[str, Any]:
        """All but the `objects`."""
        found = self._all()
        if not self.objects:
            return found
        return {name: each for name, each in found.items() if each is not self.objects.get(name, self)}

    def data(self) -> dict[str, Any]:
        """What must be the same in every pass: the values, and the objects that are plainly data."""
        if not self.may_change:
            return self.given
        return self.values() | {name: each for name, each in self.objects.items() if is_data(each)}

    def state(self) -> dict[str, str]:
        """The fingerprint of each of its objects' attributes that is data."""
        return fingerprints(self._attributes()) if self.objects else {}

    def changes_since(self, before: Mapping[str, str]) -> Changes:
        now = self._attributes()
        changed = [path for path, found in fingerprints(now).items() if before.get(path) != found]
        changes: Changes = {path: (before.get(path), signed(pickled(now[path]))) for path in changed}
        return changes | {path: (before[path], None) for path in before.keys() - now.keys()}

    def make_again(self, changes: Changes) -> None:
        """An attribute that is not as it was before the step belongs to a shared object, which has gone on since."""
        now = self._attributes()
        for path, (before, stored) in changes.items():
            name, _, attribute = path.partition(".")
            if name not in self.objects or (fingerprint(now[path]) if path in now else None) != before:
                continue
            if stored is None:
                object.__delattr__(self.objects[name], attribute)
            else:
                _assign(self.objects[name], attribute, now.get(path), in_stored_order(unpickled(verified(stored))))

    def _attributes(self) -> dict[str, Any]:
        return {f"{name}.{key}": each for name, it in self.objects.items() for key, each in attributes_of(it).items()}

    def _all(self) -> dict[str, Any]:
        return _contents(self._cells) | self._own if self._cells else self._own


def _assign(owner: Any, attribute: str, old: Any, new: Any) -> None:
    """A container is filled anew, since other variables may name it too."""
    if isinstance(old, list) and isinstance(new, list):
        old[:] = new
    elif isinstance(old, dict) and isinstance(new, dict):
        old.clear()
        old.update(new)
    else:
        object.__setattr__(owner, attribute, new)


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
    if code and (isinstance(function, MethodType) or code.co_name in ("__init__", "__call__")):
        names = names[1:]
    return {names[place] if place < len(names) else f"number {place + 1}": each for place, each in enumerate(args)}


def _defaults(callee: Any) -> dict[str, Any]:
    if not (defaults := getattr(callee, "__defaults__", None)):
        return {}
    return dict(zip(reversed(callee.__code__.co_varnames[: callee.__code__.co_argcount]), defaults[::-1], strict=False))


def _frames_of_the_job(frame: FrameType | None) -> Iterator[FrameType]:
    """A step may be named in a helper, so up to the engine, or to the start of a task."""
    while frame and not frame.f_globals.get("__name__", "").startswith(("taskflow.", "asyncio.")):
        yield frame
        frame = frame.f_back


def _outside(frames: list[FrameType], job: Any) -> Iterator[Any]:
    yield from _contents(_cells_of(job)).values()
    for frame in frames:
        code = frame.f_code
        yield from map(frame.f_globals.get, code.co_names)
        yield from map(frame.f_locals.get, set(code.co_freevars) - _own_variables(code, frames, job))


def _own_variables(code: CodeType, frames: list[FrameType], job: Any) -> set[str]:
    """Of those that it closes over, the ones that the job, or a function that it is running, has made."""
    makers = (each.f_code for each in frames if code.co_qualname.startswith(f"{each.f_code.co_qualname}."))
    own = {name for each in makers for name in each.co_cellvars}
    if code.co_qualname.startswith(f"{getattr(job, '__qualname__', '')}."):
        own |= set(code.co_freevars) - _cells_of(job).keys()
    return own


def _add_own_cells(
    found: dict[str, CellType], function: Any, frames: list[FrameType], job: Any, depth: int = 3
) -> None:
    """The functions that it closes over are followed, as a decorator's is."""
    if not (depth and (cells := _cells_of(function))):
        return
    own = _own_variables(function.__code__, frames, job)
    found |= {name: cell for name, cell in cells.items() if name in own and name not in found}
    for each in _contents(cells).values():
        if type(each) is FunctionType:
            _add_own_cells(found, each, frames, job, depth - 1)


def _variable_of(owner: Any, frames: list[FrameType], outside: set[int]) -> str | None:
    """The workflow's own variable that is this container, or holds it. Any other may well be shared."""
    for frame in frames:
        for name, value in frame.f_locals.items():
            if id(value) not in outside and any(each is owner for each in _with_its_parts(value)):
                return name
    return None


def _with_its_parts(value: Any) -> Iterator[Any]:
    yield value
    with suppress(AttributeError, RuntimeError):  # it has none, or another thread changes them
        if not issubclass(type(value), ModuleType | type):
            if type(value) in (list, tuple):
                yield from value[:MAX_PARTS]
            parts = value if type(value) is dict else object.__getattribute__(value, "__dict__")
            yield from islice(parts.values(), MAX_PARTS)


def _cells_of(function: Any) -> dict[str, CellType]:
    closure = getattr(function, "__closure__", None)
    return dict(zip(function.__code__.co_freevars, closure, strict=True)) if closure else {}


def _contents(cells: Mapping[str, CellType]) -> dict[str, Any]:
    found = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return found
