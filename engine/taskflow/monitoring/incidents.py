"""Incidents: a finding that lasts is announced once, and once more when it is over."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Row, delete, exists, insert, select, update
from sqlalchemy.orm import Session

from taskflow.database import lock, upsert
from taskflow.database.schema import db_now, read_clock
from taskflow.hosting.finding import Finding
from taskflow.ledger.incident_tables import incidents, notices

#: A flood is one alert, but a job that fails later must not hide behind it.
REPEAT_AFTER = timedelta(minutes=10)
#: Trouble that came back within this time must stay away for as long, before it counts as over.
SETTLE = timedelta(hours=1)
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
