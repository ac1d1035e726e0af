"""Mail about single tasks: that one has been assigned, and its own reminder."""

from collections.abc import Set
from contextlib import suppress
from datetime import datetime

from sqlalchemy import update
from sqlalchemy.orm import Session

from shared.mail.sending import PATIENT, send
from shared.tasks.notices import BySender, Kind, add_notice, notice_mail, take_notices
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow import Postpone, Refused, Skip, clock, current_run, job
from taskflow.database import reading
from taskflow.operations import cancel

#: A mail waits until no further notice has come for this many seconds, but at most a minute.
WAITS: dict[Kind, int] = {"assignment": 60, "reminder": 2}
LONGEST_POSTPONEMENT = 365 * 86400


def plan_mail(db: Session, user: User, task: Task, changed: Set[str], now: datetime) -> None:
    """Call it in the transaction in which `user` has changed these fields, so that its runs commit with them."""
    is_open = task.status != "done"
    if not is_open or "remind_at" in changed:
        drop_reminder(db, task)
    # A new one can be over already in the next task of a series. It is then mailed at once.
    if is_open and task.remind_at and not task.reminder_run and (task.remind_at > now or "remind_at" in changed):
        _keep_reminder(db, task, reminder_due.using(at=task.remind_at).dispatch(task.id))
    if is_open and "assigned_to" in changed and task.assigned_to and task.assigned_to != user.id:
        _notify(db, "assignment", task.assigned_to, user.id, task.id)


def drop_reminder(db: Session, task: Task) -> None:
    if task.reminder_run:
        with suppress(Refused):  # it has ended
            cancel(db, task.reminder_run, "Its task was finished or deleted, or has another remind_at.")
        _keep_reminder(db, task, None)


@job("tasks:reminder-due", internal=True, tags=["task_id"])
def reminder_due(task_id: int) -> None:
    """It waits in the queue until the task's `remind_at`."""
    run = current_run()
    with run.completing() as db:
        task = db.get(Task, task_id)
        if task is None or task.remind_at is None or task.reminder_run != run.id:
            raise Skip("The task no longer has this reminder.")
        if (early := (task.remind_at - clock.now()).total_seconds()) > 0:  # the sync driver ignores delays
            raise Postpone("Its time has not come.", seconds=min(early, LONGEST_POSTPONEMENT))
        _notify(db, "reminder", task.assigned_to or task.created_by, task.created_by, task.id)


def _route(kind: Kind, user_id: int, sender_id: int) -> str:
    return f"{kind} from {sender_id} to {user_id}"


# The rate is for each sender, so one who floods holds back only their own notices. Those wait, and none is lost.
@job("tasks:gather-notices", internal=True, rate="5/hour", rate_key=_route)
def gather_notices(kind: Kind, user_id: int, sender_id: int) -> None:
    _gather(kind, user_id)


# Higher, so that they come on time. They need one too, since anyone can give their account someone else's address.
@job("tasks:gather-own-reminders", internal=True, rate="20/hour", rate_key="user_id")
def gather_own_reminders(kind: Kind, user_id: int, sender_id: int) -> None:
    _gather(kind, user_id)


def _gather(kind: Kind, user_id: int) -> None:
    """Put all that wait for this user in one mail, whoever they are from."""
    with current_run().completing() as db:
        if not (mails := take_notices(db, kind, user_id)):
            raise Skip("An earlier mail has taken them.")
        for tasks in mails:
            mail_notices.dispatch(kind, user_id, tasks)


# A run of its own, so that its retries count against no rate, and are all of the same mail.
@job("tasks:mail-notices", queue="mail", internal=True, **PATIENT)
def mail_notices(kind: Kind, user_id: int, tasks: BySender) -> None:
    with reading() as db:
        mail = notice_mail(db, kind, user_id, tasks)
    if mail is None:
        raise Skip("By now the tasks are finished, changed or someone else's, or the user wants no such mail.")
    send(mail)


def _notify(db: Session, kind: Kind, user_id: int, sender_id: int, task_id: int) -> None:
    add_notice(db, kind, user_id, sender_id, task_id)
    gather = gather_own_reminders if sender_id == user_id else gather_notices
    once = gather.using(debounce=_route(kind, user_id, sender_id), delay=WAITS[kind], max_wait=60)
    once.dispatch(kind, user_id, sender_id)


def _keep_reminder(db: Session, task: Task, run_id: int | None) -> None:
    """It is no edit, so `changed_at` stays."""
    db.execute(update(Task).filter_by(id=task.id).values(reminder_run=run_id, changed_at=Task.changed_at))
