"""Reading and changing tasks, as a given user may."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.errors import Invalid
from shared.fields import DayOrTime, LongText, RowId, Title, Word, last_second
from shared.tasks.filters import StatusName, visible_to
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow import Forbidden, NotFound, clock

Status = Annotated[StatusName, Word]


class NewTask(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: Title
    description: LongText | None = None
    assigned_to: RowId | None = None
    due_at: DayOrTime | None = Field(None, description="A bare date means the end of that day in your zone.")
    status: Status = "todo"


class TaskChanges(NewTask):
    """What is left out stays as it is."""

    title: Title = Field(default_factory=str)
    status: Status = Field(default_factory=lambda: NewTask.model_fields["status"].default)


def get_task(db: Session, user: User, task_id: int, *, lock: bool = False) -> Task:
    query = select(Task).where(Task.id == task_id, visible_to(user))
    if task := db.scalar(query.with_for_update() if lock else query):
        return task
    raise NotFound("There is no such task.")


def create_task(db: Session, user: User, given: NewTask) -> Task:
    fields = _fields(given, user)
    _check(db, fields, given.status)
    task = Task(**fields, created_by=user.id)
    db.add(task)
    db.flush()
    return task


def update_task(db: Session, user: User, task_id: int, given: TaskChanges) -> Task:
    task = get_task(db, user, task_id, lock=True)
    changes = {name: value for name, value in _fields(given, user).items() if value != getattr(task, name)}
    if changes.keys() - {"status"} and not _owns(user, task):
        raise Forbidden("An assignee may change only a task's status.")
    _check(db, changes, changes.get("status", task.status))
    for name, value in changes.items():
        setattr(task, name, value)
    db.flush()
    return task


def delete_task(db: Session, user: User, task_id: int) -> None:
    task = get_task(db, user, task_id, lock=True)
    if not _owns(user, task):
        raise Forbidden("Only its creator or an admin may delete a task.")
    db.delete(task)


def _owns(user: User, task: Task) -> bool:
    return user.admin or task.created_by == user.id


def _fields(given: NewTask, user: User) -> dict[str, Any]:
    fields = {name: getattr(given, name) for name in given.model_fields_set}
    if given.due_at:
        fields["due_at"] = last_second(given.due_at, clock.parse_zone(user.timezone))
    return fields


def _check(db: Session, new: dict[str, Any], status: str) -> None:
    if new.get("due_at") and new["due_at"] <= clock.now() and status != "done":
        raise Invalid("due_at", "It must be in the future, unless the task is done.")
    if new.get("assigned_to") and not db.scalar(select(User.active).where(User.id == new["assigned_to"])):
        raise Invalid("assigned_to", f"No active user has the id {new['assigned_to']}.")
