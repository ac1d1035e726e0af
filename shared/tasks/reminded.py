"""Which tasks a daily reminder has listed. Times cannot tell: a task may be made, moved or handed on at any moment."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import bindparam, update
from sqlalchemy.orm import Session

from shared.tasks.tables import Task
from taskflow import clock

#: As a list, so that an index passes over all that are done.
IS_OPEN = Task.status.in_(["todo", "in_progress"])
#: A new assignee or due time makes it so again.
IS_UNLISTED = Task.reminded_user.is_distinct_from(Task.assigned_to) | Task.reminded_due.is_distinct_from(Task.due_at)

_MARK = update(Task).values(reminded_user=Task.assigned_to, reminded_due=Task.due_at, changed_at=Task.changed_at)
_MARK_IF_UNCHANGED = _MARK.where(
    Task.id == bindparam("task_id"), Task.assigned_to == bindparam("user_id"), Task.due_at == bindparam("due")
)


class Listed(NamedTuple):
    """A task, as a mail showed it."""

    task_id: int
    user_id: int
    due: datetime


def mark_as_listed(db: Session, tasks: Sequence[Listed]) -> None:
    if tasks:
        db.connection().execute(_MARK_IF_UNCHANGED, [each._asdict() for each in tasks])


def drop_backlog(db: Session, user_id: int) -> None:
    """For someone whose reminders start again: what fell due while they were off is no reason for a mail."""
    db.connection().execute(_MARK.where(Task.assigned_to == user_id, IS_OPEN, IS_UNLISTED, Task.due_at < clock.now()))
