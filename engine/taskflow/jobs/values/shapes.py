"""What a codec's types accept, and what of stored values they would drop, as another release may have stored them."""

import json
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from enum import Enum
from types import FunctionType, MethodType
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from taskflow.jobs.values.lossless import field_names, set_apart

_RECORDS = ("model-fields", "dataclass-args", "typed-dict")
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")
#: These parts of a schema differ between processes, or have no say in what is accepted.
_BESIDE_THE_POINT = ("ref", "schema_ref", "metadata", "default", "default_factory", "serialization")
_EMPTY = (list, dict, set, frozenset, tuple, deque)


class Shape:
    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        self._adapter = adapter
        schemas = _schemas(adapter.core_schema)
        records = [each["fields"] for each in schemas if each["type"] in _RECORDS]
        self._has_fields = len(records) > 1  # the first is that of the named values themselves
        self._names = {each if isinstance(each, str) else each["name"] for fields in records for each in fields}
        #: Version 0.1.0 stored these too.
        self._computed = {each["property_name"] for each in schemas if each["type"] == "computed-field"}
        # In a union, a field may be all that tells one member from another.
        in_unions = {inner["type"] for each in schemas if each["type"] == "union" for inner in _schemas(each)}
        has_defaults = any(each["type"] == "default" for each in schemas)
        self._may_spare_fields = has_defaults and in_unions.isdisjoint((*_RECORDS, "definition-ref"))

    def spelled(self) -> str:
        """Alike in processes that have the same code. Where it differs without need, a run is only read once more."""
        return " ".join(map(_spelled, _parts(self._adapter.core_schema)))

    def spare_fields(self, values: dict[str, Any]) -> list[str]:
        """Those left at their default wherever the name occurs, which code that lacks them can do without."""
        if not self._may_spare_fields:
            return []
        fields = set(_fields(values))
        return sorted(name for name, is_spare in fields if is_spare and (name, False) not in fields)

    def without_unknown(self, written: str, spare: Collection[str]) -> str | None:
        """None if there is no spare field that these types lack."""
        if not (unknown := set(spare) - self._names):
            return None
        return json.dumps(
            json.loads(written, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k not in unknown})
        )

    def refuse_dropped(self, written: str, loaded: dict[str, Any], *, by_alias: bool) -> None:
        """A model ignores a field that it lacks. This raises what it would if it forbade them."""
        if not self._has_fields:
            return
        again = self._adapter.dump_json(loaded, by_alias=False, round_trip=True, warnings=False, fallback=repr).decode()
        if again == written:
            return
        gone = Counter(_keys(json.loads(written))) - Counter(_keys(json.loads(again)))
        if not (lost := {path[-1] for path in gone} - self._computed):
            return
        try:  # an alias or a validator may have made use of it
            self._adapter.validate_json(written, by_alias=by_alias, by_name=True, extra="forbid")
        except ValidationError as error:
            if dropped := [each for each in error.errors() if each["type"] in _UNKNOWN and each["loc"][-1] in lost]:
                first: Any = dropped[0]
                raise ValidationError.from_exception_data(error.title, [first]) from None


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


def _fields(value: Any) -> Iterator[tuple[str, bool]]:
    """Each field and key, with whether it was left at its default."""
    if isinstance(value, dict):
        named = [(str(key.value if isinstance(key, Enum) else key), each, False) for key, each in value.items()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        named = [("", each, False) for each in value]
    else:
        named = [(name, each := getattr(value, name), _is_left(value, name, each)) for name in field_names(value)]
    for name, each, is_spare in named:
        yield name, is_spare
        if not (is_spare or isinstance(each, str | int | float)):
            yield from _fields(each)


def _is_left(record: Any, name: str, value: Any) -> bool:
    if isinstance(record, BaseModel) and name in record.model_fields_set:
        return False
    declared: Any = (type(record).model_fields if isinstance(record, BaseModel) else record.__dataclass_fields__).get(
        name
    )
    default = declared and (declared.default_factory() if declared.default_factory in _EMPTY else declared.default)
    # Notes are put back in order, so without one secret the others would land in the wrong fields.
    return bool(declared) and type(value) is type(default) and (value == default) is True and not set_apart(value)[1]
