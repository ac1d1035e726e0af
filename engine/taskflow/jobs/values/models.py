"""Recognising an ORM's models among arguments or annotations, with no import of that ORM."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import get_args

#: SQLAlchemy's mark on a mapped class, and Django's.
_MARKS = ("__mapper__", "_default_manager")


def model_in(given: object, depth: int = 3) -> str | None:
    """The name of the first that it is or holds. Nothing here makes a query."""
    kind = (
        given if isinstance(given, type) else given.__class__
    )  # a lazy object, as `request.user`, gives what it wraps
    if any(hasattr(kind, mark) for mark in _MARKS):
        return f"model {kind.__name__}"
    if hasattr(kind, "as_manager"):
        return "QuerySet"
    held: Collection[object] = given if isinstance(given, list | tuple | set | frozenset) else get_args(given)
    held = given.values() if isinstance(given, Mapping) else held
    return next(filter(None, (model_in(each, depth - 1) for each in islice(held, 100 if depth else 0))), None)
