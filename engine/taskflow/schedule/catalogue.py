"""All the entries: those that code defines, and those that `schedule:add` stored."""

import difflib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Row, func, select
from sqlalchemy.orm import Session

from taskflow.base.errors import BadInput, NotFound, Refused
from taskflow.base.redaction import passwords_in, redact
from taskflow.database.schema import among
from taskflow.hosting import settings
from taskflow.hosting.keys import Undecryptable, seal, unseal
from taskflow.jobs.definition import Job, find_job, known_jobs
from taskflow.jobs.flags import parse_command
from taskflow.ledger.backlog import any_run
from taskflow.ledger.tables import runs
from taskflow.schedule.entry import Entry, Target
from taskflow.schedule.registry import schedule
from taskflow.schedule.tables import entries
from taskflow.schedule.timing import stored_timing

IS_ADDED = entries.c.command.is_not(None)


class UnknownEntry(NotFound, BadInput):
    pass


class RemovedEntry(UnknownEntry):
    """The ledger still has runs of it."""

    def __init__(self, name: str) -> None:
        super().__init__(f"No entry is named {redact(name)!r} any more. `taskflow schedule:history` lists its runs.")
        self.name = name


def sealed_call(job: Job[...], arguments: Mapping[str, Any]) -> str:
    """What an added entry stores in place of a command line, none of which starts with a brace."""
    return seal(json.dumps({"job": job.name, "arguments": job.signature.dump(arguments)}))


def added_entry(row: Row[*tuple[Any, ...]]) -> Entry:
    """An entry whose job or key has gone is still an entry: each of its slots records what is wrong."""
    entry = Entry(row.name, Target(), stored_timing(row.timing), expires_seconds=row.expires_seconds, added=True)
    text = ""
    try:
        job, arguments = _read_call(text) if (text := unseal(row.command)).startswith("{") else parse_command(text)
    except Undecryptable:
        _, previous = settings().key_variables()
        return replace(entry, broken=f"Its key is gone. If you have it, add it to {previous} and restart the beat.")
    except Refused as error:
        return replace(entry, broken=redact(str(error), passwords=passwords_in(text)))
    return replace(entry, target=Target(job=job, arguments=arguments))


def all_entries(db: Session) -> dict[str, Entry]:
    return {entry.name: entry for entry in entries_named(db, entry_names(db))}


def entry_names(db: Session) -> list[str]:
    """Those of the code in its order, and then the added ones. No entry is decoded for this."""
    added = db.scalars(select(entries.c.name).where(IS_ADDED).order_by(entries.c.name))
    return list(dict.fromkeys([*schedule.entries(), *added]))


def entries_named(db: Session, names: Sequence[str]) -> list[Entry]:
    found = dict(schedule.entries())
    if added := [name for name in names if name not in found]:
        rows = db.execute(select(entries).where(IS_ADDED, among(entries.c.name, "names", added)))
        found |= {row.name: added_entry(row) for row in rows}
    return [found[name] for name in names if name in found]


def find_entry(db: Session, name: str) -> Entry:
    """The entry that a person means by this name."""
    # PostgreSQL refuses to be asked for some of the characters that no name can hold.
    if name.isprintable() and (exact := entries_named(db, [name])):
        return exact[0]
    known = entry_names(db)
    if (meant := meant_by(name, known)) and (loose := entries_named(db, [meant])):
        return loose[0]
    typed = redact(" ".join(name.split()))
    for past in dict.fromkeys((name, typed)):
        if past.isprintable() and any_run(db, runs.c.schedule == past):
            raise RemovedEntry(past)
    close = difflib.get_close_matches(typed, known[:1000], n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "`taskflow schedule:list` shows them all."
    raise UnknownEntry(f"No entry is named {typed!r}. {hint}")


def zone_of(db: Session, name: str) -> str:
    """The zone in which the entry's slots were planned, or UTC if it is gone. It needs none of the app's code."""
    stored = db.scalar(select(entries.c.timing).where(entries.c.name == name))
    return stored_timing(stored).timezone if stored else "UTC"


def meant_by(name: str, known: Iterable[str]) -> str | None:
    """The known name that differs from it in no more than case, spacing and a masked password."""
    typed = redact(" ".join(name.split())).lower()
    alike = [each for each in known if " ".join(each.lower().split()) == typed]
    return name if name in alike else next(reversed(alike), None)


def added_name_like(db: Session, name: str) -> str | None:
    """The name of the added entry that has this one, in any letter case."""
    names = select(entries.c.name).where(IS_ADDED)
    if name.isascii():  # SQLite knows the case of no other letters
        names = names.where(func.lower(entries.c.name) == func.lower(name))
    return next((each for each in db.scalars(names).all() if each.lower() == name.lower()), None)


def _read_call(text: str) -> tuple[Job[...], dict[str, Any]]:
    call = json.loads(text)
    job = known_jobs().get(call["job"]) or find_job(call["job"])
    return job, job.signature.load(call["arguments"])
