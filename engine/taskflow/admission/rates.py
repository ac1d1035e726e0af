"""A job's rate: how many attempts have started lately, for each value of its `rate_key`."""

import sys
from collections import Counter
from collections.abc import Sequence

from sqlalchemy import Float, bindparam, delete, func, insert, select
from sqlalchemy.orm import Session

from taskflow.database.schema import db_now
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.limit_keys import current_spelling, spellings
from taskflow.ledger.claims import Claim
from taskflow.ledger.tables import GATED, QUEUED, runs, starts, state_guard

_NOTE_START = insert(starts).values(counts_until=db_now(bindparam("seconds", type_=Float)))


class Rates:
    def __init__(self, db: Session, job: Job[...], *, forget_old: bool = False) -> None:
        self._job = job
        self._used: Counter[str] = Counter()
        if job.rate is None:
            return
        # An admitted run may start at any moment, so it counts already. Those are read first: one that is
        # claimed between the two reads then counts twice, where the other order would miss it.
        admitted = GATED & ~runs.c.awaits_limit & state_guard(QUEUED)
        for table, counts in ((runs, admitted), (starts, starts.c.counts_until > db_now())):
            by_key = select(table.c.rate_key, func.count()).where(table.c.job == job.name, counts)
            for key, count in db.execute(by_key.group_by(table.c.rate_key)):
                self._used[self._bucket(key)] += count
        if forget_old:
            db.execute(delete(starts).where(starts.c.job == job.name, starts.c.counts_until <= db_now()))

    def allows(self, key: str | None) -> bool:
        return self._job.rate is None or self._used[self._bucket(key)] < self._job.rate.starts

    def take(self, key: str | None) -> bool:
        allowed = self.allows(key)
        self._used[self._bucket(key)] += allowed
        return allowed

    def most_at_once(self) -> int:
        """The most runs of any keys that may be admitted now."""
        rate = self._job.rate
        return sys.maxsize if rate is None or self._job.has_rate_key else max(rate.starts - self._used[""], 0)

    def used_up(self) -> list[str]:
        """The keys that may have no further start."""
        spent = [key for key in self._used if not self.allows(key)] if self._job.has_rate_key else []
        return [spelling for key in spent for spelling in spellings(key)]

    def _bucket(self, key: str | None) -> str:
        """Runs keep their key when the job loses its `rate_key`, and have none from before it had one."""
        return current_spelling(key) if key and self._job.has_rate_key else ""


def jobs_with_a_rate() -> set[str]:
    return {name for name, job in known_jobs().items() if job.rate}


def note_starts(db: Session, claims: Sequence[Claim]) -> None:
    """Count new attempts against their jobs' rates, in the transaction that claims them."""
    jobs = known_jobs() if any(claim.gate for claim in claims) else {}
    rated = [(claim, rate) for claim in claims if claim.gate and (rate := jobs[claim.job].rate)]
    if rows := [{"job": claim.job, "rate_key": claim.rate_key, "seconds": rate.seconds} for claim, rate in rated]:
        db.connection().execute(_NOTE_START, rows)
