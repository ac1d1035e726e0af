"""The few places where a layer calls one above it."""

from typing import Generic, TypeVar

F = TypeVar("F")


class Seam(Generic[F]):
    """Holds one function, which `taskflow/__init__.py` hands down."""

    call: F
