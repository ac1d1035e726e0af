"""Queueing a workflow's undos. Each is stored whole, so this needs neither its code nor its key."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, bindparam, exists, select, update
from sqlalchemy.orm import Session

from taskflow.database.schema import among
from taskflow.ledger.announcing import announce
from taskflow.ledger.requests import HOOK_FIELDS, Request, record
from taskflow.ledger.tables import ATTEMPT, DONE, SKIPPED, SUSPENDED, Cause, runs
from taskflow.ledger.waking import ITS_TURN_TO_UNDO, wake_locked
from taskflow.ledger.workflow_tables import IS_UNDO, steps

_FIELDS = (*HOOK_FIELDS, "tags", "message_options")
_OF_THE_WORKFLOW = ("request_id", "trace", "in_maintenance")
_WAITING = "Waits until its workflow's threads and parts have stopped, and the later steps have been undone."
_undo = runs.alias("its_undo")
#: An undo is the hook of its workflow, and the part of its own step.
IS_AN_UNDO = runs.c.hook_of.is_not(None) & runs.c.step_id.is_not(None)
IS_BEING_UNDONE = exists().where(
    _undo.c.hook_of == runs.c.id, _undo.c.step_id.is_not(None), _undo.c.finished_at.is_(None)
)
_STORED = (
    select(steps.c.id, steps.c.run_id, steps.c.after, steps.c.undo, *runs.c[_OF_THE_WORKFLOW])
    .join_from(steps, runs)
    .where(among(steps.c.run_id, "ids"), IS_UNDO)
)


def stored_undo(request: Request) -> dict[str, Any]:
    return {name: getattr(request, name) for name in _FIELDS}


def undos_of(ids: Sequence[int]) -> ColumnElement[bool]:
    return IS_AN_UNDO & among(runs.c.hook_of, "undone", ids)


def unfinished_undos(ids: Sequence[int]) -> Select[*tuple[Any, ...]]:
    """In their order."""
    theirs = select(runs.c.id, runs.c.step_id, runs.c.state).where(undos_of(ids))
    return theirs.where(runs.c.state.not_in([DONE, SKIPPED])).order_by(runs.c.id)


def lock_undos(db: Session, run_id: int, recorded: Sequence[Row[*tuple[Any, ...]]]) -> dict[int, Any]:
    """The runs of these steps' undos, by the id of their steps. None of them starts meanwhile."""
    ids = [each.id for each in recorded if each.undo]
    found = select(runs.c.id, runs.c.step_id, runs.c.state, ATTEMPT).where(undos_of([run_id]))
    return {row.step_id: row for row in db.execute(found.with_for_update()) if row.step_id in ids}


def queue_undos(db: Session, *lines: Sequence[int]) -> None:
    """For runs that have ended badly. The undos of each list form one line: in its order, each run's latest first."""
    places = {run_id: (line, place) for line, ids in enumerate(lines) for place, run_id in enumerate(ids)}
    found = db.connection().execute(_STORED, {"ids": list(places)}).all() if places else []
    if not found:
        return
    found = sorted(found, key=lambda row: (places[row.run_id], -row.after, -row.id))
    requests = [
        Request(
            **{name: row.undo[name] for name in _FIELDS if row.undo.get(name) is not None},
            **{name: getattr(row, name) for name in _OF_THE_WORKFLOW},
            hook_of=row.run_id,
            step_id=row.id,
        )
        for row in found
    ]
    last: dict[int, int] = {}
    links: list[dict[str, Any]] = []
    for row, undo in zip(found, record(db, requests, announced=False), strict=True):
        line, _ = places[row.run_id]
        links.append({"this": undo, "before": last.get(line)})
        last[line] = undo
    waiting = {"state": SUSPENDED, "cause": Cause.UNDO, "reason": _WAITING, "gathering": runs.c.step_id}
    db.connection().execute(
        update(runs).where(runs.c.id == bindparam("this")).values(blocked_by=bindparam("before"), **waiting), links
    )
    firsts = among(runs.c.id, "ids", [each["this"] for each in links if not each["before"]])
    if due := list(db.scalars(select(runs.c.id).where(firsts, ITS_TURN_TO_UNDO))):
        announce(db, wake_locked(db, due))


def pass_over_undo(db: Session, workflow: int, undo: int, before: int | None) -> None:
    """The undo behind this one follows the one before it instead, so that the line keeps its order."""
    db.execute(update(runs).where(undos_of([workflow]), runs.c.blocked_by == undo).values(blocked_by=before))
