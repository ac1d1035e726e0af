"""What an attempt's own process tells its worker."""

from collections.abc import Collection
from dataclasses import dataclass

from taskflow.ledger.claims import Outcome


@dataclass(frozen=True)
class Ready:
    """It is answered with the claim."""

    pid: int
    connection_name: str


@dataclass(frozen=True)
class MayStart:
    """It is answered with the end of the start window, by `time.monotonic`, which all processes share."""


@dataclass(frozen=True)
class Mask:
    """It is answered, so that nothing is printed before the worker knows."""

    passwords: Collection[str]


@dataclass(frozen=True)
class News:
    progress: tuple[int | None, int | None]
    failures: int
    trace: str | None
    stored: str | None
    has_undos: bool


@dataclass(frozen=True)
class IfOverdue:
    """Its outcome, should it be killed for its next deadline. A job that holds the GIL leaves no way to say so then."""

    outcome: Outcome


@dataclass(frozen=True)
class Ended:
    outcome: Outcome
    still_running: bool
    #: That of its own code, if the arguments did not fit it.
    misfit_shape: str | None
