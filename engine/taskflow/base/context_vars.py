"""Setting a context variable for a block."""

from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class Bound(Generic[T]):
    """A class, since a generator takes several times as long, and each attempt enters some."""

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *_: object) -> None:
        self._variable.reset(self._token)
