"""A pool for PostgreSQL that grows while the server has room, and whose threads take turns when it has not."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty
from typing import Any, cast

from sqlalchemy import Dialect, Pool

from taskflow.base.deadlines import awake_seconds
from taskflow.database.errors import cause_of
from taskflow.database.full_server import Wait, fullness, refusal_in, retry_seconds
from taskflow.database.postgresql import LIMITS, POOLED, ask, is_trusted, note_use

#: A server that is fuller than the first keeps the rest for the web's requests, and for processes that are starting.
#: Each reason to think that no turn will come moves a thread on by one.
SHARES = (0.85, 0.93, math.inf)
CROWDED = "the server's last connections are left to others"
#: A thread that holds a connection already may be what the others are waiting for.
NESTED_SECONDS = 30
#: How often a thread looks whether it may connect, and how often one does that only waits to be first.
_LOOK_SECONDS, _REST_SECONDS = 0.1, 1
#: To ask costs the server a process, so a pool that can work on asks this many times less often.
_LEISURE = 4
_REMEMBERED_SECONDS = 2
#: Where the `info` of a connection says that it was taken from what a crowded server leaves to others.
_FOR_ONCE = "taskflow.for_once"
_TIMED_OUT = "timeout expired"


@dataclass(frozen=True)
class Sizing:
    #: How many stay open when none is needed.
    kept: int
    #: How long one more stays open after all were last needed at once, in `awake_seconds`. To connect is slow
    #: just when the GIL is busy.
    linger: float
    #: How long a thread waits at most.
    deadline: float
    #: How long it waits for its turn before it opens one more.
    patience: float = 0
    #: No turn is expected once no connection has come back for this long. With None, it takes whatever the server has.
    stalled_after: float | None = None
    #: The limits that the caller is about to set. Those who have some are the upkeep, and come before the web.
    limits: object = None


#: A thread's id, in a new tuple for each time that it takes a connection.
_Taker = tuple[int]


class ElasticPool(Pool):
    """It holds no lock, so a thread that is interrupted at any point stops no other."""

    #: Under this module's name, what SQLAlchemy says of each connection would be logged at the engine's level.
    _sqla_logger_namespace = "sqlalchemy.pool.ElasticPool"

    def __init__(self, creator: Any, sizing: Callable[[], Sizing], **options: Any) -> None:
        super().__init__(creator, **options)
        self._sizing = sizing
        self._idle: list[Any] = []
        #: The thread that took each of the others.
        self._lent: dict[Any, _Taker] = {}
        self._unused: dict[Any, _Taker] = {}
        self._line: deque[Wait] = deque()
        #: Those in the line who are connecting.
        self._opening: set[Wait] = set()
        self._needed_at = self._returned_at = self._retry_at = 0.0
        self._last_refusal = ""
        self._is_disposed = self._gives_way = False
        self._pid = os.getpid()

    def size(self) -> int:
        return len(self._idle) + len(self._lent)

    def borrow(self) -> Any:
        """For one statement: the record that has just come back, if nobody waits and it needs nothing done to it.

        To check one out and in again would take a sixth of a dispatch's time.
        """
        try:
            record, limits = self._idle[-1], self._sizing().limits
            is_ready = record.info.get(LIMITS) is limits and not record._is_hard_or_soft_invalidated()
            if self._line or not is_ready:
                return None
            self._idle.remove(record)
        except (IndexError, ValueError):  # there is none, or another thread was quicker
            return None
        self._lend(record)
        if limits or is_trusted(record):  # whoever has limits tries again by itself, and so tests none
            return record
        self._keep(record)
        return None

    def give_back(self, record: Any) -> None:
        """What was borrowed, with no transaction open on it."""
        if record.dbapi_connection:
            note_use(record.dbapi_connection, record)
        if self._line or self._gives_way or self._is_disposed or not record.dbapi_connection:
            self._do_return_conn(record)
        else:
            self._keep(record)

    def open_one(self) -> None:
        """Unless it has one. Of its failures, only a refusal is the caller's concern."""
        try:
            if not self.size():
                record: Any = self._create_connection()
                record.close() if self.size() else record.checkin(_fairy_was_created=False)
        except Exception as error:
            if refusal_in(error):
                raise

    def shrink(self, least: int = 0) -> None:
        """Close the idle connections that have not been needed of late. From one thread, every so often."""
        # A thread that was interrupted as it took one has never checked it out, and will never return it.
        unused, self._unused = self._unused, {it: by for it, by in self._lent.copy().items() if not it.in_use}
        for record in [each for each, taker in unused.items() if self._unused.get(each) is taker]:
            self._lent.pop(record, None)  # if it was only slow, the record comes back as any other
        sizing = self._sizing()
        while self.size() > least and self._has_too_many(sizing) and self._close_one():
            pass

    def give_way(self) -> None:
        """For a crowded server: keep one connection at most of those that are idle, or else close the next one back."""
        self._refused(CROWDED)
        self._gives_way = not self._idle
        while self.size() > 1 and self._close_one():
            pass

    def dispose(self) -> None:
        self._is_disposed = True
        while self._close_one():
            pass

    def recreate(self) -> "ElasticPool":
        options = {"_dispatch": self.dispatch, "dialect": self._dialect, "reset_on_return": self._reset_on_return}
        return ElasticPool(self._creator, self._sizing, **options)

    def status(self) -> str:
        return f"{len(self._idle)} idle, {len(self._lent)} in use, {len(self._line)} waiting"

    @property
    def _refusal(self) -> str:
        """Why it could not grow, unless that is too long ago to mean anything."""
        return self._last_refusal if time.monotonic() < self._retry_at + _REMEMBERED_SECONDS else ""

    def _refused(self, cause: str) -> None:
        rest = retry_seconds() * (_LEISURE if cause == CROWDED and self.size() else 1)
        self._last_refusal, self._retry_at = cause, time.monotonic() + rest

    def _do_get(self) -> Any:
        sizing = self._sizing()
        record = (not self._line and self._take(sizing)) or self._wait_for_one(sizing)
        if record.dbapi_connection.autocommit:  # as a lone statement leaves it, for the next of its kind
            record.dbapi_connection.autocommit = False
        return record

    def _do_return_conn(self, record: Any) -> None:
        if os.getpid() != self._pid:  # it is the parent's, which would lose it too
            return
        self._returned_at = time.monotonic()
        if not self._idle:
            self._needed_at = awake_seconds()
        sizing = self._sizing()
        gives_way = (self._gives_way or record.info.get(_FOR_ONCE)) and self.size() > max(sizing.kept, 1)
        self._gives_way = False
        is_kept = not (gives_way or self._is_disposed or self._has_too_many(sizing))
        self._lent.pop(record, None)
        if is_kept and record.dbapi_connection:
            self._idle.append(record)
        else:
            record.close()
        self._wake_the_first()

    def _keep(self, record: Any) -> None:
        self._lent.pop(record, None)
        self._idle.append(record)
        self._wake_the_first()

    def _lend(self, record: Any) -> Any:
        self._lent[record] = (threading.get_ident(),)
        if not self._idle:
            self._needed_at = awake_seconds()
        return record

    def _has_too_many(self, sizing: Sizing) -> bool:
        return self.size() > sizing.kept and awake_seconds() >= self._needed_at + sizing.linger

    def _close_one(self) -> bool:
        try:
            self._idle.pop(0).close()
        except IndexError:
            return False
        return True

    def _take(self, sizing: Sizing, *, whichever: bool = False) -> Any:
        """The last one back that has the caller's limits, and so its prepared statements. Else a new one may be due."""
        fitting = [each for each in self._idle.copy() if each.info.get(LIMITS) is sizing.limits]
        others = self._idle if whichever or self.size() + len(self._opening) >= sizing.kept else []
        for record in reversed(others + fitting):
            with suppress(ValueError):  # another thread was quicker
                self._idle.remove(record)
                if not record._is_hard_or_soft_invalidated():
                    return self._lend(record)
                record.close()
        return None

    def _wait_for_one(self, sizing: Sizing) -> Any:
        is_nested = (threading.get_ident(),) in self._lent.copy().values()
        give_up = awake_seconds() + (min(sizing.deadline, NESTED_SECONDS) if is_nested else sizing.deadline)
        wait = Wait()
        try:
            (self._line.appendleft if is_nested else self._line.append)(wait)
            # The one may have only itself to blame, and the other reports for itself.
            with nullcontext() if is_nested or sizing.limits else wait:
                while True:
                    is_first = self._first() is wait
                    if is_first and (record := self._take(sizing, whichever=bool(self._refusal))):
                        return record
                    may_ask = is_first or is_nested or not self._refusal
                    if may_ask and (record := self._grow(sizing, wait, is_nested)):
                        return record
                    wait.note(self._refusal)
                    if wait.is_called_off or (awake_seconds() >= give_up and not (is_first and self._idle)):
                        driver = cast(Dialect, self._dialect).loaded_dbapi
                        raise driver.OperationalError(f"No connection came free: {self._refusal or 'all are in use'}")
                    with suppress(Empty):
                        wait.bell.get(timeout=_LOOK_SECONDS if may_ask else _REST_SECONDS)
        finally:
            with suppress(ValueError):
                self._line.remove(wait)
            self._opening.discard(wait)
            self._wake_the_first()

    def _grow(self, sizing: Sizing, wait: Wait, is_nested: bool) -> Any:
        now, is_extra = time.monotonic(), self.size() + len(self._opening) >= sizing.kept
        share = self._share(sizing, now - max(wait.since, self._returned_at), is_nested) if is_extra else math.inf
        is_entitled = not sizing.deadline or (self._refusal == CROWDED and share == math.inf)
        if (is_extra and now < wait.since + sizing.patience) or (now < self._retry_at and not is_entitled):
            return None
        if self._refusal:
            self._retry_at = now + retry_seconds()  # so that one thread at a time asks
        try:
            self._opening.add(wait)
            self._wake_the_first()
            record: Any = self._create_connection()
            if not _fits(record, share):
                self._refused(CROWDED)
                return None
            if share == SHARES[0] or not sizing.stalled_after:  # which shows that there is room again
                self._last_refusal, self._retry_at = "", 0
            record.info[_FOR_ONCE] = is_extra and bool(self._refusal)
            return self._lend(record)
        except Exception as error:
            # A server that is too busy to take one more in time is no outage, while the jobs have others.
            is_slow = sizing.stalled_after and not sizing.limits and self.size() and _TIMED_OUT in str(error)
            if refusal := cause_of(error) if is_slow else refusal_in(error):
                self._refused(refusal)
                return None
            if spare := self._take(sizing, whichever=True):  # as when only a new login fails
                return spare
            raise
        finally:
            self._opening.discard(wait)

    def _share(self, sizing: Sizing, without_a_return: float, is_nested: bool) -> float:
        """How full the server may be with one more."""
        if sizing.stalled_after is None or is_nested:
            return math.inf
        is_stalled = without_a_return >= sizing.stalled_after
        has_none = not self.size() and not self._opening
        return math.inf if is_stalled and sizing.limits else SHARES[is_stalled + has_none]

    def _first(self) -> Wait | None:
        return next((each for each in self._line.copy() if each not in self._opening and each.goes_on()), None)

    def _wake_the_first(self) -> None:
        if self._line and (first := self._first()):
            first.bell.put(None)


def _fits(record: Any, share: float) -> bool:
    """It closes one that does not. Only a connection that is made already counts for those who ask at the same time."""
    fits = False
    try:
        fits = share == math.inf or record.info[POOLED] or fullness(partial(ask, record.dbapi_connection)) <= share
    finally:
        if not fits:
            record.close()
    return fits
