"""The entries that are stored while everything runs: adding, replacing and resealing them."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sqlalchemy import bindparam, delete, select, update
from sqlalchemy.orm import Session

from taskflow.base.errors import BadInput
from taskflow.base.options import Duration
from taskflow.base.redaction import redact
from taskflow.database import reading, transaction
from taskflow.database.belonging import transaction_for
from taskflow.hosting import settings
from taskflow.hosting.keys import Undecryptable, key_of, seal, unseal
from taskflow.jobs.definition import Job
from taskflow.schedule import schedule_clock
from taskflow.schedule.catalogue import IS_ADDED, added_entry, added_name_like, sealed_call
from taskflow.schedule.definitions import change_times, insert_missing, plan_owed
from taskflow.schedule.entry import Entry
from taskflow.schedule.planner import MAX_ENTRIES, EntryRow, lock_entries
from taskflow.schedule.registry import Schedule, schedule
from taskflow.schedule.tables import entries

# An entry that was replaced meanwhile keeps its new command.
_RESEAL = update(entries).where(entries.c.name == bindparam("entry"), entries.c.command == bindparam("old"))


def add(
    name: str,
    job: Job[...] | str,
    cron: str,
    timezone: str | None = None,
    *,
    arguments: Mapping[str, Any] | None = None,
    expires: Duration | str | None = None,
    replace: bool = False,
) -> Entry:
    """Store an entry that runs a job: a `Job` or its name with `arguments`, or a command line. Beats pick it up."""
    entry, command = _checked(name, job, cron, timezone, arguments, expires)
    if entry.name.lower() in map(str.lower, schedule.entries()):
        raise BadInput(f"An entry named {entry.name!r} exists already. It is defined in code, so change it there.")
    with transaction_for(f"The new entry {redact(entry.name)!r}") as db:
        # A row without a command is what an entry that has left the code leaves behind.
        db.execute(delete(entries).where(entries.c.name == entry.name, ~IS_ADDED))
        while True:  # again only if another transaction adds or removes this name meanwhile
            taken = added_name_like(db, entry.name)
            if not taken and insert_missing(db, [entry], schedule_clock.now(db), **_stored(entry, command)):
                return entry
            if not replace:
                raise BadInput(f"An entry named {entry.name!r} exists already. To change it, use `replace`.")
            for row in lock_entries(db, entries.c.name == (taken or entry.name), wait=True):
                return _replace(db, row, entry, command)


def reseal_entries() -> None:
    """Move them to the current key. Runs are pruned in time, but an entry would need its old key for good."""
    if not settings().app_previous_keys:
        return
    with reading() as db:
        rows = db.execute(select(entries.c.name, entries.c.command).where(IS_ADDED).order_by(entries.c.name)).all()
    changes = []
    for name, sealed in rows:
        with suppress(Undecryptable):  # its slots and `doctor` say so
            if key_of(sealed) != 0:  # it would not open once the previous keys are dropped
                changes.append({"entry": name, "old": sealed, "command": seal(unseal(sealed))})
    for start in range(0, len(changes), MAX_ENTRIES):
        with transaction() as db:
            db.connection().execute(_RESEAL, changes[start : start + MAX_ENTRIES])


def _checked(
    name: str,
    job: Job[...] | str,
    cron: str,
    timezone: str | None,
    arguments: Mapping[str, Any] | None,
    expires: Duration | str | None,
) -> tuple[Entry, str]:
    """The entry, and its sealed command."""
    if not isinstance(arguments, Mapping | None) or not all(isinstance(key, str) for key in arguments or ()):
        raise BadInput('`arguments` holds values by the names of their parameters, as in {"days": 7}.')
    line = job if isinstance(job, str) and not arguments else None
    if arguments and isinstance(job, str) and len(job.split()) > 1:
        raise BadInput("Give the job's arguments either in its command line or as `arguments`, not both.")
    definition = Schedule().job(job, **arguments or {}) if line is None else Schedule().command(line)
    definition.cron(cron).name(name)
    if expires is not None:
        definition.expires(expires)
    entry = dataclasses.replace((definition.timezone(timezone) if timezone else definition).build(), added=True)
    return entry, sealed_call(entry.job, entry.target.arguments) if line is None else seal(line)


def _stored(entry: Entry, command: str) -> dict[str, Any]:
    return {"command": command, "expires_seconds": entry.expires_seconds}


def _replace(db: Session, row: EntryRow, entry: Entry, command: str) -> Entry:
    """It keeps the stored spelling of its name, and with that its history and its pause."""
    if row.command is None:
        raise BadInput(f"An entry named {row.name!r} exists already. A beat has just stored it from its code.")
    entry, old, now = dataclasses.replace(entry, name=row.name), added_entry(row), schedule_clock.now(db)
    # The slots that are due run as they would have with a prompt beat, unless the old job can no longer be queued.
    plan_owed(db, entry if old.broken else old, now)
    if entry.timing.stored != row.timing:
        change_times(db, entry, max(now, row.planned_until))
    db.execute(update(entries).where(entries.c.name == row.name).values(_stored(entry, command)))
    return entry
