"""Executing a run in this process: for the `sync` driver, and for a job called as a command."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from contextvars import Context
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from taskflow.admission.gates import lock_name
from taskflow.admission.order import heads_by_key
from taskflow.admission.starting import note_starts, with_its_batch
from taskflow.base.errors import Refused
from taskflow.database import lock, reading, transaction
from taskflow.database.errors import outlast_outage
from taskflow.database.pools import has_only_the_tests_connection
from taskflow.database.transactions import set_aside
from taskflow.hosting import settings
from taskflow.jobs.attempt import UNWIND_SECONDS, Attempt
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.middleware import process
from taskflow.ledger.announcing import Queued
from taskflow.ledger.batches import outcomes_of
from taskflow.ledger.claiming import claim
from taskflow.ledger.claims import Claim, Ending, Outcome
from taskflow.ledger.leases import INLINE, Lease
from taskflow.ledger.requests import Request, record
from taskflow.ledger.tables import LIVE, QUEUED, TAKES_NEWER_ARGUMENTS, Cause, runs, state_guard
from taskflow.ledger.transitions import expire
from taskflow.ledger.waking import wake_after, wake_undos
from taskflow.schedule.loading import load
from taskflow.worker.completer import store_alone
from taskflow.worker.keeper.handle import Keeper
from taskflow.worker.leaked_locks import release_logging_locks
from taskflow.worker.lifespan import Lifespan
from taskflow.worker.monitor import Monitor
from taskflow.worker.timekeeper import Timekeeper

CONNECT_SECONDS = 5


def run_each_in_caller(queued: Queued) -> None:
    """The `sync` driver."""
    load()  # a run's hooks may be jobs that its caller never imported
    run_in_caller(*sorted(run.id for run in queued))


def run_in_caller(*ids: int) -> None:
    """Take runs through their attempts and parts, ignoring delay and backoff. A failure is recorded, not raised."""
    if not (stack := list(ids[::-1])):
        return
    with monitored(may_kill=False) as monitor:
        while stack:
            if (run_id := _in_order(stack.pop())) is None:
                continue
            attempt = attempt_in_caller(run_id, monitor)
            stack += (_what_follows(attempt) if attempt else _woken_by(run_id))[::-1]


def _in_order(run_id: int) -> int | None:
    """It, or else the head of its order key. None if that is running, suspended or has failed."""
    with reading() as db:
        its = db.execute(select(runs.c.job, runs.c.order_key).where(runs.c.id == run_id, LIVE)).first()
    return next(iter(_queued_head(*its)), None) if its and its.order_key else run_id


def _queued_head(job: str, order_key: str) -> list[int]:
    with reading() as db:
        return [head.run.id for head in heads_by_key(db, job, [order_key]).values() if head.state == QUEUED]


def _what_follows(attempt: Attempt) -> list[int]:
    endings = outcomes_of(attempt.claim, attempt.outcome) if attempt.outcome else [(attempt.claim, None)]
    following, it = [run_id for each in endings for run_id in _what_follows_a_run(*each)], attempt.claim
    return following + [
        each for each in (it.order_key and _queued_head(it.job, it.order_key)) or () if each != it.run_id
    ]


def _what_follows_a_run(claim: Claim, outcome: Outcome | None) -> list[int]:
    if outcome and outcome.cause is Cause.MISFIT:
        return []
    if outcome and (outcome.keys or (outcome.ending is Ending.FAILED and not claim.last_try)):
        return [claim.run_id]
    if outcome and outcome.ending is Ending.SUSPENDED:
        parts = _queued(runs.c.step_id == outcome.wait.gathering) if outcome.wait.gathering else []
        return parts or [each.id for each in wake_after([claim.run_id])]
    if outcome and outcome.ending is Ending.CANCELLED:  # its undos have waited for its thread
        return [each.id for each in wake_undos([claim.run_id])]
    if claim.is_undo and claim.hook_of:
        return [each.id for each in wake_undos([claim.hook_of])]
    # A debounced run that was dispatched while this one ran has had to wait for it.
    same_key = (runs.c.job == claim.job) & (runs.c.debounce_key == claim.debounce_key) & TAKES_NEWER_ARGUMENTS
    return (_queued(same_key) if claim.debounce_key else []) + (_woken_by(claim.run_id) if claim.step_id else [])


def _woken_by(part: int) -> list[int]:
    with reading() as db:
        parent = db.scalar(select(runs.c.parent_id).where(runs.c.id == part, runs.c.step_id.is_not(None)))
    return [each.id for each in wake_after([parent])] if parent else []


def _queued(which: ColumnElement[bool]) -> list[int]:
    with reading() as db:
        return list(db.scalars(select(runs.c.id).where(which, state_guard(QUEUED)).order_by(runs.c.id)))


def attempt_in_caller(run_id: int, monitor: Timekeeper, *, one_step_a_pass: bool = False) -> Attempt | None:
    """None means that the run could not start."""
    with transaction() as db:
        if (claimed := claim(db, run_id, monitor.lease.id)) is None:
            expire(db, runs.c.id == run_id)
            return None
        claimed = with_its_batch(db, claimed, monitor.lease.id)
    attempt = Attempt(claimed, on_end=lambda _: None)
    attempt.one_step_a_pass = one_step_a_pass
    try:
        _call(monitor, attempt)
    finally:
        if attempt.outcome:  # even as a KeyboardInterrupt passes through
            _store(attempt)
    return attempt


def run_by_hand(job: Job[...], arguments: Mapping[str, Any], watch: Callable[[Attempt], None]) -> int:
    """Give a job one try now, with its output on this terminal, and return the run's id.

    `watch` is called ten times a second meanwhile. A KeyboardInterrupt cancels the run.
    """
    with Lifespan():
        attempt = _attempt_by_hand(replace(job.request(arguments), tries=1), watch)
        if settings().queue_connection == "sync":
            run_in_caller(*_what_follows(attempt))
    return attempt.id


def _attempt_by_hand(request: Request, watch: Callable[[Attempt], None]) -> Attempt:
    with monitored(may_kill=True) as monitor:
        with transaction() as db:
            [run_id] = record(db, [request], announced=False)
            if request.order_key:
                _refuse_to_pass_others(db, request.job, request.order_key, run_id)
            claimed = claim(db, run_id, monitor.lease.id)
            assert claimed is not None
            note_starts(db, [claimed])
        ended = threading.Event()
        attempt = Attempt(claimed, on_end=lambda _: ended.set(), by_hand=True)
        # In a thread, so that a timeout or Ctrl-C ends the command even if the job is in a system call.
        thread = threading.Thread(target=_call, args=(monitor, attempt), daemon=True)
        thread.start()
        try:
            while not ended.wait(0.1):
                watch(attempt)
        except KeyboardInterrupt:
            attempt.end(Outcome(Ending.CANCELLED, "Interrupted in the terminal."))
        _store(attempt)
        thread.join(UNWIND_SECONDS)
    return attempt


def _refuse_to_pass_others(db: Session, job: str, order_key: str, run_id: int) -> None:
    lock(db, lock_name(job))
    if (head := heads_by_key(db, job, [order_key])[order_key].run.id) != run_id:
        raise Refused(
            f"Run {head} has this order key, and must end first. Queue this one with `taskflow enqueue {job}`."
        )


@contextmanager
def monitored(*, may_kill: bool) -> Iterator[Timekeeper]:
    with set_aside(), ExitStack() as stack:
        lease = Lease(INLINE)
        lease.renew()
        stack.callback(lease.release)
        monitor = Timekeeper(lease)
        if not has_only_the_tests_connection():  # or nobody else could see the lease, or the runs
            keeper = Keeper()
            stack.callback(keeper.stop)
            monitor = Monitor(lease, keeper, may_kill=may_kill)
        monitor.start()
        stack.callback(monitor.stop)
        if may_kill and isinstance(monitor, Monitor):
            monitor.keeper.is_connected(wait=CONNECT_SECONDS)  # before the job can take the last connection
        yield monitor


def _call(monitor: Timekeeper, attempt: Attempt) -> None:
    if attempt.claim.job not in known_jobs():
        attempt.end(Outcome(Ending.HANDED_BACK, "The process that queued it does not know the job."))
        return
    monitor.add(attempt)
    try:
        with chdir(".") if known_jobs()[attempt.claim.job].isolated else nullcontext():  # which is free to change it
            Context().run(process, attempt)  # as on a worker, where nothing of the caller's is there
    finally:
        monitor.remove(attempt)
        if attempt.was_thrown_into:
            release_logging_locks()


def _store(attempt: Attempt) -> None:
    """If the database stays away, the attempt counts as lost."""
    outlast_outage(lambda: store_alone(attempt))
