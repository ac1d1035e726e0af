"""The runs that have failed for good, grouped by job and cause."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from taskflow.database.schema import among
from taskflow.history import read_runs
from taskflow.ledger.endings import COUNTED_AS
from taskflow.ledger.run_filter import FAILURE_CAUSE
from taskflow.ledger.tables import FAILED, ended_as, runs


@dataclass(frozen=True)
class FailureGroup:
    job: str
    cause: str
    runs: int
    first_at: datetime
    last_at: datetime
    #: The newest run of the group, and its whole reason.
    example: int
    reason: str | None


def failure_groups(db: Session, *, limit: int) -> list[FailureGroup]:
    """The largest first."""
    named = (COUNTED_AS.label("job"), FAILURE_CAUSE.label("cause"))
    failed = select(*named, runs.c.id, runs.c.finished_at).where(ended_as(FAILED)).subquery()
    group, newest = (failed.c.job, failed.c.cause), func.max(failed.c.id).label("example")
    groups = select(*group, func.count(), func.min(failed.c.finished_at), func.max(failed.c.finished_at), newest)
    rows = db.execute(groups.group_by(*group).order_by(func.count().desc(), newest.desc()).limit(limit)).all()
    examples = read_runs(db, among(runs.c.id, "ids", [row.example for row in rows]), limit=limit)
    reasons = {run.id: run.reason for run in examples}
    return [FailureGroup(*(*row, reasons.get(row.example))) for row in rows]
