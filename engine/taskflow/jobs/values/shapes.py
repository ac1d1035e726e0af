"""What a codec's types accept, and what of stored values they would drop, as another release may have stored them."""

import json
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import Enum
from types import FunctionType, MethodType
from typing import Any

from pydantic import BaseModel, RootModel, TypeAdapter, ValidationError

from taskflow.jobs.values.lossless import Unstorable, field_names, set_apart

_RECORDS = ("model-fields", "dataclass-args", "typed-dict")
UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")
#: These parts of a schema differ between processes, or have no say in what is accepted.
_BESIDE_THE_POINT = ("ref", "schema_ref", "metadata", "default", "default_factory", "serialization")
_EMPTY = (list, dict, set, frozenset, tuple, deque)
#: A path leads through lists without naming a place, and has this for any key of a dict.
_ANY_KEY = "*"
Path = tuple[str, ...]


class Shape:
    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        self._adapter = adapter
        schemas = _schemas(adapter.core_schema)
        # The first is that of the named values themselves.
        self.has_fields = sum(each["type"] in _RECORDS for each in schemas) > 1
        #: Version 0.1.0 stored these too.
        self._computed = {each["property_name"] for each in schemas if each["type"] == "computed-field"}
        # In a union, a field may be all that tells one member from another.
        in_unions = {inner["type"] for each in schemas if each["type"] == "union" for inner in _schemas(each)}
        self.has_records_in_unions = not in_unions.isdisjoint((*_RECORDS, "definition-ref"))
        self._may_spare_fields = any(each["type"] == "default" for each in schemas) and not self.has_records_in_unions

    def spelled(self) -> str:
        """Alike in processes that have the same code. Where it differs without need, a run is only read once more."""
        return " ".join(map(_spelled, _parts(self._adapter.core_schema)))

    def spare_fields(self, values: dict[str, Any]) -> list[str]:
        """The paths of those that were left at their default, which code that lacks them can do without."""
        if not self._may_spare_fields:
            return []
        fields = {each for name, value in values.items() for each in _fields(value, (name,))}
        given = [path for path, is_spare in fields if not is_spare]
        spare = (path for path, is_spare in fields if is_spare and not any(_meet(path, each) for each in given))
        return sorted(map(".".join, spare))

    def without_unknown(self, written: str, spare: Collection[str], *, by_alias: bool) -> str | None:
        """None if there is no spare field that these types lack."""
        if not spare:
            return None
        values, paths = json.loads(written), [tuple(each.split(".")) for each in spare]
        removed = [_remove(values, each["loc"], paths) for each in self._unknown(written, by_alias)]
        return json.dumps(values) if any(removed) else None

    def refuse_dropped(self, written: str, loaded: dict[str, Any], *, by_alias: bool) -> None:
        """A model ignores a field that it lacks. This raises what it would if it forbade them."""
        if not self.has_fields:
            return
        again = self._adapter.dump_json(loaded, by_alias=False, round_trip=True, warnings=False, fallback=repr).decode()
        if again == written:
            return
        gone = Counter(_keys(json.loads(written))) - Counter(_keys(json.loads(again)))
        if not (lost := {path[-1] for path in gone} - self._computed):
            return
        # An alias or a validator may have made use of it.
        if dropped := [each for each in self._unknown(written, by_alias) if each["loc"][-1] in lost]:
            raise ValidationError.from_exception_data("Values", dropped[:1])

    def _unknown(self, written: str, by_alias: bool) -> list[Any]:
        try:
            self._adapter.validate_json(written, by_alias=by_alias, by_name=True, extra="forbid")
        except ValidationError as error:
            return [each for each in error.errors() if each["type"] in UNKNOWN]
        return []


def _schemas(schema: Any) -> list[dict[str, Any]]:
    return [each for each in _parts(schema) if isinstance(each, dict) and isinstance(each.get("type"), str)]


def _parts(schema: Any) -> Iterator[Any]:
    yield schema
    if isinstance(schema, dict):
        is_a_schema = isinstance(schema.get("type"), str)  # and not fields, which may have any name
        for name, each in schema.items():
            if not (is_a_schema and name in _BESIDE_THE_POINT):
                yield from _parts(each)
    elif isinstance(schema, list | tuple):
        for each in schema:
            yield from _parts(each)


def _spelled(part: Any) -> str:
    if isinstance(part, dict | list | tuple):
        part = list(part) if isinstance(part, dict) else len(part)
    elif isinstance(part, type):
        part = part.__qualname__
    elif isinstance(part, Enum):
        part = (part.name, part.value)
    elif isinstance(part, FunctionType | MethodType) and (code := getattr(part, "__code__", None)):
        part = (code.co_code, code.co_names, [each for each in code.co_consts if isinstance(each, str | int | tuple)])
    return re.sub(" at 0x[0-9a-f]+", "", repr(part))


def _keys(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path to each, without the places in lists, since a set has no order."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield (*path, key)
            yield from _keys(each, (*path, key))
    elif isinstance(value, list):
        for each in value:
            yield from _keys(each, path)


def _fields(value: Any, path: Path) -> Iterator[tuple[Path, bool]]:
    """Each field and key, with whether it was left at its default."""
    if isinstance(value, dict):
        named = [((*path, _ANY_KEY), each, False) for each in value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque | RootModel):
        named = [(path, each, False) for each in ([value.root] if isinstance(value, RootModel) else value)]
    else:
        named = [((*path, name), it := getattr(value, name), is_left(value, name, it)) for name in field_names(value)]
    for inner, each, is_spare in named:
        yield inner, is_spare
        if not (is_spare or isinstance(each, str | int | float)):
            yield from _fields(each, inner)


def _meet(one: Path, other: Path) -> bool:
    return len(one) == len(other) and all(a == b or _ANY_KEY in (a, b) for a, b in zip(one, other, strict=True))


def _remove(values: Any, place: tuple[Any, ...], spare: list[Path]) -> bool:
    """The key at this place of an error's, if it is a spare field."""
    path: Path = ()
    try:
        for each in place[:-1]:
            path, values = (path, values[each]) if isinstance(values, list) else ((*path, str(each)), values[str(each)])
        if is_spare := any(_meet((*path, place[-1]), each) for each in spare):
            del values[place[-1]]
    except (LookupError, TypeError):  # a validator has moved it
        return False
    return is_spare


def is_left(record: Any, name: str, value: Any) -> bool:
    if isinstance(record, BaseModel) and name in record.model_fields_set:
        return False
    declared: Any = (type(record).model_fields if isinstance(record, BaseModel) else record.__dataclass_fields__).get(
        name
    )
    default = declared and (declared.default_factory() if declared.default_factory in _EMPTY else declared.default)
    with suppress(Unstorable):
        is_default = bool(declared) and type(value) is type(default) and (value == default) is True
        # Notes are put back in order, so without one secret the others would land in the wrong fields.
        return is_default and not set_apart(value)[1]
    return False
