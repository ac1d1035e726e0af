"""A step's exception, kept so that every pass catches the same class with the same values."""

import importlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NoReturn

from pydantic import ValidationError

from taskflow.base.context_vars import Bound
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.values.ordered_sets import in_stored_order
from taskflow.jobs.values.pickling import named_in_pickles, pickled, signed, unpickled, verified

MAX_TEXT = 10_000
MAX_NESTING = 10
#: Told what is being used, by an `Unkept`. It raises.
OnUse = Callable[[str], None]
_on_use: ContextVar[OnUse] = ContextVar("on_use", default=lambda _what: None)


def dump_exception(error: BaseException) -> str:
    return signed(pickled(error, partial(_reduce, ())))


def load_exception(stored: str, on_use: OnUse) -> BaseException:
    if stored.startswith("["):
        return _from_json(*json.loads(stored))
    with Bound(_on_use, on_use):
        error: BaseException = unpickled(verified(stored))
    return error


def with_tracebacks_of(original: BaseException | None, restored: BaseException) -> BaseException:
    if original is not None:
        restored.__traceback__ = original.__traceback__
        for pair in ((original.__cause__, restored.__cause__), (original.__context__, restored.__context__)):
            if pair[1] is not None:
                with_tracebacks_of(pair[0], pair[1])
        for each in zip(_members_of(original), _members_of(restored), strict=False):
            with_tracebacks_of(*each)
    return restored


def leading_to(error: BaseException) -> list[BaseException]:
    earlier = error.__context__ if error.__cause__ is None else error.__cause__
    return [*_members_of(error), *([] if earlier is None else [earlier])]


@named_in_pickles
class Unkept:
    """Stands for a value that could not be kept, such as a socket. It prints as that did, and any other use stops."""

    __slots__ = ("_unkept",)

    def __init__(self, what: str, text: str, spelling: str) -> None:
        object.__setattr__(self, "_unkept", (what, text, spelling, _on_use.get()))

    def __str__(self) -> str:
        return str(_state(self)[1])

    def __repr__(self) -> str:
        return str(_state(self)[2])

    def __dir__(self) -> list[str]:
        return []

    def __getattribute__(self, name: str) -> Any:
        # Libraries probe for special names, as `traceback` does for `__notes__`.
        return object.__getattribute__(self, name) if name.startswith("__") and name != "__class__" else _use(self)


def _state(unkept: Unkept) -> Any:
    return object.__getattribute__(unkept, "_unkept")


def _use(unkept: Unkept, *_: Any, **__: Any) -> NoReturn:
    what, _text, _spelling, on_use = _state(unkept)
    on_use(what)
    raise Unstorable(f"uses {what}")


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul")
for _name in (
    *("bool", "len", "iter", "next", "aiter", "anext", "await", "call", "contains", "getitem", "setitem", "setattr"),
    *("enter", "exit", "aenter", "aexit", "int", "float", "index", "bytes", "fspath", "neg", "abs", "round", "hash"),
    *("eq", "ne", "lt", "le", "gt", "ge", *_BINARY, *(f"r{each}" for each in _BINARY)),
):
    setattr(Unkept, f"__{_name}__", _use)


def _reduce(outer: tuple[BaseException, ...], value: Any) -> Any:
    """Pickle's own way calls `__init__` with `args`, which few classes of exception survive."""
    if type(value) is Unkept:
        return Unkept, _state(value)[:3]
    if not issubclass(type(value), BaseException):
        return NotImplemented
    kind = type(value)
    if len(outer) > MAX_NESTING or any(each is value for each in outer):
        raise Unstorable("holds itself")
    keep = partial(_kept, partial(_reduce, (*outer, value)), kind.__name__)
    if kind is ValidationError:
        title, problems, *options = value.__reduce__()[1]
        new: Any = [title, [{name: keep(name, part) for name, part in each.items()} for each in problems], *options]
    else:
        new = [value.message, [keep("exceptions", each) for each in value.exceptions]] if _members_of(value) else []
    args = [keep(f"args[{place}]", each) for place, each in enumerate(value.args)]
    attributes = {name: keep(name, each) for name, each in _attributes(value).items()}
    linked = {"__cause__": value.__cause__, "__context__": value.__context__}
    links = {name: keep(name, each) for name, each in linked.items() if each is not None}
    return _restore, (kind.__module__, kind.__qualname__, new, args, attributes, links)


def _kept(reduce: Callable[[Any], Any], owner: str, name: str, value: Any) -> bytes:
    """Each part by itself, so that one which cannot be kept costs no other."""
    try:
        return pickled(value, reduce)
    except Unstorable:
        what = f"{owner}.{name}, a {type(value).__name__}"
        return pickled(Unkept(what, _text(str, value), _text(repr, value)), reduce)


def _attributes(error: BaseException) -> dict[str, Any]:
    """With those of `__slots__`, and those that a built-in class holds, such as `errno`."""
    found = {name: getattr(error, name) for name in _slots(type(error)) if hasattr(error, name)}
    found |= vars(error)
    with suppress(Exception):  # a class may know a better form for some, as psycopg's do
        state: Any = error.__reduce__()[2]
        found |= {name: state[name] for name in found.keys() & state.keys()}
    return found


def _slots(kind: type) -> Iterator[str]:
    for each in kind.__mro__:
        if each is not BaseExceptionGroup:
            yield from (name for name, slot in vars(each).items() if isinstance(slot, MemberDescriptorType))


@named_in_pickles
def _restore(
    module: str, name: str, new: list[Any], args: list[bytes], attributes: dict[str, bytes], links: dict[str, bytes]
) -> BaseException:
    """It calls no `__init__` of the user's."""
    kind = _class_named(module, name)
    if kind is ValidationError:
        problems: Any = [{key: unpickled(part) for key, part in each.items()} for each in new[1]]
        error: BaseException = ValidationError.from_exception_data(new[0], problems, *new[2:])
    else:
        error = _blank(kind, *([new[0], list(map(unpickled, new[1]))] if new else ()))
    error.args = tuple(map(_loaded, args))
    for link, stored in links.items():
        with suppress(*[Unstorable] if link == "__context__" else []):  # which is only what was being handled
            linked = unpickled(stored)
            setattr(error, link, None if type(linked) is Unkept else linked)
    _set_attributes(error, {key: _loaded(each) for key, each in attributes.items()})
    return error


def _loaded(stored: bytes) -> Any:
    value = unpickled(stored)
    with suppress(Unstorable, RecursionError):  # as it is first tried out, or if it holds itself
        return value if type(value) is Unkept else in_stored_order(value)
    return value


def _blank(kind: Any, *arguments: Any) -> BaseException:
    native = kind
    while not isinstance(vars(native).get("__new__"), BuiltinFunctionType):
        native = native.__base__
    made: BaseException = native.__new__(kind, *arguments)
    return made


def _set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    slots, read_only = set(_slots(type(error))), {}
    for name, value in attributes.items():
        if name not in slots:
            vars(error)[name] = value
        elif getattr(error, name, error) is not value:  # an OSError prints a `filename` that is set to None
            try:
                object.__setattr__(error, name, value)
            except AttributeError:
                read_only[name] = value
    if read_only:
        error.__setstate__(read_only)


def _class_named(module: str, name: str) -> Any:
    for each in _subclasses(BaseException) if module.startswith("taskflow.") else ():
        if each.__module__.startswith("taskflow.") and each.__qualname__ == name:  # wherever it was then
            return each
    with suppress(ImportError, AttributeError):
        kind = attrgetter(name)(sys.modules.get(module) or importlib.import_module(module))
        if isinstance(kind, type) and issubclass(kind, BaseException):
            return kind
    # One that is made at run time, in a function or for each client, may exist several times over.
    alike = {
        each: None for each in _subclasses(BaseException) if (each.__module__, each.__qualname__) == (module, name)
    }
    if not (found := [each for each in alike if "_stands_for_all" not in vars(each)][-20:]):
        raise Unstorable(f"is a {module}.{name}, and this process has no such class")
    members = {"__module__": module, "__qualname__": name, "_stands_for_all": True}
    return found[0] if len(found) == 1 else type(found[0].__name__, tuple(found[::-1]), members)


def _subclasses(kind: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(kind):
        yield each
        yield from _subclasses(each)


def _from_json(classes: list[list[str]], args: list[Any], attributes: dict[str, Any]) -> BaseException:
    """As 0.2.0 stored it."""
    try:
        error = _blank(_class_named(*classes[0]))
    except TypeError:
        raise Unstorable(f"is a {classes[0][1]}, of which too little was kept") from None
    if isinstance(error, OSError) and len(args) == 2:
        error.errno, error.strerror = args
    error.args = tuple(args)
    vars(error).update(attributes)
    return error


def _members_of(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _text(spell: Callable[[Any], str], value: Any) -> str:
    with suppress(Exception):
        return spell(value)[:MAX_TEXT]
    return f"<{type(value).__name__}>"
