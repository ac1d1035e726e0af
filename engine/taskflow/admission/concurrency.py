"""`concurrency`: how many runs are past their gate at once. An entry's runs that take turns have room for one."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from taskflow.admission.policy import UNLIMITED, Policy
from taskflow.database.schema import among, unindexed
from taskflow.jobs.definition import Job
from taskflow.jobs.limit_keys import spellings
from taskflow.ledger.misfits import MISFIT_GATE
from taskflow.ledger.requests import TURN_GATE
from taskflow.ledger.tables import GATED, runs, stopping

#: How many runs that do not fit some worker are let back into their queue at once.
MAX_MISFITS = 500
_AT_THESE_GATES = (runs.c.job == bindparam("name")) & among(runs.c.gate, "gates")
_ADMITTED = select(runs.c.gate).where(GATED, ~runs.c.awaits_limit, _AT_THESE_GATES)
# No join: an empty table has no statistics, so PostgreSQL might start from the runs.
_ITS_GATE = select(runs.c.gate).where(runs.c.id == stopping.c.run_id, unindexed(runs.c.job) == bindparam("name"))
# One statement, so that a run which is cancelled meanwhile is counted once.
_INSIDE = _ADMITTED.union_all(select(_ITS_GATE.scalar_subquery()).select_from(stopping)).subquery()
_INSIDE_EACH = select(_INSIDE.c.gate, func.count()).group_by(_INSIDE.c.gate)


class Concurrency(Policy):
    column = "gate"

    @staticmethod
    def limits(job: Job[...]) -> bool:
        return bool(job.concurrency)

    def usage(self, db: Session, gates: Collection[str]) -> Sequence[Any]:
        given = {"name": self.job.name, "gates": [each for gate in gates for each in spellings(gate)]}
        return db.connection().execute(_INSIDE_EACH, given).all() if gates else []

    def capacity(self, key: str | None) -> int:
        if key == MISFIT_GATE:
            return MAX_MISFITS
        return 1 if key and key.startswith(TURN_GATE) else self.job.concurrency or UNLIMITED

    def room_at(self, gate: str) -> int:
        return self.room(gate)
