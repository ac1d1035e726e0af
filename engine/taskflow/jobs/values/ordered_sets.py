"""Sets that iterate alike in every process. Python's own order depends on a seed that each process draws."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any, Self

from pydantic_core import to_jsonable_python

from taskflow.jobs.values.key_text import spelled
from taskflow.jobs.values.lossless import field_names, rebuilt
from taskflow.jobs.values.pickling import named_in_pickles

_OPERATIONS = (
    *("copy", "union", "intersection", "difference", "symmetric_difference"),
    *(f"__{side}{name}__" for side in ("", "r") for name in ("or", "and", "sub", "xor")),
)


class _Ordered:
    """Its first members come in the order given, and later ones in that of their spelling."""

    _plain: Any
    _places: Mapping[Any, int] = {}

    def __init_subclass__(cls) -> None:
        for name in _OPERATIONS if "_plain" in vars(cls) else ():
            setattr(cls, name, _keeping_order(getattr(cls._plain, name)))

    @classmethod
    def of(cls, members: Iterable[Any], places: Mapping[Any, int]) -> Self:
        made = cls(members)  # type: ignore[call-arg]
        made._places = places
        return made

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(self._plain.__iter__(self), key=self._place))

    def __repr__(self) -> str:
        members = ", ".join(map(repr, self))
        if self._plain is set and members:
            return f"{{{members}}}"
        return f"{self._plain.__name__}({members and f'{{{members}}}'})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, (list(self), dict(self._places))

    def _place(self, member: Any) -> tuple[int, str]:
        place = self._places.get(member)
        return (len(self._places), spelled(member, strict=False)) if place is None else (place, "")


def _keeping_order(operation: Callable[..., Any]) -> Callable[..., Any]:
    def ordered(self: _Ordered, *others: Any) -> Any:
        result = operation(self, *others)
        return result if result is NotImplemented else self.of(result, self._places)

    return ordered


@named_in_pickles
class OrderedSet(_Ordered, set[Any]):
    _plain = set

    def pop(self) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        self.remove(first := min(set.__iter__(self), key=self._place))
        return first


@named_in_pickles
class OrderedFrozenSet(_Ordered, frozenset[Any]):
    _plain = frozenset


_ORDERED: dict[type, type[_Ordered]] = {set: OrderedSet, frozenset: OrderedFrozenSet}
_HOLD_NO_SET = {str, int, float, bool, bytes, type(None)}


def in_stored_order(value: Any, written: Any = None) -> Any:
    """The value, with each set in the order that it has in `written`, which is the value in JSON's form."""
    if type(value) in _HOLD_NO_SET:
        return value
    if ordered := _ORDERED.get(type(value)):
        places = {_text(each): place for place, each in enumerate(written if isinstance(written, list) else ())}
        members = [in_stored_order(each) for each in value]
        members.sort(key=lambda each: (places.get(_text(each), len(places)), spelled(each, strict=False)))
        return ordered.of(members, {each: place for place, each in enumerate(members)})
    theirs: Iterable[Any] = ()
    if isinstance(value, dict):
        parts = [each for item in value.items() for each in item]
        theirs = (each for item in written.items() for each in item) if isinstance(written, dict) else ()
    elif isinstance(value, list | tuple | deque):
        parts, theirs = list(value), written if isinstance(written, list) else ()
    else:
        parts = [getattr(value, name) for name in field_names(value)]
        theirs = map(written.get, field_names(value)) if isinstance(written, dict) else ()
    changed = list(map(in_stored_order, parts, chain(theirs, repeat(None))))
    return value if all(old is new for old, new in zip(parts, changed, strict=True)) else rebuilt(value, changed)


def _text(member: Any) -> str:
    return json.dumps(to_jsonable_python(member, bytes_mode="hex", fallback=repr))
