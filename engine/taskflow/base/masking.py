"""Masking the secrets in what a run was given, returned, printed or raised, for operators to read the rest."""

import dataclasses
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from numbers import Number
from types import NoneType, SimpleNamespace
from typing import Any
from urllib.parse import ParseResult, SplitResult, unquote
from uuid import UUID

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from taskflow.base.quotations import Quotations, text_of
from taskflow.base.redaction import MASK, names_a_password, passwords_in, redact, without_spans

#: What pydantic writes for a value of a secret type.
_HIDDEN = "**********"
#: How many values, at any depth, are looked at among a call's arguments, and in what is stored.
MAX_LIVE_VALUES, MAX_STORED_VALUES = 1000, 200_000
#: A text counts as one more value for each so many characters, and is searched for passwords only so far.
_CHARACTERS_A_VALUE, _MAX_SEARCHED = 50, 10_000
_NEVER_SECRET, _NUMBERS = {NoneType, bool}, {int, float}
_SECRET_TYPES = (SecretStr, SecretBytes, Secret)
#: Values that JSON holds as they print.
_PRINTED = (Number, UUID)
_SCHEME = re.compile(r"(?i:basic|bearer|token) +(\S+)")
_ALSO_SECRET = re.compile(
    r"(?:.*_)?(?:t?otp|pin|cv[cv]|jwt|bearer|signature|sig|session_?id|card_number"
    r"|(?:reset|verification|confirmation|recovery|security|access|invite|login)_code)"
)
_URL_TAIL = re.compile(r"(?<=://)([^\s/?#]*+)([^\s'\"<>]++)")
_QUERY_FIELD = re.compile(r"(?<=[?&#])([\w.-]{1,80}=)([^&#]++)")
#: Too long and too mixed to be a name, as in /reset/TOKEN.
_RANDOM = re.compile(r"(?<![^/=])(?:(?=[\w.:-]*?[a-z][A-Z])(?=[\w.:-]*?\d)[\w.:-]{20,}+|[0-9a-f]{32,}+)(?![^/?&#])")
_JWT = re.compile(r"(?<![\w-])eyJ[\w-]{8,}+(?:\.[\w-]++){2,}")


def masked(value: Any, secrets: Iterable[str] = ()) -> Any:
    """A copy of a value in JSON's form. `secrets` are masked too, wherever they stand."""
    own = secrets_among({"": value}, most=MAX_STORED_VALUES)
    return _masked(value, _quotations(frozenset(chain(secrets, own))))


def secrets_among(named: Mapping[str, Any], *, most: int = MAX_LIVE_VALUES) -> list[str]:
    """The texts that a name or a type marks as secret, and the passwords in URLs. It never raises.

    It looks at `most` values, the outer ones first. It consumes no iterator, and opens only objects that hold data.
    """
    found: list[str] = []
    waiting: deque[tuple[Iterable[tuple[object, Any]], bool]] = deque([(named.items(), False)])
    while waiting and most > 0:
        parts, all_secret = waiting.popleft()
        with suppress(Exception):  # a class of the user's may raise anything, and another thread may change a dict
            # A long list must leave some for the values beside it.
            for name, value in islice(parts, most // 2 + 1 if waiting else most):
                most -= 1
                if (kind := type(value)) in _NEVER_SECRET:
                    continue
                secret = all_secret or _is_secret(name, value)
                if kind in _NUMBERS:
                    found += [str(value)] if secret else ()
                elif kind is not str:
                    waiting.append((_parts_of(value, secret), secret or isinstance(value, _SECRET_TYPES)))
                elif secret or most > 0:
                    found += _secrets_in_text(value, secret)
                    most -= min(len(value), _MAX_SEARCHED) // _CHARACTERS_A_VALUE
    return list(dict.fromkeys(found))


def _parts_of(value: Any, is_secret: bool) -> Iterator[tuple[object, Any]]:
    """What it holds, with the names of those that have one."""
    if isinstance(value, _SECRET_TYPES):
        yield None, value.get_secret_value()
    elif isinstance(value, ParseResult | SplitResult):
        yield None, value.geturl()
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from zip(value._fields, value, strict=True)
    elif isinstance(value, Mapping | list | tuple):
        yield from _named_parts(value)
    elif isinstance(value, set | frozenset | deque):
        yield from ((None, each) for each in value)
    elif isinstance(value, BaseModel):
        yield from value
    elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        # Not by attribute where there is a choice, since an ORM would load what is missing.
        held = getattr(value, "__dict__", None)
        yield from held.items() if held else ((name, getattr(value, name)) for name in value.__dataclass_fields__)
    elif isinstance(value, str):
        yield None, str.__str__(value)
    elif isinstance(value, bytes | bytearray):
        yield None, text_of(bytes(value[:_MAX_SEARCHED]))
    elif type(value).__name__.lower().endswith(("url", "dsn")) or (is_secret and isinstance(value, _PRINTED)):
        yield None, str(value)


def _secrets_in_text(text: str, is_secret: bool) -> list[str]:
    found = []
    if is_secret and text and text != _HIDDEN:
        found = [text, *(credentials.groups() if (credentials := _SCHEME.fullmatch(text)) else ())]
    if "://" in (start := text[:_MAX_SEARCHED]) or "=" in start or " -" in start:
        fields = (field for link in _URL_TAIL.finditer(start) for field in _QUERY_FIELD.finditer(link[2]))
        quoted = passwords_in(start) | {each[2] for each in fields if _names_a_secret(each[1][:-1])}
        found += (form for each in sorted(quoted) for form in (each, unquote(each)))
    return found


@lru_cache(maxsize=4)
def _quotations(secrets: frozenset[str]) -> Quotations:
    """A page masks many texts with the same ones."""
    return Quotations(secrets)


def _masked(value: Any, secrets: Quotations) -> Any:
    if isinstance(value, str):
        return _masked_text(value, secrets)
    if type(value) in _NUMBERS:
        return MASK if (0, len(str(value))) in secrets.spans(str(value)) else value
    if not isinstance(value, dict | list):
        return value
    parts = [MASK if _is_secret(name, part) else _masked(part, secrets) for name, part in _named_parts(value)]
    if isinstance(value, list):
        return parts
    copy: dict[str, Any] = {}
    for place, (key, part) in enumerate(zip(value, parts, strict=True), 1):
        # To mask the name `password` would tell that the password is just that.
        shown = key if key in ("password", "secret", "token") else _masked_text(key, secrets)
        copy[f"{shown} ({place})" if shown in copy else shown] = part
    return copy


def _named_parts(value: Mapping[Any, Any] | list[Any] | tuple[Any, ...]) -> Iterator[tuple[object, Any]]:
    """A name may also stand beside its value: in a pair, after an option, or as in {"name": …, "value": …}."""
    if isinstance(value, Mapping):
        labelled = isinstance(value, dict) and "value" in value
        label = value.get("name", value.get("key")) if labelled else None
        yield from ((label if labelled and name == "value" else name, part) for name, part in value.items())
    else:
        for before, part in zip(chain([None], value), value, strict=False):
            yield (before if len(value) == 2 or (isinstance(before, str) and before.startswith("-")) else None), part


def _is_secret(name: object, value: Any) -> bool:
    if not isinstance(name, str) or len(name) > 80 or value is None or isinstance(value, bool):
        return False
    # A number with a name like `max_tokens` is a count.
    return _names_a_secret(name) or (not isinstance(value, int | float) and _names_a_secret(name.removesuffix("s")))


@lru_cache(maxsize=1000)
def _names_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name).lower()
    return names_a_password(name) or names_a_password(words) or bool(_ALSO_SECRET.fullmatch(words))


def _masked_text(text: str, secrets: Quotations) -> str:
    if text == _HIDDEN:
        return MASK
    return _JWT.sub(MASK, _URL_TAIL.sub(_masked_link, redact(without_spans(secrets.spans(text), text))))


def _masked_link(link: re.Match[str]) -> str:
    tail = _QUERY_FIELD.sub(lambda field: field[1] + MASK if _names_a_secret(field[1][:-1]) else field[0], link[2])
    return link[1] + _RANDOM.sub(MASK, tail)
