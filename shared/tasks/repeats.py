"""Repeating tasks: which one comes after a task that is finished."""

from calendar import monthrange
from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from sqlalchemy.orm import Session

from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow import clock
from taskflow.schedule import fixed_instant

RepeatName = Literal["daily", "weekdays", "weekly", "monthly", "yearly"]
#: If the creator moves to another zone, the same day's task must not come again an hour later.
_MIN_GAP = timedelta(hours=12)


def _same_day_of_month(day: date, first: date) -> bool:
    return day.day == min(first.day, monthrange(day.year, day.month)[1])


#: Whether a day belongs to the series that began on `first`.
RULES: dict[str, Callable[[date, date], bool]] = {
    "daily": lambda day, first: True,
    "weekdays": lambda day, first: day.weekday() < 5,
    "weekly": lambda day, first: day.weekday() == first.weekday(),
    "monthly": _same_day_of_month,
    "yearly": lambda day, first: day.month == first.month and _same_day_of_month(day, first),
}


def _next_due(repeat: str, first: datetime, after: datetime, zone: ZoneInfo) -> datetime:
    """As the clock on the wall should show it.

    Each is placed by the series' first, so that neither a short month nor a skipped hour moves the later ones.
    """
    start, day = first.astimezone(zone), after.astimezone(zone).date()
    while True:
        due = datetime.combine(day, start.time().replace(fold=0))
        if RULES[repeat](day, start.date()) and fixed_instant(due, zone) > after:
            return due
        day += timedelta(days=1)


def add_next(db: Session, task: Task, now: datetime) -> Task | None:
    """The task after this one, if it is owed now. The caller has locked `task`, so only one finish adds it."""
    if task.status != "done" or not task.repeat or not task.due_at or task.next_id:
        return None
    first, zone = task.repeat_from or task.due_at, clock.parse_zone(db.get_one(User, task.created_by).timezone)
    due = _next_due(task.repeat, first, max(task.due_at + _MIN_GAP, now), zone)
    if (due_at := fixed_instant(due, zone)).year >= clock.END_OF_TIME:
        return None
    following = Task(due_at=due_at, repeat_from=first)
    for name in ("title", "description", "created_by", "repeat"):
        setattr(following, name, getattr(task, name))
    if task.assigned_to and db.get_one(User, task.assigned_to).active:
        following.assigned_to = task.assigned_to
    if task.remind_at:
        if (lead := task.repeat_lead) is None:
            # Python subtracts two times of one zone as its clocks show them.
            lead = int((task.due_at.astimezone(zone) - task.remind_at.astimezone(zone)).total_seconds())
        if (remind_at := fixed_instant(due - timedelta(seconds=lead), zone)).year < clock.END_OF_TIME:
            following.remind_at, following.repeat_lead = remind_at, lead
    db.add(following)
    db.flush()
    task.next_id = following.id
    return following
