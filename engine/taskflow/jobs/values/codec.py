"""Values of annotated types as JSON, so that they arrive exactly as they were given."""

import json
import sys
import typing
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict

from taskflow.base.annotations import Unresolved, field_types
from taskflow.base.nesting import nesting_problem
from taskflow.base.stored_values import NOTES, split_notes
from taskflow.jobs.values.lossless import Notes, field_names, put_back, set_apart
from taskflow.jobs.values.lossless import Unstorable as Unstorable
from taskflow.jobs.values.models import model_in
from taskflow.jobs.values.patches import Difference, class_name, classes_in, differences, patched
from taskflow.jobs.values.shapes import UNKNOWN, Shape
from taskflow.jobs.values.validators import RefusedByValidator, Validators

MAX_BYTES = 1_000_000
_SHORT = 10_000
_compact = json.JSONEncoder(separators=(",", ":")).encode
_CONFIG = ConfigDict(extra="forbid", ser_json_inf_nan="constants")
#: The name under which stored values have their patches.
_PATCHES = "mends"
SPARE = "spare"
_PLAIN_JSON = "What is imported only under TYPE_CHECKING stands for plain JSON, so import it at run time"


class UnknownClass(Exception):
    """A stored value is of a class that the annotations do not name."""


class Codec:
    """For some named values. A value that does not fit its type raises pydantic's `ValidationError`."""

    def __init__(self, types: Mapping[str, Any]) -> None:
        self._types, self._classes = types, classes_in(types.values())
        for each in self._classes.values():
            _suit_pydantic(each)
        try:
            shape = TypedDict("Values", types, total=False)  # type: ignore[misc]
            # Only the outermost configuration says how infinity is written, and a TypedDict takes none from outside.
            outermost: Any = with_config(_CONFIG)(shape) | None
            self.adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(outermost, config=_CONFIG)
            _complete(self.adapter)
        except PydanticUserError as error:
            raise Unstorable(f"has a type that JSON cannot carry: {str(error).partition('. ')[0]}") from None

    def check(self, values: Mapping[str, Any], *, strict: bool | None = None) -> dict[str, Any]:
        """In a union, pydantic makes a model of a dict that resembles it. This keeps the dict, if that fits too."""
        checked = self.adapter.validate_python(dict(values), strict=strict)
        if self.shape.has_records_in_unions and not nesting_problem(values.values()):
            for name, value in values.items():
                if any(type(it.given) is dict and field_names(it.arrived) for it in differences(value, checked[name])):
                    with suppress(Unstorable):
                        self.write({name: value})
                        checked[name] = value
        return checked

    def dump(self, values: Mapping[str, Any]) -> str:
        if all(is_simple(value, self._types.get(name)) for name, value in values.items()):
            return _within_limit(_compact({name: values[name] for name in self._types if name in values}))
        checked = self.check(values, strict=True)
        stored, found = self.patch(checked, self.write(checked))
        if changed := next((each for each in found if not each.harmless), None):
            advice = f". {_PLAIN_JSON}" if Unresolved in self._classes.values() else ""
            raise Unstorable(f"would not survive as JSON: {changed}{advice}")
        spare = self.shape.spare_fields(checked)
        return with_notes(stored, **{SPARE: spare}) if spare else stored

    def patch(self, checked: dict[str, Any], stored: str) -> tuple[str, list[Difference]]:
        """What `write` gave, with notes on what the annotations can put right, and the differences that remain."""
        found = self._differences(checked, stored)
        if patches := [[each.path, *how] for each in found if (how := self._how_to_patch(each))]:
            found = self._differences(checked, stored := _within_limit(with_notes(stored, **{_PATCHES: patches})))
        return stored, found

    def write(self, checked: dict[str, Any]) -> str:
        """Without asking whether it would come back the same."""
        if problem := nesting_problem(checked.values()):
            raise Unstorable(problem)
        try:
            writable, notes = set_apart(checked)
            written = self.adapter.dump_json(writable, warnings="error", by_alias=False, round_trip=True).decode()
        except Unstorable:
            raise
        except Exception as error:
            if model := model_in(checked, depth=4):
                raise Unstorable(f"holds a {model}, which cannot be stored. Give a row's primary key instead") from None
            raise Unstorable(f"cannot be stored as JSON ({type(error).__name__})") from None
        return _within_limit(with_notes(written, **notes))

    def load(self, stored: str) -> dict[str, Any]:
        noted, values = split_notes(stored)
        loaded = self._read(values)
        return self._with_notes_applied(loaded, json.loads(noted)["$notes"]) if noted else loaded

    def load_whole(self, stored: str) -> dict[str, Any]:
        """As `load`, but it refuses to drop a field that was given, or to take a value for one of another class."""
        notes, values = (notes_in(stored), split_notes(stored)[1]) if stored.startswith(NOTES) else ({}, stored)
        try:
            loaded = self._read_whole(values)
        except ValidationError:
            if (leaner := self.shape.without_unknown(values, notes.get(SPARE, ()), by_alias=self._by_alias)) is None:
                raise
            loaded = self._read_whole(leaner)
        for path, how, _ in notes.get(_PATCHES, ()):
            if not how.startswith("$") and how not in self._classes:
                raise UnknownClass(f"{path[0]} holds a {how}, which its annotation does not name")
        return self._with_notes_applied(loaded, notes) if notes else loaded

    def _read(self, values: str) -> dict[str, Any]:
        return self.adapter.validate_json(values, by_alias=self._by_alias, by_name=True)

    def _read_whole(self, values: str) -> dict[str, Any]:
        try:
            loaded = self._read(values)
        except ValidationError as error:
            has_unknown = any(each["type"] in UNKNOWN for each in error.errors())
            if not has_unknown and self._validators.have_refused(values, by_alias=self._by_alias):
                raise RefusedByValidator(first_problem(error)) from None
            raise
        self.shape.refuse_dropped(values, loaded, by_alias=self._by_alias)
        return loaded

    def _with_notes_applied(self, loaded: dict[str, Any], notes: Notes) -> dict[str, Any]:
        loaded, patches = put_back(loaded, notes), notes.get(_PATCHES, ())
        return {
            name: patched(value, [each for each in patches if each[0][0] == name], self._patch, depth=1)
            for name, value in loaded.items()
        }

    def _differences(self, given: dict[str, Any], stored: str) -> list[Difference]:
        try:
            return _compared(given, stored, self.load_whole)
        except Unstorable:
            # What would arrive instead tells more than which field would be dropped.
            found = _compared(given, stored, self.load)
            if all(each.harmless or each.kind == "fields set" for each in found):
                raise
            return found

    def _how_to_patch(self, difference: Difference) -> tuple[str, Any] | None:
        """JSON does not say which fields were set, nor which member of a union a value is."""
        _, given, arrived, kind = difference
        if kind != "class":
            return ("$set", sorted(given.model_fields_set)) if kind == "fields set" else None
        if type(given) is tuple and type(arrived) is list:
            return ("$tuple", None) if {tuple, Sequence} & {*self._classes.values()} else None
        for each in type(given).__mro__:
            if self._classes.get(class_name(each)) is each and (each is type(given) or not isinstance(arrived, each)):
                return class_name(each), _codec_of(each).dump({"value": given})
        return None

    def _patch(self, part: Any, how: str, detail: Any) -> Any:
        """The annotations may have changed since. Then the part stays as they have made it."""
        if how == "$set" and isinstance(part, BaseModel):
            object.__setattr__(part, "__pydantic_fields_set__", set(detail))
        elif how == "$tuple" and type(part) is list:
            return tuple(part)
        elif how in self._classes:
            return _codec_of(self._classes[how]).load(detail)["value"]
        return part

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.adapter)

    @cached_property
    def _validators(self) -> Validators:
        return Validators(self.adapter.core_schema)

    @cached_property
    def holds_sets(self) -> bool:
        return any(issubclass(each, Set) for each in self._classes.values())

    @cached_property
    def _by_alias(self) -> bool:
        """Fields are stored by name, so an alias that is another field's name would take that one's value."""
        models = [each.model_fields for each in self._classes.values() if issubclass(each, BaseModel)]
        return not any(
            field.validation_alias in [*fields.keys() - {name}] for fields in models for name, field in fields.items()
        )


def is_simple(value: Any, annotation: Any) -> bool:
    """Whether its stored form is known to be the value itself, which spares reading that back."""
    kind = type(value)
    small = kind is bool or (kind is int and value.bit_length() < 64)
    plain = small or (kind is str and len(value) < _SHORT and value.isascii())
    return plain and (annotation is kind or annotation is Any)


@cache
def _codec_of(kind: type) -> Codec:
    return Codec({"value": kind})


def notes_in(stored: str) -> Notes:
    noted, _ = split_notes(stored)
    return dict(json.loads(noted)["$notes"]) if noted else {}


def with_notes(stored: str, **more: Any) -> str:
    if not more:
        return stored
    return f"{NOTES}{json.dumps(notes_in(stored) | more, separators=(',', ':'))}}}\n{split_notes(stored)[1]}"


def only(stored: str, names: Collection[str]) -> str | None:
    """These of the stored values. None if a note, which goes by its place among all, might land on another."""
    notes, values = notes_in(stored), json.loads(split_notes(stored)[1])
    in_order = [notes.get("secrets", []), *notes.get("zones", {}).values()]
    if names and any(each != of_a_kind[0] for of_a_kind in in_order for each in of_a_kind):
        return None
    notes[_PATCHES] = [each for each in notes.get(_PATCHES, ()) if each[0][0] in names]
    return with_notes(json.dumps({name: each for name, each in values.items() if name in names}), **notes)


def _compared(given: dict[str, Any], stored: str, load: Callable[[str], dict[str, Any]]) -> list[Difference]:
    try:
        arrived = load(stored)
    except ValidationError as error:
        raise Unstorable(f"could not be read back from its JSON ({_unreadable(error)})") from None
    except Exception as error:
        raise Unstorable(f"has a validator that raises {type(error).__name__} when it is given its JSON") from None
    return [each for name, value in given.items() for each in differences(value, arrived[name], (name,))]


def _within_limit(stored: str) -> str:
    if len(stored) > MAX_BYTES // 4 and len(stored.encode()) > MAX_BYTES:
        raise Unstorable(f"exceeds {MAX_BYTES:,} bytes. Pass an id instead")
    return stored


def _complete(adapter: TypeAdapter[Any]) -> None:
    """Pydantic puts off a class whose fields name something that is missing."""
    missing: dict[str, Any] = {}
    while not adapter.pydantic_complete:
        try:
            adapter.rebuild(_types_namespace=missing)
        except PydanticUndefinedAnnotation as error:
            if not error.name or error.name in missing:
                raise Unstorable(f"has a type that cannot be resolved: {error.message}") from None
            missing[error.name] = Unresolved


def _suit_pydantic(kind: Any) -> None:
    """Before Python 3.12 it takes only the TypedDict of typing_extensions, so one of typing's gets such a twin."""
    if sys.version_info < (3, 12) and typing.is_typeddict(kind):
        twin = TypedDict(kind.__name__, field_types(kind))  # type: ignore[misc]
        twin.__required_keys__ -= kind.__optional_keys__
        kind.__get_pydantic_core_schema__ = staticmethod(lambda _, handler: handler.generate_schema(twin))


def _unreadable(error: ValidationError) -> str:
    problem = error.errors()[0]
    if "[key]" in problem["loc"]:
        return f"{problem['loc'][0]} has keys that cannot be read from text. Pass a list of pairs"
    if problem["type"] == "literal_error":
        return f"{problem['loc'][0]} is a Literal of something that JSON lacks. Annotate its class"
    if problem["type"] == "missing":
        return f"{'.'.join(map(str, problem['loc']))} is required, but left out of it"
    return first_problem(error)


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'the value'}: {problem['msg'].rstrip('.')}"
