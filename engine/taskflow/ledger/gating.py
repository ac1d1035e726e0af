"""The transitions of a run at its gate. `admission/` decides them."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, bindparam, case, select, update
from sqlalchemy.orm import Session

from taskflow.database.schema import Instant, among, db_now, earlier, found_by, later
from taskflow.ledger.backlog import DUE
from taskflow.ledger.claims import Claim
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.tables import QUEUED, runs, state_guard
from taskflow.ledger.transitions import FENCE_NAME, fences

_UNLOCKED = select(runs.c.id).where(among(runs.c.id, "ids"), state_guard(QUEUED)).with_for_update(skip_locked=True)
_LET_IN = (
    update(runs)
    .where(found_by(runs.c.id, _UNLOCKED.correlate(None).scalar_subquery()))
    .values(awaits_limit=False, has_turn=runs.c.order_key.is_not(None))
    .returning(runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority)
)
# It joins the queue at the back, or a pile at one gate would stay ahead of everyone else.
_AT_THE_BACK = _LET_IN.values(run_at=db_now())
_IN_ITS_PLACE = _LET_IN.values(run_at=later(runs.c.run_at, earlier(bindparam("not_before", type_=Instant), db_now())))
# Being let in has overwritten its time, and it is not to lose its turn.
_SEND_BACK = (
    update(runs)
    .where(among(runs.c.id, "ids"), among(FENCE_NAME, "fences"), state_guard(QUEUED), runs.c.gate.is_not(None))
    .values(awaits_limit=True, run_at=case((DUE, runs.c.created_at), else_=runs.c.run_at))
)


def let_in(db: Session, ids: Sequence[int], *, not_before: datetime | None = None) -> list[Message]:
    """With `not_before`, each keeps its place among the runs of other jobs, unless that is earlier."""
    statement, given = (_IN_ITS_PLACE, {"not_before": not_before}) if not_before else (_AT_THE_BACK, {})
    return list(map(Message._make, db.connection().execute(statement, {"ids": ids, **given}).all() if ids else []))


def send_back(db: Session, claims: Sequence[Claim]) -> None:
    """To their gates, once these claims have been handed back."""
    db.connection().execute(_SEND_BACK, fences(claims))


def change_gates(db: Session, changes: Mapping[int, Mapping[str, object]], *only: ColumnElement[bool]) -> set[int]:
    """Give runs other keys, or another `awaits_limit`. Returns those that matched, and that no one had locked."""
    these = select(runs.c.id).where(among(runs.c.id, "ids", list(changes)), *only)
    if unlocked := db.scalars(these.with_for_update(skip_locked=True)).all():
        rows = [{"run": run_id, **changes[run_id]} for run_id in unlocked]
        db.connection().execute(update(runs).where(runs.c.id == bindparam("run")), rows)
    return set(unlocked)
