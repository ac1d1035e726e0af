"""`rate`: how many attempts have started lately, for each value of the job's `rate_key`."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Float, bindparam, delete, func, insert, select
from sqlalchemy.orm import Session

from taskflow.admission.policy import UNLIMITED, Policy
from taskflow.database.schema import among, db_now
from taskflow.jobs.definition import Job
from taskflow.jobs.limit_keys import spellings
from taskflow.ledger.claims import Claim
from taskflow.ledger.gating import send_back
from taskflow.ledger.tables import GATED, QUEUED, runs, starts, state_guard
from taskflow.ledger.transitions import fence_name

_NOTE_START = insert(starts).values(counts_until=db_now(bindparam("seconds", type_=Float)))
_TAKE_BACK = delete(starts).where(among(starts.c.job, "jobs"), among(starts.c.claim, "claims"))


class Rate(Policy):
    column = "rate_key"
    passes_over = ~among(func.coalesce(runs.c.rate_key, ""), "used_up")
    counts_starts = True

    @staticmethod
    def limits(job: Job[...]) -> bool:
        return bool(job.rate)

    def usage(self, db: Session, gates: Collection[str]) -> Sequence[Any]:
        # An admitted run may start at any moment, so it counts already. Those are read first: one that is
        # claimed between the two reads then counts twice, where the other order would miss it.
        admitted, found = GATED & ~runs.c.awaits_limit & state_guard(QUEUED), list[Any]()
        for table, counts in ((runs, admitted), (starts, starts.c.counts_until > db_now())) if self.job.rate else ():
            by_key = select(table.c.rate_key, func.count()).where(table.c.job == self.job.name, counts)
            found += db.execute(by_key.group_by(table.c.rate_key))
        return found

    def bucket(self, key: str | None) -> str:
        """Runs keep their key when the job loses its `rate_key`, and have none from before it had one."""
        return super().bucket(key if self.job.has_rate_key else None)

    def capacity(self, key: str | None) -> int:
        return self.job.rate.starts if self.job.rate else UNLIMITED

    def room_at(self, gate: str) -> int:
        return UNLIMITED if self.job.has_rate_key else self.room(None)

    def parameters(self) -> dict[str, Any]:
        spent = [key for key in self.used if not self.room(key)] if self.job.has_rate_key else []
        return {"used_up": [spelling for key in spent for spelling in spellings(key)]}

    def tidy(self, db: Session) -> None:
        if self.job.rate:
            db.execute(delete(starts).where(starts.c.job == self.job.name, starts.c.counts_until <= db_now()))

    @staticmethod
    def note_starts(db: Session, started: Sequence[tuple[Job[...], Claim]]) -> None:
        rows = [
            {"job": job.name, "rate_key": it.rate_key, "seconds": job.rate.seconds, "claim": fence_name(it)}
            for job, it in started
            if job.rate
        ]
        db.connection().execute(_NOTE_START, rows)

    @staticmethod
    def take_back_starts(db: Session, claims: Sequence[Claim]) -> None:
        given = {"jobs": list({it.job for it in claims}), "claims": list(map(fence_name, claims))}
        db.connection().execute(_TAKE_BACK, given)
        send_back(db, claims)  # since others may have been let in on their places while they waited to start
