"""Pages of tasks, in a chosen order. A page starts after a place in that order, so no change can shift it."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Select, select, true, tuple_, union_all
from sqlalchemy.orm import Session

from shared.errors import Invalid
from shared.tasks.filters import STATUSES, TaskFilter
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow.database import set_local
from taskflow.database.schema import MAX_ID

Sort = Literal["id", "-id", "due_at", "-due_at"]
_EPOCH, _TICK = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


class _Place(NamedTuple):
    due_at: datetime | None
    id: int


def cursor_after(task: Task, sort: Sort) -> str:
    if sort.endswith("id"):
        return str(task.id)
    return f"{sort}.{(task.due_at - _EPOCH) // _TICK if task.due_at else ''}.{task.id}"


def list_tasks(db: Session, user: User, only: TaskFilter, *, sort: Sort, cursor: str | None, limit: int) -> list[Task]:
    """By due time, tasks that have none come last, whatever the direction."""
    after, descending = _place(cursor, sort), sort.startswith("-")
    by_id = sort.endswith("id")
    # The best index depends on the word, the person and the status, so no plan may be kept for the next request.
    set_local(db.connection(), plan_cache_mode="force_custom_plan", jit="off")
    ranges = _index_ranges(user, only, by_id=by_id)

    def read(key: list[Any], start: tuple[Any, ...] | None, among: ColumnElement[bool], count: int) -> list[Task]:
        order = [each.desc() for each in key] if descending else key
        later = true() if start is None else (tuple_(*key) < start if descending else tuple_(*key) > start)
        ids = select(Task.id).where(among, later, *only.conditions(user)).order_by(*order).limit(count)
        merged = _merged([ids.where(each) for each in ranges])
        return list(db.scalars(select(Task).where(Task.id.in_(merged)).order_by(*order).limit(count)))

    if not ranges:
        return []
    if by_id:
        return read([Task.id], after and (after.id,), true(), limit)
    if after and after.due_at is None:
        return read([Task.id], (after.id,), Task.due_at.is_(None), limit)
    dated = read([Task.due_at, Task.id], after, Task.due_at.is_not(None), limit)
    return dated if len(dated) == limit else dated + read([Task.id], None, Task.due_at.is_(None), limit - len(dated))


def _index_ranges(user: User, only: TaskFilter, *, by_id: bool) -> list[ColumnElement[bool]]:
    """Together they hold what the user may see, and an index has each in order. With OR, it would all be sorted."""
    if user.admin or only.assigned_to in ("me", user.id):
        sides: list[ColumnElement[bool]] = [true()]
    else:
        sides = [Task.created_by == user.id, *([] if only.assigned_to else [Task.assigned_to == user.id])]
    if by_id and len(only.statuses()) == len(STATUSES):
        return sides
    return [side & (Task.status == status) for side in sides for status in only.statuses()]


def _merged(pages: list[Select[int]]) -> Any:
    return union_all(*(select(page.subquery()) for page in pages))


def _place(cursor: str | None, sort: Sort) -> _Place | None:
    if cursor is None or cursor == "0":
        return None
    time = "()" if sort.endswith("id") else rf"{sort}\.(-?[0-9]+|)\."
    if (match := re.fullmatch(f"{time}([0-9]+)", cursor)) and int(match[2]) <= MAX_ID:
        with suppress(OverflowError):
            return _Place(_EPOCH + int(match[1]) * _TICK if match[1] else None, int(match[2]))
    raise Invalid("cursor", "It must be the `next` of a page with the same sort.")
