"""The monitor: what every process that runs jobs does for its attempts while they last."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from operator import attrgetter

from sqlalchemy import select

from taskflow.database import reading, transaction
from taskflow.database.schema import among
from taskflow.database.service_loop import ServiceLoop
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.claiming import record_starts
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.leases import Lease
from taskflow.ledger.outcomes import save_reports
from taskflow.ledger.tables import DONE, RUNNING, runs, state_guard
from taskflow.worker.keeper.handle import Keeper
from taskflow.worker.keeper.logins import Logins
from taskflow.worker.keeper.orders import keepers_orders
from taskflow.worker.timekeeper import TICK_SECONDS, Timekeeper

CHECK_SECONDS = 0.5
MIN_DEADLINE_SECONDS = 2
REPORTS_AT_ONCE = 200
_OVERDUE_AT = attrgetter("overdue_at")
_NOTHING = (0, (None, None))
_OWNED = select(runs.c.id, runs.c.token, runs.c.prefetched).where(among(runs.c.id, "ids"), state_guard(RUNNING))
_DONE = select(runs.c.id, runs.c.token).where(among(runs.c.id, "ids"), state_guard(DONE))


class Monitor(Timekeeper):
    """The timekeeper's thread also gives the keeper signs of life.

    Its loop renews the lease, brings cancels to the jobs, and saves their output and progress.
    """

    def __init__(self, lease: Lease, keeper: Keeper, *, may_kill: bool) -> None:
        super().__init__(lease)
        self.keeper = keeper
        self.loop = ServiceLoop(
            "renew the lease or check on runs", deadline=max(lease.seconds / 5, MIN_DEADLINE_SECONDS)
        )
        self._orders = keepers_orders(lease, may_kill=may_kill)
        self._logins = Logins(keeper, self.loop.pool, lease.seconds)
        self._saved: Mapping[Attempt, object] = {}
        self._told: float | None = None
        self._told_at = -math.inf
        self._telling = threading.Lock()

    def add(self, *attempts: Attempt) -> None:
        """Before their jobs are called, which may be the last time for long that this process has its GIL."""
        with self._telling:
            self._attempts.update(attempts)
            if min(map(_OVERDUE_AT, attempts)) > (self._told or math.inf) - 1:
                return  # as in a drain of one job
        self._tell_keeper(only_news=True)

    def start(self, on_tick: Callable[[], None] = lambda: None) -> None:
        self._logins.start()
        self.keeper.tell(orders=self._orders)
        self.loop.start(self.check)
        super().start(on_tick)

    def stop(self) -> None:
        super().stop()
        self._logins.stop()
        self.loop.stop()

    def tick(self) -> None:
        super().tick()
        self._tell_keeper(only_news=not self._attempts and time.monotonic() < self._told_at + CHECK_SECONDS)

    def check(self) -> float:
        if self.lease.due:
            self.lease.renew()
        started = time.monotonic() - TICK_SECONDS
        if running := [each for each in self.attempts if not each.outcome and each.began < started]:
            self._compare_with_the_ledger(running)
        self._save_reports(running)
        return min(CHECK_SECONDS, self.lease.seconds / 10)

    def _tell_keeper(self, *, only_news: bool) -> None:
        with self._telling:
            first = min([each.overdue_at for each in self.attempts if not each.outcome], default=None)
            is_news = abs(first - self._told) >= 1 if first and self._told else first != self._told
            if is_news or not only_news:
                self._told, self._told_at = first, time.monotonic()
                self.keeper.tell(overdue_at=first)

    def _compare_with_the_ledger(self, running: list[Attempt]) -> None:
        """This is how a cancel reaches a job, and how a worker learns that it was given up for dead."""
        with reading() as db:
            rows = db.connection().execute(_OWNED, {"ids": [it.run_id for each in running for it in each.claim.batch]})
            owned = {(run_id, token): prefetched for run_id, token, prefetched in rows}
            over = [
                each
                for each in running
                if not (each.stored or any((it.run_id, it.token) in owned for it in each.claim.batch))
            ]
            # By `completing()`, which the attempt itself may have yet to hear of.
            done = set(map(tuple, db.connection().execute(_DONE, {"ids": [each.id for each in over]}))) if over else ()
        for attempt in over:
            if (attempt.id, attempt.claim.token) not in done and not attempt.stored:
                attempt.end(Outcome(Ending.CANCELLED, "The attempt was ended elsewhere."))
        if unrecorded := [each for each in running if owned.get((each.id, each.claim.token))]:
            with transaction() as db:
                record_starts(db, [(each.claim, each.age) for each in unrecorded])

    def _save_reports(self, running: list[Attempt]) -> None:
        shown = {attempt: (attempt.output.size, attempt.progress) for attempt in running}
        saved, self._saved = self._saved, shown  # first, so that one which cannot be saved is not tried again
        changed = [each for each in running if shown[each] != saved.get(each, _NOTHING)]
        for start in range(0, len(changed), REPORTS_AT_ONCE):
            reports = [(each.claim, each.report()) for each in changed[start : start + REPORTS_AT_ONCE]]
            with transaction() as db:
                save_reports(db, reports, interim=True)
            if self.lease.due:
                self.lease.renew()
