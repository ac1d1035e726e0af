"""Alerts: a finding that lasts is announced once, and once more when it is over.

They never go through the queue, since the queue may be what is wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from email.utils import parseaddr
from typing import Any

from sqlalchemy import Row, delete, exists, insert, select, update
from sqlalchemy.orm import Session

from taskflow.base.calling import call
from taskflow.base.errors import Permanent
from taskflow.base.redaction import redact
from taskflow.database import cause_of, lock, reading, transaction, upsert
from taskflow.database.schema import db_now, read_clock
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import dashboard_link
from taskflow.hosting.extension import Finding
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.hosting.mail import Alert
from taskflow.hosting.webhooks import request
from taskflow.ledger.incident_tables import incidents, notices
from taskflow.monitoring.webhook_bodies import body_for

log = BackgroundLog(__name__)
#: A flood is one alert, but a job that fails later must not hide behind it.
REPEAT_AFTER = timedelta(minutes=10)
#: Trouble that came back within this time must stay away for as long, before it counts as over.
SETTLE = timedelta(hours=1)
#: The recipient that stands for the webhook's URL, which is a secret and so is not stored.
WEBHOOK = "webhook"
#: How long a notice is left to the process that took it.
SENDING_SECONDS = 180
BATCH = 100
#: One refusal may be a rate limit or a restart.
REFUSALS_TO_TOLERATE = 1
Incident = Row[*tuple[Any, ...]]


def reconcile(db: Session, findings: Sequence[Finding], recipients: Sequence[str], *, grace: float) -> None:
    """Open, raise and end incidents to match the findings, and queue a notice for each recipient."""
    lock(db, "incidents")
    now = read_clock(db)
    ongoing = {row.key: row for row in db.execute(select(incidents).where(incidents.c.ended_at.is_(None)))}
    for finding in findings:
        new = insert(incidents).values(key=finding.key, finding=asdict(finding), since=now, seen_at=now)
        row = ongoing.pop(finding.key, None) or db.execute(new.returning(incidents)).one()
        changes: dict[str, Any] = {"seen_at": now}
        if _is_news(row, finding, now, grace):
            told = sorted({*finding.subjects, *(row.finding["subjects"] if row.raised_at else ())})
            changes |= {"finding": asdict(replace(finding, subjects=told)), "raised_at": now}
            _notify(db, row.id, recipients, recovered=False)
        db.execute(update(incidents).where(incidents.c.id == row.id).values(changes))
    for row in ongoing.values():
        if row.raised_at is None:
            db.execute(delete(incidents).where(incidents.c.id == row.id))
        elif now - row.seen_at >= SETTLE or not _is_flapping(db, row):
            db.execute(update(incidents).where(incidents.c.id == row.id).values(ended_at=now))
            _notify(db, row.id, recipients, recovered=True)


def _is_news(row: Incident, finding: Finding, now: datetime, grace: float) -> bool:
    if row.raised_at is None:
        return bool(finding.urgent or now - row.since >= timedelta(seconds=grace))
    return now - row.raised_at >= REPEAT_AFTER and not set(finding.subjects) <= set(row.finding["subjects"])


def _is_flapping(db: Session, row: Incident) -> bool:
    just_before = (incidents.c.key == row.key) & (incidents.c.ended_at > row.since - SETTLE)
    return bool(row.finding["flaps"] and db.scalar(select(exists().where(just_before))))


def _notify(db: Session, incident_id: int, recipients: Sequence[str], *, recovered: bool) -> None:
    notice = upsert(notices).values(incident_id=incident_id, recovered=recovered, try_at=db_now())
    for recipient in recipients:
        db.execute(notice.values(recipient=recipient).on_conflict_do_nothing())


def send_alert(finding: Finding, since: datetime, recipient: str, *, recovered: bool = False) -> None:
    """Raises whatever the webhook or the host's `send_mail` does."""
    # A cause may quote a server's error, and that a URL.
    alert = Alert(replace(finding, cause=redact(finding.cause)), since, recovered, dashboard_link(finding.page))
    host = current_host()
    if recipient == WEBHOOK:
        if url := settings().alert_webhook_url:
            request(url, body_for(url, alert))
    elif host.send_mail:
        with host.context():
            call(host.send_mail, recipient, alert)


def failure_to_send(finding: Finding, since: datetime, recipient: str, *, recovered: bool) -> str | None:
    """Send it. Returns the cause if it should be tried again."""
    try:
        send_alert(finding, since, recipient, recovered=recovered)
    except Exception as error:
        log.warning("The alert %r did not reach %s: %s", finding.title, recipient, cause_of(error))
        return None if isinstance(error, Permanent) else cause_of(error)
    return None


def alert_recipients(db: Session) -> list[str]:
    host = current_host()
    with host.context():
        addresses = [parseaddr(address)[1].lower() for address in settings().alert_emails] or host.alert_addresses(db)
    return [*([WEBHOOK] if settings().alert_webhook_url else []), *dict.fromkeys(addresses if host.send_mail else ())]


def send_notices() -> None:
    """In order for each recipient, so that a recovery never arrives before its alert."""
    pending = select(notices, incidents.c.finding, incidents.c.since).join(incidents).order_by(notices.c.id)
    with reading() as db:
        # Each channel has a batch of its own, so that a dead mail server does not silence the webhook.
        channels = [notices.c.recipient == WEBHOOK, notices.c.recipient != WEBHOOK]
        rows = [row for channel in channels for row in db.execute(pending.where(channel).limit(BATCH))]
    held_up: set[str] = set()
    for row in rows:
        if row.recipient in held_up or not _take(row.id):
            held_up.add(row.recipient)
            continue
        failure = failure_to_send(Finding(**row.finding), row.since, row.recipient, recovered=row.recovered)
        this = notices.c.id == row.id
        with transaction() as db:
            if failure is None:
                db.execute(delete(notices).where(this))
                continue
            # A host's error is not kept, since nothing says what it may quote.
            noted = {"failures": notices.c.failures + 1, "refusal": failure if row.recipient == WEBHOOK else None}
            db.execute(update(notices).where(this).values(try_at=db_now(settings().lease_seconds * 2), **noted))
        held_up.add(row.recipient)


def _take(notice_id: int) -> bool:
    due = update(notices).where(notices.c.id == notice_id, notices.c.try_at <= db_now())
    with transaction() as db:
        return db.scalar(due.values(try_at=db_now(SENDING_SECONDS)).returning(notices.c.id)) is not None


def webhook_findings(db: Session) -> Iterator[Finding]:
    if not settings().alert_webhook_url:
        return
    lasting = (notices.c.recipient == WEBHOOK) & (notices.c.failures > REFUSALS_TO_TOLERATE)
    if row := db.execute(select(notices).where(lasting).order_by(notices.c.id).limit(1)).first():
        cause = f"An alert has failed to reach the webhook {row.failures:,} times. {row.refusal}"
        remedy = (
            f"Mend the webhook or {settings().variable('alert_webhook_url')}, and try it with "
            "`taskflow doctor --test-alert`. The alerts that wait are sent once it works."
        )
        yield Finding("webhook", "The webhook takes no alerts", cause, remedy, urgent=True)
