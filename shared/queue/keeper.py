"""The keeper: a thread that renews a process's lease and watches over its attempts."""

import logging
import threading
import time
from collections.abc import Callable

from sqlalchemy import select

from shared.database import reading, transaction
from shared.queue.attempt import Attempt
from shared.queue.leases import Lease
from shared.queue.ledger import Ending, Outcome, Report, save_report
from shared.queue.tables import RUNNING, runs, state_is
from shared.trouble import Trouble

log = logging.getLogger(__name__)
TICK_SECONDS = 0.1
CHECK_SECONDS = 0.5


class Keeper:
    def __init__(self, lease: Lease, on_tick: Callable[[], None] = lambda: None) -> None:
        self.lease = lease
        #: The attempts whose job has not returned. Their owner adds and removes them.
        self.attempts: set[Attempt] = set()
        self._on_tick = on_tick
        self._saved: dict[Attempt, Report] = {}
        self._checked = 0.0
        self._trouble = Trouble(log, "renew the lease or check on runs")
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="keeper", daemon=True)

    def start(self) -> None:
        self._thread.start()
        # Apart, because the database may be kept waiting by the very job that is overdue.
        threading.Thread(target=self._enforce_timeouts, name="timeouts", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self.lease.release()

    def _run(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            for duty in (self._talk_to_ledger, self._on_tick):
                try:
                    duty()
                except Exception as error:
                    self._trouble.failed(error)

    def _talk_to_ledger(self) -> None:
        if self._stopped.is_set():
            return
        if self.lease.due:
            self.lease.renew()
            self._trouble.succeeded()
        now = time.monotonic()
        if now - self._checked >= CHECK_SECONDS:
            self._checked = now
            running = [each for each in self.attempts.copy() if not each.outcome and now - each.began > TICK_SECONDS]
            self._interrupt_disowned(running)
            self._save_reports(running)

    def _enforce_timeouts(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            for attempt in self.attempts.copy():
                if time.monotonic() - attempt.began > attempt.claim.timeout:
                    attempt.end(Outcome(Ending.FAILED, f"The attempt timed out after {attempt.claim.timeout:g} s."))

    def _interrupt_disowned(self, running: list[Attempt]) -> None:
        """This is how a cancel reaches a job, and how a worker learns that it was given up for dead."""
        if not running:
            return
        with reading() as db:
            mine = select(runs.c.id, runs.c.attempt).where(state_is(RUNNING), runs.c.worker == self.lease.id)
            owned = {tuple(row) for row in db.execute(mine)}
        for attempt in running:
            if (attempt.id, attempt.attempt) not in owned and not attempt.committing:
                attempt.end(Outcome(Ending.CANCELLED, "The attempt was ended elsewhere."))

    def _save_reports(self, running: list[Attempt]) -> None:
        reports = {attempt: attempt.report() for attempt in running}
        for attempt, report in reports.items():
            if report != self._saved.get(attempt, Report()):
                with transaction() as db:
                    save_report(db, attempt.claim, report, interim=True)
        self._saved = reports
