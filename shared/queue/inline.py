"""Executing a run in this process: for the `sync` driver, and for a job called as a command."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from shared.database import OUTAGES, transaction
from shared.queue.attempt import UNWIND_SECONDS, Attempt
from shared.queue.executor import store
from shared.queue.jobs import Job, known_jobs
from shared.queue.keeper import Keeper
from shared.queue.leases import INLINE, Lease
from shared.queue.ledger import Claim, Ending, Outcome, claim
from shared.queue.limits import note_starts
from shared.queue.requests import record_unannounced
from shared.queue.tables import QUEUED


def run_in_caller(run_id: int) -> None:
    """Take a run through its attempts, ignoring delay and backoff. A failure is recorded, not raised."""
    with _keeper() as keeper:
        while True:
            with transaction() as db:
                claimed = claim(db, run_id, keeper.lease.id)
            if claimed is None:
                return
            attempt = Attempt(claimed, on_end=lambda _: None)
            try:
                _call(keeper, attempt)
            finally:
                state = _store(attempt) if attempt.outcome else None  # even as a KeyboardInterrupt passes through
            # A postponed run would spin here, so it stays queued.
            if state != QUEUED or (attempt.outcome and attempt.outcome.ending is Ending.HANDED_BACK):
                return


def run_by_hand(job: Job[...], arguments: Mapping[str, Any], watch: Callable[[Attempt], None]) -> int:
    """Give a job one try now, with its output on this terminal, and return the run's id.

    `watch` is called ten times a second meanwhile. A KeyboardInterrupt cancels the run.
    """
    request = replace(job.request(arguments), tries=1)
    with _keeper() as keeper:
        with transaction() as db:
            claimed: Claim | None = claim(db, record_unannounced(db, request), keeper.lease.id)
            assert claimed is not None
            note_starts(db, [claimed])
        ended = threading.Event()
        attempt = Attempt(claimed, on_end=lambda _: ended.set(), by_hand=True)
        # In a thread, so that a timeout or Ctrl-C ends the command even if the job is in a system call.
        thread = threading.Thread(target=_call, args=(keeper, attempt), daemon=True)
        thread.start()
        try:
            while not ended.wait(0.1):
                watch(attempt)
        except KeyboardInterrupt:
            attempt.end(Outcome(Ending.CANCELLED, "Interrupted in the terminal."))
        _store(attempt)
        thread.join(UNWIND_SECONDS)
    return attempt.id


@contextmanager
def _keeper() -> Iterator[Keeper]:
    keeper = Keeper(Lease(INLINE))
    keeper.lease.renew()
    keeper.start()
    try:
        yield keeper
    finally:
        keeper.stop()


def _call(keeper: Keeper, attempt: Attempt) -> None:
    job = known_jobs().get(attempt.claim.job)
    if job is None:
        attempt.end(Outcome(Ending.HANDED_BACK, "The process that queued it does not know the job."))
        return
    keeper.attempts.add(attempt)
    try:
        with suppress(Exception, SystemExit):  # it is in the attempt's outcome
            job(attempt)
    finally:
        keeper.attempts.discard(attempt)


def _store(attempt: Attempt) -> str | None:
    while True:
        try:
            with transaction() as db:
                return store(db, [attempt])[0]
        except OUTAGES:
            time.sleep(0.5)
