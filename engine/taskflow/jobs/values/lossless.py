"""What pydantic's JSON leaves out of a value: a time's zone, a secret's content, and bytes that are no text.

Notes on those travel beside the JSON, and put them back wherever they are nested.
"""

import base64
import copy
import dataclasses
import operator
from collections import deque
from collections.abc import Callable
from datetime import datetime, time, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

Notes = dict[str, Any]
_PLAIN = {str, int, float, bool, type(None)}


class Unstorable(ValueError):
    """Its text completes a sentence about the value. It never quotes the value."""


def zone_name(zone: tzinfo | None) -> str | None:
    """Its name in the time zone database, whether it is from zoneinfo, pytz or dateutil."""
    file = str(getattr(zone, "_filename", "")).rpartition("zoneinfo/")[2]
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or file
    try:
        return ZoneInfo(name).key if name else None
    except (ZoneInfoNotFoundError, ValueError):
        return None


def set_apart(value: Any) -> tuple[Any, Notes]:
    """Returns what pydantic can write, and the notes, which are empty for most values."""
    notes: Notes = {}

    def note(leaf: Any) -> Any:
        if _may_have_a_zone(leaf):
            key = zone_name(leaf.tzinfo)
            if leaf.tzinfo and not key and leaf.tzinfo.utcoffset(None) is None:
                raise Unstorable("has a time zone with neither a name nor a fixed offset. Use a ZoneInfo")
            zone = key and [key, _fold(leaf, ZoneInfo(key))]
            # By its wall time, since a set has no order.
            notes.setdefault("zones", {}).setdefault(_wall(leaf), []).append(zone)
        elif isinstance(leaf, Secret):
            raise Unstorable("holds a Secret[...], whose content JSON leaves out. Use SecretStr or SecretBytes")
        elif isinstance(leaf, SecretStr | SecretBytes):
            secret = leaf.get_secret_value()
            notes.setdefault("secrets", []).append(secret if isinstance(secret, str) else _encoded(secret))
        elif isinstance(leaf, bytes) and leaf.decode(errors="replace").encode() != leaf:
            notes.setdefault("bytes", []).append(_encoded(leaf))
            return _encoded(leaf).encode()
        return leaf

    writable = _mapped(value, note)
    if not any(zone for zones in notes.get("zones", {}).values() for zone in zones):
        notes.pop("zones", None)
    return writable, notes


def put_back(value: Any, notes: Notes) -> Any:
    secrets, binary = iter(notes.get("secrets", ())), set(notes.get("bytes", ()))
    zones = {wall: iter(each) for wall, each in notes.get("zones", {}).items()}

    def restore(leaf: Any) -> Any:
        if _may_have_a_zone(leaf) and (zone := next(zones.get(_wall(leaf), iter(())), None)):
            return leaf.replace(tzinfo=ZoneInfo(zone[0]), fold=zone[1])
        if isinstance(leaf, SecretStr | SecretBytes) and (secret := next(secrets, None)) is not None:
            return type(leaf)(secret if isinstance(leaf, SecretStr) else base64.b64decode(secret))  # type: ignore[arg-type]
        if isinstance(leaf, bytes) and leaf.decode("latin-1") in binary:
            return base64.b64decode(leaf)
        return leaf

    return _mapped(value, restore)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value with each leaf changed. What holds no changed leaf is not copied."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        parts = [each for item in value.items() for each in item]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        parts = list(value)
    elif names := field_names(value):
        parts = [getattr(value, name) for name in names]
    else:
        return change(value)
    changed = [_mapped(each, change) for each in parts]
    return value if all(map(operator.is_, parts, changed)) else rebuilt(value, changed)


def field_names(value: Any) -> list[str]:
    if isinstance(value, BaseModel):
        return [*type(value).model_fields, *(value.model_extra or ())]
    return [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(type(value)) else []


def rebuilt(like: Any, parts: list[Any]) -> Any:
    if isinstance(like, list | tuple | set | frozenset | deque):
        return getattr(like, "_make", type(like))(parts)
    made = copy.copy(like)
    if isinstance(made, dict):
        made.clear()
        made.update(zip(parts[::2], parts[1::2], strict=True))
    else:
        extra = made.model_extra or {} if isinstance(made, BaseModel) else {}
        for name, part in zip(field_names(like), parts, strict=True):
            if name in extra:
                extra[name] = part
            else:
                object.__setattr__(made, name, part)  # it may be frozen
    return made


def _may_have_a_zone(leaf: Any) -> bool:
    """A time of day in a named zone has no offset, so JSON makes it a naive one."""
    return isinstance(leaf, time) or (isinstance(leaf, datetime) and leaf.tzinfo is not None)


def _fold(instant: datetime | time, zone: ZoneInfo) -> int:
    """Which of its wall time's two readings it is."""
    if isinstance(instant, time) or isinstance(instant.tzinfo, ZoneInfo):
        return instant.fold
    return int(instant.replace(tzinfo=zone, fold=0).utcoffset() != instant.utcoffset())


def _wall(instant: datetime | time) -> str:
    return instant.replace(tzinfo=None).isoformat()


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
