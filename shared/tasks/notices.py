"""Notices: that someone has been given a task, or is to be reminded of one. They wait here, to share a mail."""

from collections import defaultdict
from typing import Any, Literal

from sqlalchemy import delete, func, insert, select
from sqlalchemy.orm import Session

from shared.mail.message import Mail
from shared.mail.sending import render
from shared.tasks.reminded import IS_OPEN
from shared.tasks.tables import Task, notices
from shared.users.tables import User
from shared.users.tokens import Subscription, unsubscribe_link
from taskflow import clock
from taskflow.database.schema import among

Kind = Literal["assignment", "reminder"]
#: Tasks' ids, by the id of the user whom they come from.
BySender = dict[int, list[int]]

#: For each sender, so that one person's heap hides nobody else's task.
MAX_LISTED = 50
#: In one mail, whose run's arguments may take 1 MB.
_MAX_TASKS = 40_000
_SUBSCRIPTIONS: dict[Kind, Subscription] = {"assignment": "assignment_mail", "reminder": "reminders"}


def add_notice(db: Session, kind: Kind, user_id: int, sender_id: int, task_id: int) -> None:
    db.execute(insert(notices).values(kind=kind, user_id=user_id, sender_id=sender_id, task_id=task_id))


def take_notices(db: Session, kind: Kind, user_id: int) -> list[BySender]:
    """Remove all that wait for this user, and return those of each mail. A task counts once, as its latest sender's."""
    theirs = delete(notices).filter_by(kind=kind, user_id=user_id)
    taken = sorted(db.execute(theirs.returning(notices.c.id, notices.c.task_id, notices.c.sender_id)))
    mails: dict[int, BySender] = defaultdict(dict)
    for number, (task_id, sender_id) in enumerate({each.task_id: each.sender_id for each in taken}.items()):
        mails[number // _MAX_TASKS].setdefault(sender_id, []).append(task_id)
    return list(mails.values())


def notice_mail(db: Session, kind: Kind, user_id: int, tasks: BySender) -> Mail | None:
    """Of those tasks for which the notice is still true. None if there are none, or the user wants no such mail."""
    user = db.get_one(User, user_id)
    if not user.active or not getattr(user, _SUBSCRIPTIONS[kind]):
        return None
    lists = [found for sender_id, ids in tasks.items() if (found := _listing(db, kind, user, sender_id, ids))]
    if not lists:
        return None
    link = unsubscribe_link(user, _SUBSCRIPTIONS[kind])
    return render("notice", to=user, unsubscribe=link, kind=kind, lists=lists, total=sum(it["total"] for it in lists))


def _listing(db: Session, kind: Kind, user: User, sender_id: int, ids: list[int]) -> dict[str, Any] | None:
    if kind == "assignment":
        still_true = Task.assigned_to == user.id
    else:
        still_true = (func.coalesce(Task.assigned_to, Task.created_by) == user.id) & (Task.remind_at <= clock.now())
    query = select(Task.title, Task.due_at, func.count().over().label("total"))
    query = query.where(among(Task.id.expression, "ids", ids), IS_OPEN, still_true)
    if not (rows := db.execute(query.order_by(Task.due_at.nulls_last(), Task.id).limit(MAX_LISTED)).all()):
        return None
    zone = clock.parse_zone(user.timezone)
    tasks = [(row.title, row.due_at and f"{row.due_at.astimezone(zone):%Y-%m-%d %H:%M:%S}") for row in rows]
    return {"sender": db.get_one(User, sender_id), "tasks": tasks, "total": rows[0].total}
