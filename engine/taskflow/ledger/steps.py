"""Recording a workflow's steps. Every write is fenced by the claim's token."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Float, Row, Select, bindparam, func, null, select, update
from sqlalchemy.orm import Session

from taskflow.base.errors import Interrupted
from taskflow.database import on_postgresql, upsert
from taskflow.database.autocommit import Statement, execute_alone
from taskflow.database.for_each import Query, for_all, for_one
from taskflow.database.group_commit import GroupCommit
from taskflow.database.schema import among, db_now
from taskflow.ledger.claims import Claim
from taskflow.ledger.tables import runs
from taskflow.ledger.transitions import fence, owned
from taskflow.ledger.workflow_tables import steps

#: A row of `steps`, and whether its `until` has passed.
Recorded = Row[*tuple[Any, ...]]
_COLUMNS = (*steps.c, func.coalesce(steps.c.until <= db_now(), False).label("overdue"))
_OF_A_CALL = ("name", "kind", "origin", "secrets", "position", "after", "value", "error")
#: All that the pass which has made a call goes on to read of its row.
_OF_ITS_END = steps.c["run_id", "name", "position", "timers", "value", "error", "raised", "cancelled", "finished_at"]
_CALL = {"run": runs.c.id.type, "by": runs.c.token.type, "began": Float()} | {
    name: steps.c[name].type for name in _OF_A_CALL
}


_OWNED = select(runs.c.id).where(owned(bindparam("run", 0), bindparam("by", 0)))


def recorded_steps(db: Session, run_id: int) -> Sequence[Recorded]:
    return db.execute(select(*_COLUMNS).where(steps.c.run_id == run_id).order_by(steps.c.id)).all()


def recorded_step(db: Session, claim: Claim, name: str) -> Recorded | None:
    """After a commit whose answer was lost. The lock waits for that commit, if it is still under way."""
    lock_as_owner(db, claim)
    return db.execute(select(*_COLUMNS).where(steps.c.run_id == claim.run_id, steps.c.name == name)).first()


def record_step(db: Session, claim: Claim, new: dict[str, Any], **changed: Any) -> Recorded:
    """Insert the step with `new` and `changed`, or else update it with `changed`. The caller has locked the run."""
    row = upsert(steps).values(run_id=claim.run_id, **new | changed)
    statement = row.on_conflict_do_update(index_elements=["run_id", "name"], set_=changed or {"name": new["name"]})
    return db.execute(statement.returning(*_COLUMNS)).one()


def record_call(db: Session | None, claim: Claim, took: float, **columns: Any) -> Recorded:
    """Record a function's end, with no `db` outside any transaction. It leaves the run's tries as they are."""
    call = dict.fromkeys(_OF_A_CALL) | columns | {"run": claim.run_id, "by": claim.token, "began": -took}
    if not db and on_postgresql() and (shared := _group_commit.write(call)):
        return shared
    statement = _recording(on_postgresql(), for_one, skip_locked=False)
    recorded = db.connection().execute(statement, call).all() if db else execute_alone(statement, call)
    if not recorded:
        raise Interrupted
    return recorded[0]


def _record_unless_locked(calls: list[dict[str, Any]]) -> list[Recorded | None]:
    if len(calls) == 1:
        return list(execute_alone(_recording(True, for_one, skip_locked=True), calls[0])) or [None]
    # A row does not say which attempt wrote it, so of two that record the same step only one takes part.
    chosen = {(call["run"], call["name"]): call for call in calls}
    rows = execute_alone(_recording(True, for_all, skip_locked=True), {"keys": json.dumps(list(chosen.values()))})
    recorded = {id(chosen[row.run_id, row.name]): row for row in rows}
    return [recorded.get(id(call)) for call in calls]


_group_commit = GroupCommit(_record_unless_locked)


@cache
def _recording(_on_postgresql: bool, for_calls: Query, *, skip_locked: bool) -> Statement:
    def row(**call: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
        values = select(runs.c.id, db_now(call["began"]), db_now(), *(call[name] for name in _OF_A_CALL))
        its = values.where(owned(call["run"], call["by"]))
        return its.with_for_update(key_share=True, skip_locked=skip_locked)

    new = upsert(steps).from_select(["run_id", "started_at", "finished_at", *_OF_A_CALL], for_calls(row, **_CALL))
    again: dict[str, Any] = {name: new.excluded[name] for name in (*_OF_A_CALL[1:], "started_at", "finished_at")}
    again |= {"raised": null(), "until": null()}
    return new.on_conflict_do_update(index_elements=["run_id", "name"], set_=again).returning(*_OF_ITS_END)


def renew_tries(db: Session, claim: Claim) -> None:
    if not db.scalar(update(runs).where(fence(claim)).values(failures=0).returning(runs.c.id)):
        raise Interrupted


def change_steps(db: Session, claim: Claim, names: Sequence[str], **values: Any) -> None:
    """The caller has locked the run."""
    db.execute(update(steps).where(steps.c.run_id == claim.run_id, among(steps.c.name, "names", names)).values(values))


def confirm_owner(claim: Claim) -> None:
    if not execute_alone(_OWNED, {"run": claim.run_id, "by": claim.token}):
        raise Interrupted


def lock_as_owner(db: Session, claim: Claim) -> None:
    if not db.scalar(select(runs.c.id).where(fence(claim)).with_for_update()):
        raise Interrupted
