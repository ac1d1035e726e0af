"""The pool that the caller has chosen in place of the one which jobs and requests share."""

from contextvars import ContextVar
from typing import Any

chosen_pool: ContextVar[Any] = ContextVar("pool", default=None)


def in_upkeep() -> bool:
    """Whether the caller has chosen one, as a service loop does."""
    return chosen_pool.get() is not None
