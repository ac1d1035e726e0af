"""Finding the job, entry or queue that a person means."""

import difflib
from collections.abc import Iterable

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from taskflow.base.errors import NotFound
from taskflow.base.options import queue_name
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.backlog import any_run
from taskflow.ledger.tables import runs
from taskflow.schedule.tables import entries


def proper_name(db: Session, typed: str) -> str | None:
    """A job's or an entry's name, typed in any letter case. None means that neither the code nor a run has it."""
    typed = typed.strip()
    if typed in known_jobs() or any_run(db, runs.c.job == typed) or any_run(db, runs.c.schedule == typed):
        return typed
    entry: str | None = db.scalar(select(entries.c.name).where(func.lower(entries.c.name) == func.lower(typed)))
    return next((name for name in known_jobs() if name.lower() == typed.lower()), entry)


def known_name(db: Session, text: str) -> str:
    if name := proper_name(db, text):
        return name
    raise NotFound(f"No job or entry is named {text[:80]!r}.{suggestion(text, known_jobs())}")


def known_queue(db: Session, text: str) -> str:
    name, declared = queue_name(text), {job.queue_name for job in known_jobs().values()}
    if name in declared or any_run(db, runs.c.queue == name):
        return name
    raise NotFound(f"No job or run has the queue {name!r}.{suggestion(name, declared)}")


def suggestion(typed: str, names: Iterable[str]) -> str:
    return "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(typed.lower(), list(names), n=1))
