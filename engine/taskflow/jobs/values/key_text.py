"""Spelling a key, so that keys which are equal are one key however they print."""

import dataclasses
from collections import UserList, deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from numbers import Integral, Rational, Real
from pathlib import PurePath
from types import NoneType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from taskflow.base.errors import BadInput
from taskflow.base.nesting import TOO_DEEP, nesting_problem
from taskflow.hosting.concealing import digest, digest_keys

#: As a `digest_key`, for a text that is not stored: a secret is spelled as its content is.
IN_CLEAR = b""
_PRINT_IN_FULL = (NoneType, UUID, date, time, timedelta, timezone, ZoneInfo, PurePath, complex, range, type)


def key_text(key: object, *, digest_key: bytes | None = None) -> str:
    """Text stays as it is, so the number 7 and a "7" that was typed are one key too."""
    if problem := nesting_problem([key]):
        raise BadInput(f"A key or a tag {problem}. Give an id.")
    if digest_key is IN_CLEAR and isinstance(key, SecretStr):
        key = key.get_secret_value()
    try:
        return str.__str__(key) if isinstance(key, str) else spelled(key, digest_key=digest_key)
    except RecursionError:  # only an object's own text shows what it holds
        raise BadInput(f"A key or a tag {TOO_DEEP}. Give an id.") from None


def spelled(key: object, *, strict: bool = True, digest_key: bytes | None = None) -> str:
    """Unless `strict`, an object whose text may not tell it from others is taken too.

    A value of a secret type becomes a digest, by default with the current key.
    """

    def each_of(parts: Iterable[object]) -> list[str]:
        return [spelled(each, strict=strict, digest_key=digest_key) for each in parts]

    match key:
        case str():
            return repr(str.__str__(key))
        case Integral():
            return str(int(key))
        case Real() | Decimal():
            return _number(key)
        case complex(imag=0):
            return spelled(key.real)
        case datetime() if key.utcoffset() is not None:
            return str(key.astimezone(UTC))
        case time() if key.utcoffset() is not None:
            return str(datetime.combine(date(2000, 1, 2), key).astimezone(UTC).timetz())
        case Mapping():
            return "{" + ", ".join(sorted(": ".join(each_of(item)) for item in key.items())) + "}"
        case Set():
            return "{" + ", ".join(sorted(each_of(key))) + "}"
        case list() | UserList():
            return f"[{', '.join(each_of(key))}]"
        case deque():
            return f"deque([{', '.join(each_of(key))}])"
        case tuple():
            return f"({', '.join(each_of(key))}{',' * (len(key) == 1)})"
        case bytes() | bytearray() | memoryview():
            return str(bytes(key))
        case SecretStr() | SecretBytes() | Secret():
            [content] = each_of([key.get_secret_value()])
            return content if digest_key is IN_CLEAR else digest(content, digest_key or digest_keys()[0])
        case Enum():
            shared = any(each is not key and str(each) == str(key) for each in type(key))
            return f"{type(key).__name__}.{key.name}" if shared else str(key)
        case SimpleNamespace():
            return f"namespace({', '.join(sorted(f'{name}={each_of([each])[0]}' for name, each in vars(key).items()))})"
    if (fields := _fields(key)) is not None:
        return type(key).__name__ + each_of([fields])[0]
    if strict and not isinstance(key, _PRINT_IN_FULL) and not _is_made_from_its_text(key):
        problem = "prints as its address" if " at 0x" in str(key) else "may print as an unequal one does"
        raise BadInput(f"A {type(key).__name__} {problem}, so it cannot be a key. Give its id.")
    return str(key)


def _fields(key: object) -> dict[str, object] | None:
    """Of a model or a dataclass. A field that it keeps out of its repr may be a secret."""
    if isinstance(key, BaseModel):
        values, hidden = dict(key), {name for name, each in type(key).model_fields.items() if not each.repr}
    elif dataclasses.is_dataclass(key) and not isinstance(key, type):
        values = {each.name: getattr(key, each.name) for each in dataclasses.fields(key) if each.compare}
        hidden = {each.name for each in dataclasses.fields(key) if not each.repr}
    else:
        return None
    return {name: Secret(each) if name in hidden else each for name, each in values.items()}


def _is_made_from_its_text(key: object) -> bool:
    """As an address, a URL or an ObjectId is. Only a class that compares by value is tried."""
    kind: Any = type(key)
    with suppress(Exception):
        return kind.__eq__ is not object.__eq__ and bool(kind(str(key)) == key)
    return False


def _number(number: Real | Decimal) -> str:
    try:
        exact = Fraction(number if isinstance(number, Rational | Decimal) else float(number))
        nearest = float(exact)
    except (ValueError, OverflowError):
        return str(float(number))
    return str(exact) if exact.denominator == 1 or exact != nearest else str(nearest)
