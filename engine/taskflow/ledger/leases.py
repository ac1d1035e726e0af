"""Leases: one row for each living process, and what the ledger shows of it and of its threads."""

import os
import secrets
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Update, bindparam, delete, exists, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow import clock
from taskflow.database import cause_of, transaction, upsert
from taskflow.database.naming import connection_name
from taskflow.database.schema import db_now
from taskflow.database.transactions import autocommit
from taskflow.hosting import settings
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.ledger.tables import RUNNING, leases, runs, state_is, stopping

log = BackgroundLog(__name__)
WORKER, BEAT, INLINE = "worker", "beat", "inline"
MAX_SKEW_SECONDS = 2

ALIVE = leases.c.expires_at > db_now()
#: Unless one has lapsed, a run can be abandoned only by a claim that has committed after its lease was deleted.
ANY_LAPSED = exists().where(~ALIVE)
ABANDONED = state_is(RUNNING) & ~exists().where(leases.c.id == runs.c.worker, ALIVE)
HAS_RUNS = exists().where(state_is(RUNNING), runs.c.worker == leases.c.id)


class Lease:
    """This process's own lease. Its details are what others need to know of it: see `Process`."""

    def __init__(self, kind: str, details: Mapping[str, Any] | None = None, *, seconds: float | None = None) -> None:
        self.id = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"
        self.kind = kind
        self.details = dict(details or {})
        self.seconds = seconds or settings().lease_seconds
        self.stored_details: dict[str, Any] = {}
        self._renewed = self._unbroken_since = float("-inf")

    @property
    def due(self) -> bool:
        return time.monotonic() - self._renewed >= self.seconds / 5 or self.details != self.stored_details

    @property
    def fresh(self) -> bool:
        """Whether it is safe to take on work: what is claimed under a lapsed lease is taken away again."""
        return time.monotonic() - self._renewed < self.seconds / 2

    @property
    def may_judge(self) -> bool:
        """Whether the database has worked long enough for every living process to have renewed."""
        return self.fresh and time.monotonic() - self._unbroken_since >= self.seconds / 2

    def renew(self) -> None:
        asked, before, details = time.monotonic(), clock.now(), self.details.copy()
        changes = {**self._renewal(), "details": details, "verdict": None, "blameless": False}
        row = upsert(leases).values(
            id=self.id, kind=self.kind, connection_name=connection_name(), started_at=db_now(), **changes
        )
        statement = row.on_conflict_do_update(index_elements=[leases.c.id], set_=changes)
        try:
            with autocommit() as connection:
                theirs = connection.execute(statement.returning(leases.c.renewed_at)).scalar_one()
        except Exception:
            self._unbroken_since = float("inf")
            raise
        if not self.fresh or self._unbroken_since == float("inf"):
            self._unbroken_since = time.monotonic()
        self._renewed, self.stored_details = asked, details
        self.details["clock_ahead"] = clock_ahead(before, theirs, clock.now())

    def release(self) -> None:
        """A run that is still in its name is handed back by the next rescue."""
        try:
            with transaction() as db:
                db.execute(delete(leases).where(leases.c.id == self.id, ~HAS_RUNS))
                db.execute(
                    self.ending(), {"given_cause": "shut down before the job had finished", "given_blameless": True}
                )
        except DBAPIError as error:
            log.warning("The lease could not be released, and will expire: %s", cause_of(error))

    def renewing(self) -> Update:
        """For its keeper. It returns whether a cancelled job has gone on for a whole lease."""
        long_ago = exists().where(stopping.c.worker == self.id, stopping.c.since < db_now(-self.seconds))
        return self._unended().values(self._renewal()).returning(long_ago)

    def ending(self) -> Update:
        """It takes a verdict, as `given_cause` and `given_blameless`."""
        ended = self._unended().values(expires_at=db_now(), verdict=bindparam("given_cause", None))
        return ended.values(blameless=bindparam("given_blameless", None)).returning(leases.c.id)

    def _renewal(self) -> dict[str, Any]:
        return {"renewed_at": db_now(), "expires_at": db_now(self.seconds)}

    def _unended(self) -> Update:
        return update(leases).where(leases.c.id == self.id, leases.c.verdict.is_(None))


def clock_ahead(before: datetime, theirs: datetime, after: datetime) -> int:
    """By how many seconds this host is surely ahead of a time that the database read between the other two."""
    ahead = max((before - theirs).total_seconds(), 0) + min((after - theirs).total_seconds(), 0)
    return round(ahead) if abs(ahead) > MAX_SKEW_SECONDS else 0


@dataclass(frozen=True)
class Process:
    """Among the details, any process may have `clock_ahead` and `troubles`.

    A worker has `threads`, `queues` (None for all), `jobs`, `kept_from`, `async_runs`, `async_jobs` and
    `isolated_jobs`, and may be `draining`.
    It has `start_seconds` while its start window is wider than usual.
    """

    id: str
    kind: str
    details: dict[str, Any]
    started_at: datetime
    renewed_at: datetime

    @property
    def host(self) -> str:
        return self.id.partition(":")[0]

    def is_async(self, job: str, suspect: bool) -> bool:
        """Whether such a run counts against its `async_runs`, and not its `threads`."""
        return job in self.details.get("async_jobs", ()) and not suspect

    def serves(self, queue: str) -> bool:
        working = self.kind == WORKER and not self.details.get("draining")
        return working and (not self.details["queues"] or queue in self.details["queues"])


def live_processes(db: Session, kind: str) -> list[Process]:
    columns = [leases.c[name] for name in Process.__annotations__]
    rows = db.execute(select(*columns).where(ALIVE, leases.c.kind == kind).order_by(leases.c.id))
    return [Process(*row) for row in rows]


def free_threads(queue: str, threads: int, busy: Counter[str], kept_from: Collection[str]) -> int:
    """How many more runs of a queue a process can start. The queues in `kept_from` leave one thread to the rest."""
    free = threads - busy.total()
    return min(free, threads - 1 - sum(busy[each] for each in kept_from)) if queue in kept_from else free


class Occupancy:
    """What the workers have room for, as the ledger shows it."""

    def __init__(self, db: Session, workers: Collection[Process]) -> None:
        self._threads: dict[str, Counter[str]] = defaultdict(Counter)
        self._async_runs = Counter[str]()
        by_id, kind = {each.id: each for each in workers}, runs.c["queue", "job", "suspect"]
        running = select(runs.c.worker, *kind).where(state_is(RUNNING), ~runs.c.awaits_limit)  # a batch counts once
        # No join: an empty table has no statistics, so PostgreSQL might start from the runs.
        of_its_run = (select(each).where(runs.c.id == stopping.c.run_id).scalar_subquery() for each in kind)
        for worker, queue, job, suspect in db.execute(running.union_all(select(stopping.c.worker, *of_its_run))):
            if worker in by_id and by_id[worker].is_async(job, suspect):
                self._async_runs[worker] += 1
            else:
                self._threads[worker][queue] += 1

    def has_a_free_thread(self, worker: Process) -> bool:
        return bool(self._threads[worker.id].total() < worker.details["threads"])

    def has_room(self, worker: Process, queue: str, *, is_async: bool) -> bool:
        details = worker.details
        if is_async:
            return bool(self._async_runs[worker.id] < details.get("async_runs", 0))
        return free_threads(queue, details["threads"], self._threads[worker.id], details.get("kept_from", ())) > 0
