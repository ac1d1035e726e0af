"""Who is to be reminded. A daily reminder also makes up for the tasks that fell due before one listed them."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, bindparam, false, func, literal, select, update

from shared.tasks.reminded import IS_OPEN, IS_UNLISTED
from shared.tasks.reminder_times import first_after_today, start_of_today, timing_of
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow import clock
from taskflow.database import reading, transaction
from taskflow.database.schema import Instant, among

BATCH = 1000
#: Until someone's overdue tasks have been checked once, those of this long count as new.
FIRST_LOOK_BACK = timedelta(days=1)

NOW, UNTIL = (bindparam(name, type_=Instant()) for name in ("now", "until"))
IS_WANTED = User.active & User.reminders
IS_THEIRS_AND_OPEN = (Task.assigned_to == User.id) & IS_OPEN


class Assignee(NamedTuple):
    id: int
    name: str
    email: str
    #: How many tasks are a reason to write.
    tasks: int
    until: datetime


def is_missed(*, daily: bool) -> ColumnElement[bool]:
    return (Task.due_at < NOW) & IS_UNLISTED if daily else false()


def assignees_to_remind(until: datetime) -> list[Assignee]:
    """They are active, have not opted out, and have open tasks due between now and `until`, or newly overdue."""
    return [each for batch in _people(IS_WANTED, clock.now(), until, daily=False) for each in batch if each.tasks]


def claim_todays_reminders(who: ColumnElement[bool], run_id: int) -> list[Assignee]:
    """Those of these people who have had no daily reminder today, and need one. It is then up to this run."""
    with reading() as db:
        choices = db.execute(select(User.reminder_time, User.timezone).where(who).distinct()).all()
    claimed = []
    for reminder_time, timezone in choices:
        if (timing := timing_of(reminder_time, timezone)) is None:
            continue
        now = clock.now()
        had_none = User.reminded_at.is_(None) | (User.reminded_at < start_of_today(timezone, now))
        alike = who & (User.reminder_time == reminder_time) & (User.timezone == timezone)
        owed = alike & (had_none | (User.reminder_run == run_id))
        for batch in _people(owed, now, first_after_today(timing, timezone, now), daily=True):
            claimed += _claim(batch, owed, run_id, now)
    return sorted(claimed)


def _people(who: ColumnElement[bool], now: datetime, until: datetime, *, daily: bool) -> Iterator[list[Assignee]]:
    checked_at = func.coalesce(User.overdue_checked_at, literal(now - FIRST_LOOK_BACK, Instant()))
    is_news = (Task.due_at >= NOW) | is_missed(daily=daily) | (User.overdue_reminders & (Task.due_at >= checked_at))
    reasons = IS_WANTED & IS_THEIRS_AND_OPEN & (Task.due_at <= UNTIL) & is_news
    count = select(func.count()).select_from(Task).where(reasons).scalar_subquery()
    query = select(User.id, User.name, User.email, count).where(who).order_by(User.id).limit(BATCH)
    after = 0
    while True:
        with reading() as db:
            rows = db.execute(query.where(User.id > after), {"now": now, "until": until}).all()
        if not rows:
            return
        yield [Assignee._make((*row, until)) for row in rows]
        after = rows[-1].id


def _claim(batch: list[Assignee], owed: ColumnElement[bool], run_id: int, now: datetime) -> list[Assignee]:
    """`owed` is asked again, so that of two runs only one gets a person."""
    theirs = update(User).where(owed, among(User.id.expression, "ids"))
    to_mail = theirs.values(reminder_run=run_id, reminded_at=now).returning(User.id)
    up_to_date = theirs.values(overdue_checked_at=now)
    with transaction() as db:
        taken = set(db.connection().scalars(to_mail, {"ids": [each.id for each in batch if each.tasks]}))
        db.connection().execute(up_to_date, {"ids": [each.id for each in batch if not each.tasks]})
    return [each for each in batch if each.id in taken]
