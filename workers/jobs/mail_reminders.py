"""Sending reminders. Each has a run of its own, except in a crowd, where the runs would cost more than the mails."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from sqlalchemy import case, func, select

from shared.mail.errors import MailError
from shared.mail.history import accepted_by_recipient
from shared.mail.sending import PATIENT, run_series, send
from shared.tasks.reminder_mails import Reminder, mark_as_told, reminders
from shared.tasks.reminders import Assignee
from taskflow import Part, Postpone, RunFailed, Skip, current_run, job
from taskflow.database import reading
from taskflow.database.schema import among
from taskflow.history import run_rows

CROWD = 500
BATCH = 25
#: A batch is read at its start, and holds a thread. After this long, it leaves the rest to runs of their own.
BATCH_SECONDS = 10

Tally = dict[str, int]


@job("tasks:mail-reminder", queue="mail", internal=True, **PATIENT)
def mail_reminder(user_id: int, until: datetime, series: str | None, claimed_by: int | None = None) -> bool:
    if not send_one(user_id, until, series, claimed_by):
        raise Skip("By now nothing is due, a later reminder has taken over, or the assignee wants none.")
    return True


@job("tasks:mail-reminders", queue="mail", internal=True, **PATIENT)
def mail_batch(user_ids: list[int], until: datetime, series: str | None, claimed_by: int | None) -> Tally:
    """Try each mail once. One that fails gets a run of its own, with all its tries."""
    run = current_run()
    may_repeat = series is not None
    series = series or run_series()
    sent, left = run.step("first tries", _try_each, user_ids, until, series, claimed_by, may_repeat)
    parts = [mail_reminder.part(each, until, series, claimed_by) for each in left]
    endings = run.gather("the rest", parts, allow_failures=True) if parts else []
    return tally([*endings, {"sent": sent, "skipped": len(user_ids) - sent - len(left)}])


def send_one(user_id: int, until: datetime, series: str | None, claimed_by: int | None = None) -> bool:
    """False if nothing is left to say."""
    sent = [_sent(each) for each in reminders([user_id], until, series, claimed_by)]
    mark_as_told(sent)
    return bool(sent)


def mails_to(assignees: Sequence[Assignee], series: str | None, claimed_by: int | None) -> Iterator[Part]:
    alike: dict[datetime, list[int]] = defaultdict(list)
    for each in assignees:
        alike[each.until].append(each.id)
    for until, ids in alike.items():
        batched = len(ids) - len(ids) % BATCH if len(assignees) >= CROWD else 0
        for start in range(0, batched, BATCH):
            yield mail_batch.part(ids[start : start + BATCH], until, series, claimed_by)
        yield from (mail_reminder.part(each, until, series, claimed_by) for each in ids[batched:])


def tally(endings: Sequence[object]) -> Tally:
    counts = Counter[str]()
    cut_short: dict[str, list[int]] = defaultdict(list)
    for each in endings:
        if isinstance(each, dict):
            counts.update(each)
        elif isinstance(each, RunFailed):
            cut_short["refused" if each.state == "failed" else "skipped"].append(each.run_id)
        else:
            counts["refused" if isinstance(each, Exception) else "sent" if each else "skipped"] += 1
    for untried, run_ids in cut_short.items():
        counts.update(_from_deliveries(run_ids, untried))
    return {ending: counts[ending] for ending in ("sent", "refused", "skipped")}


def _from_deliveries(run_ids: list[int], untried: str) -> Counter[str]:
    """What became of the mails of runs that gave no result. Those that were never tried count as `untried`."""
    run = run_rows.c
    with reading() as db:
        size = case((run.job == mail_batch.name, BATCH), else_=1)
        totals = select(func.sum(size), func.min(run.created_at)).where(among(run.id, "ids", run_ids))
        mails, since = db.execute(totals).one()
        senders = [*run_ids, *db.scalars(select(run.id).where(among(run.parent_id, "ids", run_ids)))]
        if db.scalar(select(run.id).where(among(run.id, "ids", senders), run.stopping).limit(1)):
            raise Postpone("a mail's run is still stopping, and may yet send.", seconds=1)
        accepted = accepted_by_recipient(db, senders, since=since)
    counts = Counter("sent" if each else "refused" for each in accepted.values())
    counts[untried] += mails - len(accepted)
    return counts


def _try_each(
    user_ids: list[int], until: datetime, series: str, claimed_by: int | None, may_repeat: bool
) -> tuple[int, list[int]]:
    """How many were sent, and who is left."""
    if current_run().attempt > 1:  # one of these mails may be what broke the last attempt
        return 0, user_ids
    deadline = time.monotonic() + BATCH_SECONDS
    sent, left = [], []
    try:
        for each in reminders(user_ids, until, series, claimed_by):
            if time.monotonic() < deadline:
                with suppress(MailError):
                    sent.append(_sent(each._replace(mail=replace(each.mail, may_repeat=may_repeat))))
                    continue
            left.append(each.user_id)
    finally:
        mark_as_told(sent)
    return len(sent), left


def _sent(reminder: Reminder) -> Reminder:
    """If an earlier attempt sent it, that mail may have listed other tasks, so none counts as listed."""
    return reminder if send(reminder.mail) else reminder._replace(listed=[])
