"""What a job or a step returns. It is stored as JSON, and pickled too wherever that alone would change it."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, get_args, get_origin

import dramatiq
from pydantic import ValidationError
from pydantic_core import to_json

from taskflow.base.annotations import annotations_of, resolved
from taskflow.base.calling import innermost
from taskflow.base.stored_values import as_json
from taskflow.hosting.keys import Undecryptable
from taskflow.jobs.values.codec import (
    SPARE,
    Codec,
    UnknownClass,
    Unstorable,
    first_problem,
    is_simple,
    notes_in,
    with_notes,
)
from taskflow.jobs.values.ordered_sets import in_stored_order
from taskflow.jobs.values.pickling import pickled, signed, unpickled, verified
from taskflow.jobs.values.validators import RefusedByValidator


class ValueType:
    """None is stored as nothing. Whatever goes wrong is an `Unstorable`, or else a missing key."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._codec = Codec({"value": annotation})

    def dump(self, value: Any, *, exactly: bool = True) -> str | None:
        """It is converted to the annotation's type, if that differs from its own, and otherwise kept as it is.

        Unless `exactly`, one that cannot be is kept in JSON's form, which only `replay` refuses.
        """
        if value is None:
            return None
        if self.is_simple(value):
            return to_json({"value": value}).decode()
        try:
            given = {"value": list(value) if isinstance(value, Iterator) else value}
            checked = self._codec.check(given)
            stored = self._codec.write(checked)
            _refuse_endless_numbers(stored)
            return self._as_json_alone(checked, stored) or _with_a_pickle(checked, stored, exactly=exactly)
        except Unstorable:
            raise
        except Exception as error:  # a validator or a serializer of the user's may raise anything
            raise _misfit(error) from None

    def load(self, stored: str | None) -> Any:
        try:
            if stored is None:
                return None
            if "exact" in (notes := notes_in(stored)):
                return pickled_in(stored)
            # Earlier releases noted no spare fields, and did not check that their own code could read a value whole.
            return (self._codec.load_whole if SPARE in notes else self._codec.load)(stored)["value"]
        except (Unstorable, Undecryptable):
            raise
        except Exception as error:
            raise _misfit(error) from None

    def replay(self, stored: str | None) -> Any:
        """For a workflow, which must find it the same in every process."""
        if stored and (inexact := notes_in(stored).get("inexact")):
            raise Unstorable(inexact)
        value = self.load(stored)
        return in_stored_order(value, untyped(stored)) if stored and "[" in stored else value

    def is_simple(self, value: Any) -> bool:
        return is_simple(value, self._annotation)

    def _as_json_alone(self, checked: dict[str, Any], stored: str) -> str | None:
        with suppress(Exception):
            patched, differences = self._codec.patch(checked, stored)
            if not differences:
                shape = self._codec.shape
                return with_notes(patched, **{SPARE: shape.spare_fields(checked)}) if shape.has_fields else patched
        return None


def pickled_in(stored: str) -> Any:
    """The value if it was pickled, and so can be read without its annotation."""
    exact = notes_in(stored).get("exact")
    return exact and unpickled(verified(exact))["value"]


def _refuse_endless_numbers(stored: str) -> None:
    try:
        as_json(stored)
    except ValueError:
        raise Unstorable("has a number with too many digits to be read back") from None


def _with_a_pickle(checked: dict[str, Any], stored: str, *, exactly: bool) -> str:
    try:
        return with_notes(stored, exact=signed(pickled(checked)))
    except Unstorable as error:
        if exactly:
            raise
        return with_notes(stored, inexact=str(error))


@lru_cache(maxsize=1000)
def value_type(annotation: Any) -> ValueType:
    return ValueType(annotation)


def returned_by(function: Callable[..., Any]) -> ValueType:
    try:
        return value_type(return_annotation(function))
    except TypeError as error:
        raise Unstorable(f"has an annotation that cannot be used ({error})") from None


def return_annotation(function: Callable[..., Any]) -> Any:
    inner = callee_of(function)
    is_routine = isinstance(inner, FunctionType) or inspect.isroutine(inner)
    declared = annotations_of(inner).get("return", Any) if is_routine else Any
    if type(declared) is type or declared is Any:
        return declared
    annotation = resolved(declared, getattr(inner, "__globals__", {}))
    return get_args(annotation)[-1] if get_origin(annotation) in (Awaitable, Coroutine) else annotation


def callee_of(function: Any) -> Any:
    """The function or the class that calling this comes down to."""
    if type(function) is FunctionType and not function.__dict__:
        return function
    function = inspect.unwrap(function)
    if isinstance(function, partial | dramatiq.Actor):
        return callee_of(function.func if isinstance(function, partial) else function.fn)
    return function if inspect.isclass(function) else innermost(function)


def untyped(stored: str | None) -> Any:
    return None if stored is None else as_json(stored)["value"]


def _misfit(error: Exception) -> Unstorable:
    named = str(error) if isinstance(error, UnknownClass | RefusedByValidator) else type(error).__name__
    problem = first_problem(error) if isinstance(error, ValidationError) else named
    return Unstorable(f"does not fit its annotation ({problem})")
