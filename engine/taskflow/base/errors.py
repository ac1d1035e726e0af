"""The engine's exceptions.

A `Refused` is a sentence for the person who caused it, shown without a traceback. The others pass between a job and
the executor.
"""

from datetime import timedelta
from itertools import islice
from typing import Any, Protocol

from dramatiq.threading import Interrupt


class Refused(Exception):
    """What was asked cannot be done as things stand. The command line exits 1."""


class NotFound(Refused):
    """The thing does not exist, or the caller may not know that it does."""


class BadInput(Refused, ValueError):
    """What was asked is malformed: an argument, a setting or a definition. The command line exits 2."""


class Forbidden(Refused):
    """The caller may see the thing, but not do this to it."""


class Permanent(Exception):
    """Raise this to fail the run now, whatever tries it has left."""


class Skip(Exception):
    """Raise this to end the run as skipped. The text is the reason."""


class Shared(Protocol):
    """A `Limit`."""

    name: str

    @property
    def key(self) -> object: ...


class Postpone(Exception):
    """Raise this to put the run back in the queue for a while, at no cost in tries.

    With a `limit`, no other run under that limit starts meanwhile either.
    """

    seconds = 1.0
    limit: "Shared | None" = None

    def __init__(self, reason: str, *, seconds: float | timedelta, limit: "Shared | None" = None) -> None:
        if limit is not None and not hasattr(limit, "by"):
            raise TypeError(f"limit takes a Limit, not a {type(limit).__name__}.")
        self.limit = limit
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not seconds <= 366 * 86400:
            raise ValueError("A run can be postponed for up to a year.")
        super().__init__(reason)
        self.seconds = max(float(seconds), 0)  # as from `deadline - now`


class RunFailed(Exception):
    """Why a run has no result. The exception itself ended with its process, if there was one."""

    def __init__(
        self, run_id: int, reason: str, message: str | None, cause: str | None = None, state: str = "failed"
    ) -> None:
        super().__init__(run_id, reason, message, cause, state)
        self.run_id = run_id
        #: The exception's class name, or a sentence if the attempt timed out or lost its worker.
        self.reason = reason
        #: The exception's text, if there was one.
        self.message = message
        #: For code to match on: `timeout`, `lost`, `expired`, `no result`, or None if the job raised.
        self.cause = cause
        self.state = state

    def __str__(self) -> str:
        return f"{self.reason.rstrip('.')}: {self.message}" if self.message else self.reason


class PartsFailed(Permanent):
    """Some parts of a `gather` have no result. Unless it is caught, the run fails without another try."""

    def __init__(self, step: str, results: list[Any]) -> None:
        super().__init__(step, results)
        self.step = step
        #: As `allow_failures=True` would have returned them.
        self.results = results
        #: By each part's place in the list.
        self.failures = {place: each for place, each in enumerate(results) if isinstance(each, RunFailed)}

    def __str__(self) -> str:
        first = [f"Run {each.run_id} is {each.state}: {str(each)[:200]}" for each in islice(self.failures.values(), 3)]
        return f"{len(self.failures):,} of the {len(self.results):,} parts of {self.step!r} failed. {' '.join(first)}"


class Suspended(BaseException):
    """Unwinds a workflow whose pass is over, as when it has to wait. `except Exception` does not catch it."""


class Interrupted(Interrupt):
    """Raised inside a job whose attempt is over. `except Exception` does not catch it."""
