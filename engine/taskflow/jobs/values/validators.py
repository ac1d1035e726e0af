"""Whether it was one of the app's validators that refused a value.

If one raises a `ValidationError`, say from a model that it reads a file with, pydantic reports that as if the value did
not fit its type. So the value is read once more, by a schema in which that cannot happen.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator

_FUNCTIONS = ("function-after", "function-before", "function-plain")
#: A class's settings that refuse values, and are lost with it. Unknown fields are told by their errors instead.
_RULES = {"strict", "str_max_length", "str_min_length"}


class RefusedByValidator(Exception):
    """That may come of the time, or of what it looks up."""


class Validators:
    def __init__(self, schema: Any) -> None:
        self._found = self._has_rules = False
        bare = self._bare(schema)
        self._reader = SchemaValidator(bare) if self._found and not self._has_rules else None

    def have_refused(self, written: str, *, by_alias: bool) -> bool:
        """Of values that were refused. In doubt, it was their types."""
        if self._reader is None:
            return False
        try:
            self._reader.validate_json(written, by_alias=by_alias, by_name=True)
        except Exception as error:
            return isinstance(error, RefusedByValidator)
        return True

    def _bare(self, schema: Any) -> Any:
        """The validators that come before a type stay, since they make what it is given."""
        if type(schema) in (list, tuple):
            return type(schema)(map(self._bare, schema))
        if type(schema) is not dict:
            return schema
        kind, made = schema.get("type"), {name: self._bare(each) for name, each in schema.items()}
        function = made["function"].get("function") if kind in _FUNCTIONS and type(made["function"]) is dict else None
        module = str(getattr(getattr(function, "func", function), "__module__", ""))
        if function and not module.startswith("pydantic"):
            self._found = True
            if kind == "function-after":
                return _inner(made)
            made["function"]["function"] = partial(_telling, function)
        if kind in ("model", "dataclass"):  # for a class, pydantic would use the validator that it has already
            self._has_rules |= not _RULES.isdisjoint(name for name, on in made.get("config", {}).items() if on)
            return _inner(made)
        return made


def _inner(schema: dict[str, Any]) -> dict[str, Any]:
    """Under the name by which other schemas know the outer one."""
    return {"type": "chain", "steps": [schema["schema"]]} | ({"ref": schema["ref"]} if "ref" in schema else {})


def _telling(validator: Callable[..., Any], *given: Any) -> Any:
    try:
        return validator(*given)
    except ValidationError:
        raise RefusedByValidator from None
