"""A test's own ledger, whose runs are executed when the test asks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import Engine, event, func, select
from sqlalchemy.exc import DBAPIError

from taskflow import clock
from taskflow.base.errors import Refused
from taskflow.beat.planning import Beat
from taskflow.database import engine, host_sessions, in_a_transaction, open_transaction, reading
from taskflow.database.host_work import is_active, open_sessions
from taskflow.database.joining import is_joined, prepare_to_write
from taskflow.database.pools import has_only_the_tests_connection
from taskflow.history import Run, RunFilter, attempts_of, get_run, list_runs
from taskflow.hosting import Host, adopt
from taskflow.hosting.keys import unseal
from taskflow.jobs.definition import Job, known_jobs, known_shapes
from taskflow.ledger.backlog import DUE, EXPIRED, READY, of_jobs
from taskflow.ledger.batches import outcomes_of
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.leases import BEAT, Lease
from taskflow.ledger.misfits import may_fit
from taskflow.ledger.order import IS_NEXT
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.tables import HOLDS, LIVE, QUEUED, runs, state_is
from taskflow.ledger.waking import WAIT_IS_OVER, wake
from taskflow.migrations import for_tests, migrate, pending_migrations
from taskflow.schedule import schedule
from taskflow.schedule.loading import load
from taskflow.schedule.tables import entries
from taskflow.testing.safeguards import emptied_afterwards, may_use_a_shell
from taskflow.worker.inline import attempt_in_caller, monitored

#: A job that queues itself would otherwise never let a test end.
MAX_ATTEMPTS = 10_000
#: Makes the exception that fails a test.
Failure = Callable[[str], BaseException]


class Ledger:
    """Nothing is executed until the test says so, and then in its thread. Order and batches apply, and no limit."""

    def __init__(self, failure: Failure = AssertionError) -> None:
        self._failure = failure
        self._beat = Beat(schedule.entries(), Lease(BEAT))

    def allow_shell(self, *entries: str) -> None:
        """Let these entries, or all, execute their shell commands in this test. Otherwise their runs are skipped."""
        if unknown := set(entries) - schedule.entries().keys():
            raise ValueError(f"No entry is named {min(unknown)!r}.")
        may_use_a_shell.update(entries or schedule.entries())

    def dispatched(self, job: Job[...] | str) -> list[dict[str, Any]]:
        """The arguments of each run of the job, oldest first, whatever has become of it."""
        host_sessions.refuse_outer_transaction()
        found = known_jobs()[job] if isinstance(job, str) else job
        with reading() as db:
            stored = select(runs.c.arguments).where(runs.c.job == found.name, runs.c.arguments.is_not(None))
            return [found.signature.load(unseal(each)) for each in db.scalars(stored.order_by(runs.c.id))]

    def runs(self, job: Job[...] | str | None = None, *, state: str | None = None) -> list[Run]:
        """Oldest first."""
        host_sessions.refuse_outer_transaction()
        only = RunFilter(job=job.name if isinstance(job, Job) else job, state=state)
        with reading() as db:
            return list_runs(db, only, limit=sys.maxsize)[::-1]

    def work(self, *, allow_failures: bool = False, replay: bool = False) -> list[Run]:
        """Execute all that is due now, and what that queues. An attempt that fails, or is held, fails the test.

        With `replay`, a workflow starts a new pass after every step, and is held if that differs from the last.
        """
        _refuse_to_work_beside_the_tests_writes()
        ids: dict[int, None] = {}
        with host_sessions.refreshing(), monitored(may_kill=False) as monitor:
            for _ in range(MAX_ATTEMPTS):
                if (run_id := _next_due()) is None:
                    with reading() as db:
                        return [get_run(db, each) for each in ids]
                ids[run_id] = None
                attempt = attempt_in_caller(run_id, monitor, one_step_a_pass=replay)
                for claim, outcome in (
                    outcomes_of(attempt.claim, attempt.outcome) if attempt and attempt.outcome else ()
                ):
                    ids[claim.run_id] = None
                    if not allow_failures and (trouble := _trouble(claim.run_id, outcome)):
                        raise self._failure(trouble)
        raise self._failure(f"Runs were still due after {MAX_ATTEMPTS:,} attempts.")

    def advance(self, *, allow_failures: bool = False, replay: bool = False, **duration: float) -> list[Run]:
        """Let time pass, as in `advance(hours=2)`, with a beat and a worker at work. Only TaskFlow's clock moves."""
        if (length := timedelta(**duration)) < timedelta():
            raise ValueError("Time can only be moved on.")
        _refuse_to_work_beside_the_tests_writes()
        until, worked = clock.now() + length, dict[int, Run]()
        while True:
            self._beat.tick()
            worked |= {each.id: each for each in self.work(allow_failures=allow_failures, replay=replay)}
            if clock.now() >= until:
                return list(worked.values())
            clock.shift += max(min([until, *_coming()]) - clock.now(), timedelta())


@contextmanager
def fresh_ledger(
    host: Host, folder: Path, failure: Failure = AssertionError, *, keep: bool = False
) -> Iterator[Ledger]:
    """With `keep`, it holds what this test has written already."""
    event.listen(Engine, "before_cursor_execute", _use_the_engines_clock, retval=True)
    emptied_afterwards.append(host)
    try:
        with host.testing(folder):
            adopt(host)
            load()
            with _in_the_frameworks_database() if has_only_the_tests_connection() else _in_the_apps_database(keep):
                yield Ledger(failure)
    finally:
        emptied_afterwards.pop()
        may_use_a_shell.clear()
        event.remove(Engine, "before_cursor_execute", _use_the_engines_clock)
        clock.shift = timedelta()
        adopt(host)


@contextmanager
def _in_the_apps_database(keep: bool) -> Iterator[None]:
    for_tests.refuse_another_than_the_apps()
    written_to = for_tests.claim()
    if pending_migrations():
        migrate()
    if not (keep and written_to):
        for_tests.clean_up()
    try:
        yield
    finally:
        host_sessions.release_locks()
        if not pending_migrations():
            for_tests.clean_up()


@contextmanager
def _in_the_frameworks_database() -> Iterator[None]:
    """It was made and migrated for the tests, so all that it holds is theirs."""
    for_tests.erase()
    try:
        yield
    finally:
        with suppress(DBAPIError, engine().dialect.loaded_dbapi.Error):  # the test has broken its transaction
            for_tests.erase()


def _refuse_to_work_beside_the_tests_writes() -> None:
    """Or the test would pass with its job never executed, or wait for its own lock."""
    host_sessions.refuse_outer_transaction()
    if any(is_joined(db) and is_active(db) for db in open_sessions()):
        raise Refused(
            "A dispatch or a signal has joined the app's session, so `ledger` cannot see it until that commits. "
            "Commit the session first, or roll it back."
        )
    if in_a_transaction() and not open_transaction():
        raise Refused("No job starts before the app's transaction commits, so call `ledger` after that block.")
    prepare_to_write()


def _use_the_engines_clock(_connection: Any, _cursor: Any, statement: str, parameters: Any, *_: Any) -> tuple[str, Any]:
    """SQLite's statements do already."""
    moved = f"timestamptz '{clock.now().isoformat()}' + "
    return statement.replace("statement_timestamp() + ", moved), parameters


def _next_due() -> int | None:
    wake(WAIT_IS_OVER)
    due = select(runs.c.id).where(state_is(QUEUED), (READY & NOT_PAUSED & IS_NEXT) | EXPIRED, of_jobs(known_jobs()))
    due = due.where(may_fit(known_shapes()) | EXPIRED)
    with reading() as db:
        return next(iter(db.scalars(due.order_by(runs.c.priority.desc(), runs.c.run_at, runs.c.id).limit(1))), None)


def _coming() -> list[datetime]:
    """The next slot, and the next run to fall due."""
    slot = select(func.min(entries.c.next_slot)).where(entries.c.next_slot > clock.now())
    with reading() as db:
        found = (db.scalar(slot), db.scalar(select(func.min(runs.c.run_at)).where(LIVE, ~DUE)))
    return [each for each in found if each]


def _trouble(run_id: int, outcome: Outcome) -> str | None:
    if outcome.ending not in (Ending.FAILED, Ending.PERMANENT) and outcome.cause not in HOLDS:
        return None
    with reading() as db:
        run = get_run(db, run_id)
        if outcome.cause in HOLDS:
            return f"Run {run.id} of {run.job} is held. {run.reason}"
        last = attempts_of(db, run)[-1]
    what = f"Run {run.id} of {run.job} failed. Pass allow_failures=True if it should."
    return f"{what}\n{last.traceback or last.reason}"
