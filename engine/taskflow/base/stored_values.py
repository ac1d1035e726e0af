"""Reading stored arguments and results without their types. A line of notes may stand before their JSON."""

import base64
import json
from contextlib import suppress
from typing import Any

from taskflow.base.masking import MAX_STORED_VALUES, secrets_among

# No parameter can have this name. A signal's value can, but is only one line.
NOTES = '{"$notes":'


def split_notes(stored: str) -> tuple[str, str]:
    return stored.partition("\n")[::2] if stored.startswith(NOTES) and "\n" in stored else ("", stored)


def as_json(stored: str) -> dict[str, Any]:
    return dict(json.loads(split_notes(stored)[1]))


def secrets_in(stored: str, name: str = "") -> list[str]:
    """Those of any stored JSON, with or without notes. `name` is that of the step or signal that it is the value of."""
    noted, values = split_notes(stored)
    typed = json.loads(noted)["$notes"].get("secrets", []) if noted else []
    for each in typed.copy():
        with suppress(ValueError):  # the notes do not say which of them are bytes
            typed.append(base64.b64decode(each, validate=True))
    value = json.loads(values)
    if isinstance(value, dict) and value.keys() == {"value"}:
        value = value["value"]
    # A step "reset password" may well return a user, whose fields have names of their own.
    is_flat = not any(isinstance(each, dict | list) for each in (value if isinstance(value, list) else [value]))
    return secrets_among({"secret notes": typed, name if is_flat else "": value}, most=MAX_STORED_VALUES)
