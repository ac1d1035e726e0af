"""Moving added entries to the current key. Runs are pruned in time, but an entry would need its old key for good."""

from contextlib import suppress

from sqlalchemy import bindparam, select, update

from taskflow.database import reading, transaction
from taskflow.hosting import settings
from taskflow.hosting.keys import Undecryptable, key_of, seal, unseal
from taskflow.schedule.catalogue import IS_ADDED
from taskflow.schedule.planner import MAX_ENTRIES
from taskflow.schedule.tables import entries

# An entry that was replaced meanwhile keeps its new command.
_RESEAL = update(entries).where(entries.c.name == bindparam("entry"), entries.c.command == bindparam("old"))


def reseal_entries() -> None:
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
