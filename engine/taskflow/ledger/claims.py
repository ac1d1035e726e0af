"""An attempt as the ledger knows it: the claim that starts it, and the outcome that ends it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Dialect, Text, TypeDecorator, cast, null

from taskflow.database.schema import db_now
from taskflow.hosting.keys import seal
from taskflow.ledger.requests import Hook
from taskflow.ledger.tables import ATTEMPT, Cause, runs


class Claim(NamedTuple):
    """One attempt at a run. Every later write names `token`, and so fails once the run has been claimed again."""

    run_id: int
    attempt: int
    token: int
    job: str
    queue: str
    priority: int
    arguments: str
    tries: int
    failures: int
    backoff: list[float]
    timeout: float
    hooks: list[Hook] | None
    gate: str | None
    rate_key: str | None
    keys: str | None
    order_key: str | None
    debounce_key: str | None
    message_options: str | None
    suspect: bool
    quarantined: bool
    needs_entry: bool
    in_maintenance: bool
    request_id: str | None
    trace: str | None
    parent_id: int | None
    step_id: int | None
    hook_of: int | None
    schedule: str | None
    slot: datetime | None
    expires_at: datetime | None
    #: The other runs of its batch.
    members: "tuple[Claim, ...] | None"

    @property
    def batch(self) -> "tuple[Claim, ...]":
        """All that its attempt is for."""
        return (self._replace(members=None), *self.members) if self.members else (self,)

    @property
    def is_undo(self) -> bool:
        return bool(self.hook_of and self.step_id)

    @property
    def last_try(self) -> bool:
        return self.failures + 1 >= self.tries


class _Backoff(TypeDecorator[list[float]]):
    """The runs of a job have the same, so it is read as text, and parsed once."""

    impl = Text
    cache_ok = True

    def process_result_value(self, value: str | None, dialect: Dialect) -> list[float] | None:
        return _parsed(value)

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], list[float] | None]:
        return _parsed  # which spares each row two calls


@lru_cache(maxsize=1000)
def _parsed(backoff: str | None) -> list[float] | None:
    return json.loads(backoff) if backoff else None


_READ = dict(runs.c.items(), backoff=cast(runs.c.backoff, _Backoff).label("backoff"))
CLAIM_COLUMNS = (runs.c.id, ATTEMPT, *(_READ[name] for name in Claim._fields[2:-1]), null().label("members"))


class Ending(StrEnum):
    DONE = "done"
    FAILED = "failed"
    PERMANENT = "failed for good"
    LOST = "lost"
    HANDED_BACK = "handed back"
    SUSPENDED = "suspended"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"


#: A run's end is dated back no further, since the tallies wait only so long for it.
MAX_BACKDATING = 1


class Timing(NamedTuple):
    """An attempt's start and end, in seconds from now. Its claim may come earlier, and its outcome is stored later."""

    start: float
    end: float


class Report(NamedTuple):
    """What an attempt has shown so far."""

    output: str = ""
    progress: int | None = None
    progress_of: int | None = None

    def columns(self) -> dict[str, Any]:
        return self._asdict() | {"output": seal(self.output) if self.output else None}


SILENT = Report()


@dataclass(frozen=True)
class Wait:
    """What wakes a suspended run, whichever comes first: the end of a step's parts, a time, or one of some signals.

    Beside `gathering`, a time or further parts wake it only through a step that is marked as awaited.
    """

    gathering: int | None = None
    until: datetime | None = None
    signals: tuple[str, ...] = ()


class FailedStep(NamedTuple):
    columns: dict[str, Any]
    took: float
    #: None if it has no further try of its own.
    backoff: float | None

    def row(self, *, stands: bool) -> dict[str, Any]:
        """Unless the failure `stands`, the job's next try calls the step again."""
        return self.columns | {
            "started_at": db_now(-self.took),
            "until": None if self.backoff is None else db_now(self.backoff),
            "finished_at": db_now() if stands and self.backoff is None else None,
        }


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended. The reason is stored in clear; the error, the traceback and the result are encrypted."""

    ending: Ending
    reason: str | None = None
    error: str | None = None
    traceback: str | None = None
    cause: Cause | None = None
    result: str | None = None
    #: Whether a result may follow, since `completing()` has ended the attempt.
    awaits_result: bool = False
    #: Whether none of the user's code has been called, so that the attempt need not count.
    unstarted: bool = False
    delay: float = 0
    wait: Wait = Wait()
    #: None keeps what the attempt last saved.
    report: Report | None = None
    #: Whether the job's thread may go on for a while, since the attempt was ended from outside.
    still_running: bool = False
    #: A step that has run out of time, which its own thread is in no state to record.
    failed_step: FailedStep | None = None
    #: Whether the run must have a process to itself next time, and whether its host must have no other such run then.
    suspect: bool = False
    quarantined: bool = False
    #: The shared limit, with its key, under which nothing is to start during the delay.
    postpones: tuple[str, str] | None = None
    #: For a batch that is not to be split, how each of its runs has ended.
    of_each: "tuple[Outcome, ...]" = ()
    #: The run's new `keys`, once its batch has been split.
    keys: str | None = None


def cut_short(claim: Claim, reason: str, *, suspect: bool = False) -> Outcome:
    """For an attempt that may have started, and is ended through no fault of its own. That costs no try."""
    if claim.members:  # which may differ in their tries
        of_each = tuple(cut_short(each, reason, suspect=suspect) for each in claim.batch)
        return replace(of_each[0], of_each=of_each)
    if claim.tries == 1:
        return Outcome(Ending.LOST, f"{reason} A run with one try never starts twice.", cause=Cause.LOST)
    return Outcome(Ending.HANDED_BACK, reason, suspect=suspect)


def lost_with_others(claim: Claim, reason: str) -> Outcome:
    """For an attempt that died with all the processes around it. A suspect pays again only if it was the only one."""
    if claim.suspect and not claim.quarantined:
        return replace(cut_short(claim, reason, suspect=True), quarantined=True)
    return Outcome(Ending.LOST, reason, cause=Cause.LOST, suspect=True)


def not_started(why: str) -> Outcome:
    return Outcome(Ending.HANDED_BACK, f"It did not start, since {why}.", unstarted=True)
