"""What a reminder says, and the record of what it has told."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, Select, bindparam, func, select, update

from shared.mail.message import Mail
from shared.mail.sending import render, run_series
from shared.tasks.reminded import Listed, mark_as_listed
from shared.tasks.reminder_times import first_after_today, start_of_today, timing_of
from shared.tasks.reminders import FIRST_LOOK_BACK, IS_THEIRS_AND_OPEN, IS_WANTED, NOW, UNTIL, is_missed
from shared.tasks.tables import Task
from shared.users.tables import User
from shared.users.tokens import unsubscribe_link
from taskflow import clock
from taskflow.database import reading, transaction
from taskflow.database.schema import among

MAX_LISTED = 50
MAX_OVERDUE_LISTED = 10

Rows = list[Row[*tuple[Any, ...]]]
_THESE = among(User.id.expression, "ids")
_PEOPLE = select(User).where(_THESE, IS_WANTED).order_by(User.id)
_MARK = update(User).where(User.id == bindparam("user_id"))


class Reminder(NamedTuple):
    user_id: int
    mail: Mail
    #: New values for the user's columns that say what they have been told.
    marks: dict[str, datetime]
    #: The tasks that no later reminder has to make up for, once this one is sent.
    listed: Sequence[Listed]


def reminders(ids: Sequence[int], until: datetime, series: str | None, run_id: int | None = None) -> Iterator[Reminder]:
    """As they are true now, for those to whom something is left to say. Daily ones name the run that claimed them."""
    now, daily = clock.now(), run_id is not None
    if now > until:
        return
    window = {"ids": ids, "now": now, "until": until}
    with reading() as db:
        people = [user for user in db.scalars(_PEOPLE, {"ids": ids}) if not daily or user.reminder_run == run_id]
        due = _by_person(db.execute(_due(daily), window).all())
        wants_overdue = any(user.overdue_reminders for user in people)
        overdue = _by_person(db.execute(_overdue(daily), window).all() if wants_overdue else [])
    for user in people:
        timing = timing_of(user.reminder_time, user.timezone) if daily else None
        # A mail that has waited past midnight is the new day's reminder.
        if timing and (next_one := first_after_today(timing, user.timezone, now)) > until:
            yield from reminders([user.id], next_one, series, run_id)
            continue
        checked_at = user.overdue_checked_at or now - FIRST_LOOK_BACK
        if due[user.id] or any(row.due_at >= checked_at for row in overdue[user.id]):
            marks = {"overdue_checked_at": now} | ({"reminded_at": now} if daily else {})
            listed = [Listed(row.id, user.id, row.due_at) for row in due[user.id]] if daily else []
            # Each day's is a mail of its own, or yesterday's delivery would be taken for today's.
            its_series = f"{series or run_series()} {start_of_today(user.timezone, now)}" if daily else series
            yield Reminder(user.id, _mail(user, due[user.id], overdue[user.id], now, its_series), marks, listed)


def mark_as_told(sent: Sequence[Reminder]) -> None:
    """Not before they are sent, so that the next reminder makes up for one that could not be."""
    if sent:
        with transaction() as db:
            db.connection().execute(_MARK, [{**each.marks, "user_id": each.user_id} for each in sent])
            mark_as_listed(db, [task for each in sent for task in each.listed])


def _mail(user: User, due: Rows, overdue: Rows, now: datetime, series: str | None) -> Mail:
    zone = clock.parse_zone(user.timezone)

    def spelled(rows: Rows) -> list[tuple[str, str]]:
        return [(row.title, f"{row.due_at.astimezone(zone):%Y-%m-%d %H:%M:%S}") for row in rows]

    def more(rows: Rows) -> int:
        return int(rows[0].total) - len(rows) if rows else 0

    ahead, missed = [row for row in due if row.due_at >= now], [row for row in due if row.due_at < now]
    return render(
        "reminder",
        to=user,
        series=series,
        unsubscribe=unsubscribe_link(user, "reminders"),
        tasks=spelled(ahead),
        more=more(ahead),
        missed=spelled(missed),
        more_missed=more(missed),
        overdue=spelled(overdue),
        more_overdue=more(overdue),
    )


@cache
def _due(daily: bool) -> Select[*tuple[Any, ...]]:
    is_due = (Task.due_at <= UNTIL) & ((Task.due_at >= NOW) | is_missed(daily=daily))
    return _first_of_each(is_due, Task.due_at.asc(), MAX_LISTED)


@cache
def _overdue(daily: bool) -> Select[*tuple[Any, ...]]:
    is_overdue = User.overdue_reminders & (Task.due_at < NOW) & ~is_missed(daily=daily)
    return _first_of_each(is_overdue, Task.due_at.desc(), MAX_OVERDUE_LISTED)


def _first_of_each(which: ColumnElement[bool], order: ColumnElement[Any], limit: int) -> Select[*tuple[Any, ...]]:
    # What is past has a limit of its own, so that it and what is ahead never crowd each other out.
    lists = (User.id, Task.due_at < NOW)
    place = func.row_number().over(partition_by=lists, order_by=[order, Task.id]).label("place")
    total = func.count().over(partition_by=lists).label("total")
    theirs = select(Task.id, Task.assigned_to, Task.title, Task.due_at, place, total).join(User, IS_THEIRS_AND_OPEN)
    tasks = theirs.where(_THESE, which).subquery()
    return select(tasks).where(tasks.c.place <= limit).order_by(tasks.c.place)


def _by_person(rows: Sequence[Row[*tuple[Any, ...]]]) -> dict[int, Rows]:
    found: dict[int, Rows] = defaultdict(list)
    for row in rows:
        found[row.assigned_to].append(row)
    return found
