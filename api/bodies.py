"""Request bodies: JSON, within stated limits."""

import json
import math
from typing import Any

from flask import Request
from werkzeug.exceptions import BadRequest

from shared.errors import Invalid

MAX_BODY_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_FIELDS = 100
MAX_DIGITS = 30


class JsonRequest(Request):
    def get_json(self, force: bool = False, silent: bool = False, cache: bool = True) -> Any:
        """The body as an object, whatever its Content-Type says. No body is an empty object."""
        body = self.json_value(empty={})
        if not isinstance(body, dict) or len(body) > MAX_FIELDS:
            raise Invalid("body", f"It must be a JSON object, of at most {MAX_FIELDS} fields.")
        return body

    def json_value(self, *, empty: Any) -> Any:
        """The body as any JSON value, or `empty` if there is none."""
        data = self.get_data()
        try:
            body = json.loads(data, parse_int=_integer) if data.strip() else empty
        except RecursionError:
            raise _too_deep() from None
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise BadRequest(f"The body is not valid JSON: {error}.") from None
        if _depth(body) > MAX_DEPTH:
            raise _too_deep()
        return body


def _integer(digits: str) -> int | float:
    # As infinity it fails validation under its field's name, and costs no long conversion.
    return int(digits) if len(digits) <= MAX_DIGITS else math.inf


def _depth(body: Any) -> int:
    depth, level = 0, [body]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
    return depth


def _too_deep() -> Invalid:
    return Invalid("body", f"It is nested more than {MAX_DEPTH} levels deep.")
