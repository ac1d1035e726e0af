"""Asking the ledger whether runs have ended: one thread and one connection, for all who wait in a process."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any
from weakref import WeakSet

from sqlalchemy import Row

from taskflow.database import OUTAGES, reading
from taskflow.database.pools import Pool
from taskflow.database.schema import among
from taskflow.history import get_runs
from taskflow.hosting.current import per_host
from taskflow.jobs.results import ENDINGS
from taskflow.ledger.tables import runs

THREAD = "results"
MIN_REST_SECONDS, MAX_REST_SECONDS = 0.005, 0.25
DEADLINE_SECONDS = 5
#: The thread and its connection stay for this long after the last waiter, so that the next need not connect.
IDLE_SECONDS = 5
_OF_THESE = ENDINGS.where(among(runs.c.id, "ids"))
_pollers: WeakSet["Poller"] = WeakSet()


class Waiter:
    """One wait for one run."""

    def __init__(self, run_id: int, patience: float, on_answer: Callable[[], object]) -> None:
        self.run_id, self.patience = run_id, patience
        self.began = self.look_at = self.may_look_at = time.monotonic()
        self.until = self.began + patience
        self.is_answered = False
        #: The run's ending, or what to raise. None if there is no such run.
        self.answer: Row[*tuple[Any, ...]] | Exception | None = None
        #: What kept the last look from the ledger.
        self.outage: Exception | None = None
        self._on_answer = on_answer

    def give(self, answer: Row[*tuple[Any, ...]] | Exception | None) -> None:
        if not self.is_answered:
            self.answer, self.is_answered = answer, True
            self._on_answer()

    def rest(self, outage: Exception | None = None) -> None:
        """The longer it has waited, the less a delay matters. Half way through, it joins a look that others need."""
        now, self.outage = time.monotonic(), outage
        seconds = min(MIN_REST_SECONDS + (now - self.began) / 10, MAX_REST_SECONDS)
        self.look_at = now + seconds if outage else min(now + seconds, self.until)
        self.may_look_at = min(now + seconds / 2, self.look_at)


def look_for(waiters: Collection[Waiter]) -> None:
    """Answer those whose run has ended or is gone, and those whose time is up."""
    now = time.monotonic()
    with reading() as db:
        rows = {row.id: row for row in db.execute(_OF_THESE, {"ids": list({each.run_id for each in waiters})})}
        pending = {run_id for run_id, row in rows.items() if row.pending}
        late = {each.run_id for each in waiters if each.until <= now} & pending
        explained = {run.id: run for run in get_runs(db, list(late))}
    for each in waiters:
        if each.run_id not in pending:
            each.give(rows.get(each.run_id))
        elif each.until <= now and (run := explained.get(each.run_id)):
            why = f"Run {run.id} is still {run.state} after {each.patience:g} s. {run.reason or ''}"
            each.give(TimeoutError(why.strip()))
        else:
            each.rest()


class Poller:
    """Its thread runs only while somebody waits, and goes on through an outage."""

    def __init__(self) -> None:
        self.pool = Pool(DEADLINE_SECONDS, plan_once=True)
        self._idle_seconds: float = IDLE_SECONDS
        self.start_afresh()
        _pollers.add(self)

    def start_afresh(self) -> None:
        """Also in a forked child, which has neither the thread nor the waiters."""
        self._waiters: set[Waiter] = set()
        self._is_running = False
        # Plain locks, which an interrupted job cannot leave half taken, as it could an Event's.
        self._lock, self._bell = threading.Lock(), threading.Lock()

    @contextmanager
    def serving(self, waiter: Waiter) -> Iterator[None]:
        """It never blocks."""
        try:
            with self._lock:
                self._waiters.add(waiter)
                if not self._is_running:
                    threading.Thread(target=Context().run, args=(self._run,), name=THREAD, daemon=True).start()
                    self._is_running = True
            self._ring()
            yield
        finally:
            self._waiters.discard(waiter)

    def close(self) -> None:
        """The host has changed. Those who wait already still hear from the ledger that has their runs."""
        self._idle_seconds = 0
        self._ring()

    def _ring(self) -> None:
        with self._lock:
            if self._bell.locked():
                self._bell.release()

    def _run(self) -> None:
        needed_at = time.monotonic()
        with self.pool.in_use():
            while True:
                now = time.monotonic()
                if waiters := [each for each in self._waiters.copy() if not each.is_answered]:
                    needed_at, next_at = now, min(each.look_at for each in waiters)
                    if next_at <= now:
                        _look_through_an_outage([each for each in waiters if each.may_look_at <= now])
                elif (next_at := needed_at + self._idle_seconds) <= now and self._may_end():
                    return
                del waiters  # with their results
                self._bell.acquire(timeout=max(next_at - time.monotonic(), 0))

    def _may_end(self) -> bool:
        self.pool.close()
        with self._lock:
            self._is_running = any(not each.is_answered for each in self._waiters.copy())
            return not self._is_running


def _look_through_an_outage(waiters: Collection[Waiter]) -> None:
    try:
        look_for(waiters)
    except OUTAGES as outage:
        for each in waiters:
            each.rest(outage)
    except Exception as error:
        for each in waiters:
            each.give(error)


@per_host
def poller() -> Poller:
    return Poller()


def _before_fork() -> None:
    """A child would believe that it holds the locks of an open connection to SQLite."""
    for each in list(_pollers):
        each.pool.close()


def _after_fork() -> None:
    for each in list(_pollers):
        each.start_afresh()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
