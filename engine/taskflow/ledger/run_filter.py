"""Choosing runs, in ways that need no index which every run would have to write to."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, bindparam, func, select
from sqlalchemy.orm import Session

from taskflow.base.options import queue_name
from taskflow.database.schema import among
from taskflow.hosting.concealing import forms_of_key, forms_of_tag
from taskflow.ledger.backlog import any_run
from taskflow.ledger.failure_groups import FAILURE_CAUSE, failures
from taskflow.ledger.tables import FAILED, HOLDS, LIVE_STATES, SUSPENDED, ended_as, runs, state_is, tags
from taskflow.ledger.undos import IS_AN_UNDO

KINDS = {"held": state_is(SUSPENDED) & runs.c.cause.in_(HOLDS), "undo": IS_AN_UNDO}
#: Ids are given in the order of time, but for slow statements and a clock that was corrected by up to this much.
DISORDER = timedelta(minutes=10)
_COLUMNS = ("job", "schedule", "parent_id", "step_id", "hook_of", "request_id")
_FIRST_FROM = select(runs.c.id, runs.c.created_at).where(runs.c.id >= bindparam("id")).order_by(runs.c.id).limit(1)


@dataclass(frozen=True)
class RunFilter:
    job: str | None = None
    queue: str | None = None
    state: str | None = None
    schedule: str | None = None
    parent_id: int | None = None
    step_id: int | None = None
    hook_of: int | None = None
    tag: str | None = None
    #: A job's or an entry's, since listings show either.
    name: str | None = None
    request_id: str | None = None
    unique_key: str | None = None
    #: As in `FAILURE_CAUSE`, in any letter case.
    cause: str | None = None
    #: Created at or after `since`, and before `until`.
    since: datetime | None = None
    until: datetime | None = None
    #: Ended then or earlier.
    ended_by: datetime | None = None
    #: Of failed runs, as in `Failure`.
    group: str | None = None
    #: One of `KINDS`.
    kind: str | None = None

    def conditions(self, db: Session) -> list[ColumnElement[bool]]:
        found = [runs.c[name] == value for name in _COLUMNS if (value := getattr(self, name)) is not None]
        if self.name:
            found.append(_named(db, self.name))
        if self.queue:
            found.append(runs.c.queue == queue_name(self.queue))
        if self.state:
            found.append(state_is(self.state) if self.state in LIVE_STATES else ended_as(self.state))
        if self.tag:
            found.append(runs.c.id.in_(select(tags.c.run_id).where(tags.c.tag.in_(forms_of_tag(self.tag.strip())))))
        if self.unique_key is not None:
            found.append(_with_unique_key(db, self.unique_key))
        if self.cause:
            found.append(func.lower(FAILURE_CAUSE) == func.lower(self.cause))
        if self.kind:
            found.append(KINDS[self.kind])
        if self.since:
            found += [runs.c.created_at >= self.since, runs.c.id >= _first_id_at(db, self.since - DISORDER)]
        if self.until:
            found += [runs.c.created_at < self.until, runs.c.id < _first_id_at(db, self.until + DISORDER)]
        if self.ended_by:
            found.append(runs.c.finished_at <= self.ended_by)
        if self.group:
            alike = [each.id for each in failures(db, *found) if each.group == self.group]
            found += [ended_as(FAILED), among(runs.c.id, "alike", alike)]
        return found


def _named(db: Session, name: str) -> ColumnElement[bool]:
    """No index has the order of an OR, so that is kept for a name that needs it."""
    of_job, of_entry = runs.c.job == name, runs.c.schedule == name
    if not any_run(db, of_entry, ~of_job):
        return of_job
    return of_job | of_entry if any_run(db, of_job) else of_entry


def _with_unique_key(db: Session, typed: str) -> ColumnElement[bool]:
    """Likewise: the index has its runs in order only for one form."""
    stored = [form for form in forms_of_key(typed) if any_run(db, runs.c.unique_key == form)]
    return runs.c.unique_key.in_(stored or [typed])


def _first_id_at(db: Session, instant: datetime) -> int:
    """Bisects the primary key: 20 look-ups in a million runs."""
    low, high = 0, (db.scalar(select(func.max(runs.c.id))) or 0) + 1
    while low < high:
        middle = (low + high) // 2
        run = db.execute(_FIRST_FROM, {"id": middle}).first()
        low, high = (run.id + 1, high) if run and run.created_at < instant else (low, middle)
    return low
