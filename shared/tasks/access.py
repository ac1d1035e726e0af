"""Reading and changing tasks, as a given user may."""

from collections.abc import Callable, Set
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.errors import Invalid
from shared.fields import DayOrTime, ExactTime, LongText, Title, Word, last_second
from shared.tasks.filters import Assignee, StatusName, assignee_id, visible_to
from shared.tasks.repeats import RepeatName, add_next
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow import Forbidden, NotFound, clock

Status = Annotated[StatusName, Word]
#: Told in the same transaction who has changed which fields of a task, and when.
Listener = Callable[[Session, User, Task, Set[str], datetime], None]
_TITLE = "What is to be done."
_STATUS = "Setting `done` drops its reminder, and makes the next task if it repeats."


class NewTask(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: Title = Field(description=_TITLE)
    description: LongText | None = Field(None, description="Any plain text.")
    assigned_to: Assignee | None = Field(None, description="A user's id, or `me`. Anyone else is told by mail.")
    due_at: DayOrTime | None = Field(None, description="A future time. A bare date is that day's end in your zone.")
    remind_at: ExactTime | None = Field(None, description="When to mail its assignee, or else its creator, once.")
    repeat: Annotated[RepeatName, Word] | None = Field(None, description="When the next is due. It needs `due_at`.")
    status: Status = Field("todo", description=_STATUS)


class TaskChanges(NewTask):
    """What is left out stays as it is."""

    title: Title = Field(default_factory=str, description=_TITLE)
    status: Status = Field(default_factory=lambda: NewTask.model_fields["status"].default, description=_STATUS)


def get_task(db: Session, user: User, task_id: int, *, lock: bool = False) -> Task:
    query = select(Task).where(Task.id == task_id, visible_to(user))
    if task := db.scalar(query.with_for_update() if lock else query):
        return task
    raise NotFound("There is no such task.")


def create_task(db: Session, user: User, given: NewTask, listener: Listener) -> Task:
    return _save(db, user, Task(created_by=user.id), _fields(given, user), listener)


def update_task(db: Session, user: User, task_id: int, given: TaskChanges, listener: Listener) -> Task:
    task = get_task(db, user, task_id, lock=True)
    changes = {name: value for name, value in _fields(given, user).items() if value != getattr(task, name)}
    if changes.keys() - {"status"} and not _owns(user, task):
        raise Forbidden("An assignee may change only a task's status.")
    if changes.keys() & {"due_at", "repeat"}:
        task.repeat_from = None  # the series starts anew
    if changes.keys() & {"due_at", "repeat", "remind_at"}:
        task.repeat_lead = None
    return _save(db, user, task, changes, listener)


def delete_task(db: Session, user: User, task_id: int) -> Task:
    task = get_task(db, user, task_id, lock=True)
    if not _owns(user, task):
        raise Forbidden("Only its creator or an admin may delete a task.")
    db.delete(task)
    return task


def _owns(user: User, task: Task) -> bool:
    return user.admin or task.created_by == user.id


def _fields(given: NewTask, user: User) -> dict[str, Any]:
    fields = {name: getattr(given, name) for name in given.model_fields_set}
    if given.due_at:
        fields["due_at"] = last_second(given.due_at, clock.parse_zone(user.timezone))
    if given.assigned_to:
        fields["assigned_to"] = assignee_id(given.assigned_to, user)
    return fields


def _save(db: Session, user: User, task: Task, changes: dict[str, Any], listener: Listener) -> Task:
    now = clock.now()
    _check(db, task, changes, now)
    for name, value in changes.items():
        setattr(task, name, value)
    db.add(task)
    db.flush()
    listener(db, user, task, changes.keys(), now)
    if following := add_next(db, task, now):
        # Its assignee is news only if the task changed hands as it was finished.
        listener(db, user, following, {"remind_at"} | (changes.keys() & {"assigned_to"}), now)
    db.flush()
    return task


def _check(db: Session, task: Task, new: dict[str, Any], now: datetime) -> None:
    for name in ("due_at", "remind_at"):
        if new.get(name) and new[name] <= now and new.get("status", task.status) != "done":
            raise Invalid(name, "It must be in the future, unless the task is done.")
    if new.get("repeat", task.repeat) and not new.get("due_at", task.due_at):
        raise Invalid("repeat" if "repeat" in new else "due_at", "A task with repeat needs a due_at.")
    if new.get("assigned_to") and not db.scalar(select(User.active).where(User.id == new["assigned_to"])):
        raise Invalid("assigned_to", f"No active user has the id {new['assigned_to']}.")
