from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import Field
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from shared.mail.errors import MailError
from shared.mail.sending import run_series
from shared.tasks.reminded import drop_backlog
from shared.tasks.reminder_times import DEFAULT_ENTRY, cron_of, default_timing, has_passed_today, timing_of
from shared.tasks.reminders import Assignee, assignees_to_remind, claim_todays_reminders
from shared.users.accounts import OwnChanges, update_user
from shared.users.tables import User
from taskflow import Part, Permanent, Skip, clock, current_attempt, current_run, job
from taskflow.database import lock, reading, transaction
from taskflow.operations import text_table
from taskflow.schedule import operations
from workers.jobs.mail_reminders import Tally, mails_to, send_one, tally

#: On a worker. A run's stored output holds not many more.
MAX_SHOWN = 500


@job("tasks:remind")
def remind(hours: Annotated[float, Field(gt=0, le=24 * 366)] = 24) -> Tally:
    """Mail each assignee their tasks that are due within this many hours."""
    run = current_run()
    if run.slot and current_attempt().claim.schedule == DEFAULT_ENTRY and default_timing():
        with transaction() as db:
            _keep_an_entry_for_each_choice(db)  # also mends one that was removed by hand
        return _gather(_daily_mails(User.reminder_time.is_(None)))
    until = (run.slot or clock.now()) + timedelta(hours=hours)
    return _send_now(until) if current_attempt().by_hand else _gather(_extra_mails(until))


@job("tasks:remind-at", internal=True)
def remind_at(time: str, timezone: str) -> Tally:
    """The daily reminder of those who have chosen this time in this zone."""
    mails = _daily_mails((User.reminder_time == time) & (User.timezone == timezone))
    return _gather(_unless_stopped(mails) if current_run().slot else mails)


@job("tasks:remind-today", internal=True)
def remind_today(user_id: int) -> Tally:
    """The daily reminder of someone who has moved it to a time that is over for today."""
    return _gather(_unless_stopped(_daily_mails(User.id == user_id)))


def update_user_and_reminders(
    db: Session, user_id: int, given: OwnChanges, before: Callable[[User], None] = lambda _: None
) -> User:
    """Like `update_user`, and their reminders follow the change."""
    changed: set[str] = set()

    def compare(unchanged: User) -> None:
        before(unchanged)
        changed.update(given.differences_from(unchanged))

    user = update_user(db, user_id, given, compare)
    if changed & {"active", "reminders"} and user.active and user.reminders:
        drop_backlog(db, user.id)
    if changed & {"reminder_time", "timezone"}:
        _follow_the_move(db, user)
    return user


def _follow_the_move(db: Session, user: User) -> None:
    _keep_an_entry_for_each_choice(db)
    if user.reminder_time and operations.is_paused(db, _entry_of(user.reminder_time, user.timezone)):
        return
    timing = timing_of(user.reminder_time, user.timezone)
    # The run finds out whether they have had today's.
    if timing and has_passed_today(timing, user.timezone, clock.now()):
        remind_today.using(unique=user.id).dispatch(user.id)


def _entry_of(time: str, timezone: str) -> str:
    return f"{remind_at.name} {time} {timezone}"


def _keep_an_entry_for_each_choice(db: Session) -> None:
    """So a run starts only at a time that someone has chosen, and `schedule:why` answers for it."""
    lock(db, "reminder times")
    choices = db.execute(select(User.reminder_time, User.timezone).where(User.reminder_time.is_not(None)).distinct())
    wanted = {_entry_of(str(time), timezone): (str(time), timezone) for time, timezone in choices}
    present = {name for name in operations.entry_names(db) if name.startswith(f"{remind_at.name} ")}
    for name in present - wanted.keys():
        if not operations.is_paused(db, name):  # or a user could end an operator's pause, by leaving and coming back
            operations.remove(name)
    for name in wanted.keys() - present:
        time, timezone = wanted[name]
        operations.add(name, remind_at, cron_of(time), timezone, arguments={"time": time, "timezone": timezone})


def _gather(mails: Iterator[Part]) -> Tally:
    """`mails` is a generator, so that only the pass which queues them looks for them."""
    run = current_run()
    operations.allow_overlap(run.id)  # a mail may wait for days
    return _counted(run.gather("mails", mails, allow_failures=True))


def _unless_stopped(mails: Iterator[Part]) -> Iterator[Part]:
    """An operator who stops the reminders means all of them, whatever times people have chosen."""
    with reading() as db:
        entry = operations.listing_of(db, DEFAULT_ENTRY)
    # Not for maintenance mode, which only delays a run that is queued already.
    if entry is None or entry.paused or not entry.can_run:
        cause = entry.skipped_because if entry else "The entry is not in the schedule."
        raise Skip(f"Every daily reminder stops with {DEFAULT_ENTRY}. {cause}")
    yield from mails


def _daily_mails(who: ColumnElement[bool]) -> Iterator[Part]:
    run_id = current_run().id
    yield from mails_to(_shown(claim_todays_reminders(who, run_id)), None, run_id)


def _extra_mails(until: datetime) -> Iterator[Part]:
    # An earlier attempt, by hand, may have sent some. Under its series, those are not sent again.
    series = run_series() if current_run().attempt > 1 else None
    yield from mails_to(_shown(assignees_to_remind(until)), series, None)


def _send_now(until: datetime) -> Tally:
    assignees = _shown(assignees_to_remind(until))
    endings: list[object] = []
    for assignee in assignees:
        try:
            endings.append(send_one(assignee.id, until, run_series()))
        except MailError as error:
            endings.append(error)
            print(f"Not sent to {assignee.name} <{assignee.email}>: {error}")
        current_run().progress(len(endings), of=len(assignees))
    if (counts := _counted(endings))["refused"]:
        raise Permanent(f"{counts['refused']} of {len(endings)} mails failed. Retrying this run sends only those.")
    return counts


def _shown(assignees: list[Assignee]) -> list[Assignee]:
    shown = assignees if current_attempt().by_hand else assignees[:MAX_SHOWN]
    rows = [(each.name, each.tasks, each.email) for each in shown]
    print(text_table(["Assignee", "Tasks", "Address"], rows) if rows else "No tasks are due soon.")
    if more := len(assignees) - len(shown):
        print(f"And {more:,} more.")
    return assignees


def _counted(endings: list[object]) -> Tally:
    counts = tally(endings)
    if endings:
        print(f"{counts['sent']:,} sent, {counts['refused']:,} refused, {counts['skipped']:,} skipped.")
    return counts
