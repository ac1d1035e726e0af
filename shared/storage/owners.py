"""Whose a file is, where several installations share a storage.

A row that names a file proves nothing, since a copy of the database has the same rows. So a file's name carries its
owner, and an owner's name comes from what a copy does not take along: where the database is, APP_ENV and APP_URL.
"""

import hashlib
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import Connection, exists, func, select, text, update

from shared.settings import settings
from shared.storage import Missing, StorageError, storage
from shared.storage.folder import Folder
from shared.storage.tables import storage_owners
from taskflow import clock
from taskflow.database import reading, transaction, upsert

#: An earlier owner that is silent for this long has moved here, and was not copied. Its files are then ours.
INHERIT_AFTER = timedelta(days=30)
_OWNED = re.compile(r"\.by-([0-9a-f]{16})\.\w+$")
#: So many of a name's digits stand for the database and APP_ENV. The rest stand for APP_URL.
_DATABASE_DIGITS = 10
_SIGNS_OF_LIFE = ".taskflow-owners"


@dataclass(frozen=True)
class Owner:
    """This installation."""

    name: str
    is_first: bool
    inherited: frozenset[str]

    def wrote(self, file: str) -> bool:
        """Whether the name alone shows that the file is ours."""
        return owner_of(file) == self.name or owner_of(file) in self.inherited

    def may_delete(self, file: str) -> bool:
        """For a file that one of our rows names."""
        return self.wrote(file) or (self.is_first and owner_of(file) is None)


def owned_name(stem: str, suffix: str, owner: str) -> str:
    return f"{stem}.by-{owner}.{suffix}"


def owner_of(file: str) -> str | None:
    return found[1] if (found := _OWNED.search(file)) else None


def this_owner() -> Owner:
    """Also shows any copy of this installation that the original is still in use."""
    with reading() as db:
        name = owner_name(db.connection())
        known = db.scalar(select(storage_owners.c.name).where(storage_owners.c.name == name))
    if not known:
        with transaction() as db:
            row = {"name": name, "since": clock.now(), "first": ~exists().select_from(storage_owners)}
            db.execute(upsert(storage_owners).values(row).on_conflict_do_nothing())
    with reading() as db:
        owners = {row.name: row for row in db.execute(select(storage_owners))}
    with suppress(StorageError):  # whatever the caller does next will say so
        storage().put(f"{_SIGNS_OF_LIFE}/{name}", clock.iso(clock.now()).encode())
    mine = owners.pop(name)
    inherited = frozenset(each for each in owners if _has_gone(each, mine.since))
    return Owner(name, mine.first or any(owners[each].first for each in inherited), inherited)


def delete_if_ours(file: str) -> None:
    """For a file that one of our rows names."""
    if this_owner().may_delete(file):
        storage().delete(file)


def claim_path(path: str, owner: Owner) -> str | None:
    """Take a name that a person chose, and that so carries no owner. Returns another's claim, if that stands."""
    claim = f".taskflow-claims/{hashlib.sha256(path.encode()).hexdigest()[:32]}"
    holder = storage().read_or_create(claim, owner.name.encode()).decode()
    # Whatever APP_URL was then: an export can wait for its deletion, but an entry cannot wait for its file.
    if holder[:_DATABASE_DIGITS] not in {name[:_DATABASE_DIGITS] for name in (owner.name, *owner.inherited)}:
        return claim
    if holder != owner.name:
        storage().put(claim, owner.name.encode())
    return None


def take_over() -> int:
    """Inherit from this database's earlier owners now, as if they had long been silent. Returns how many there are."""
    name = this_owner().name
    with transaction() as db:
        earlier = db.scalars(select(storage_owners.c.name).where(storage_owners.c.name != name)).all()
        long_ago = clock.now() - 2 * INHERIT_AFTER  # with room for hosts whose clocks are behind
        db.execute(update(storage_owners).where(storage_owners.c.name == name).values(since=long_ago))
    for each in earlier:
        storage().delete(f"{_SIGNS_OF_LIFE}/{each}")
    return len(earlier)


def owner_name(connection: Connection) -> str:
    # Unless it is deployed, APP_URL follows PORT, which differs between an installation's processes.
    site = settings().app_url if settings().deployed else ""
    place = _postgresql_place(connection) if connection.dialect.name == "postgresql" else _sqlite_place(connection)
    database, address = (hashlib.sha256(each.encode()).hexdigest() for each in (f"{settings().app_env} {place}", site))
    return database[:_DATABASE_DIGITS] + address[:6]


def _postgresql_place(connection: Connection) -> str:
    """Asked of the server, since processes may reach it by different addresses."""
    may_ask = connection.scalar(select(func.has_function_privilege("pg_control_system()", "execute")))
    cluster = connection.scalar(text("SELECT system_identifier FROM pg_control_system()")) if may_ask else None
    database, schema = connection.execute(text("SELECT current_database(), current_schema()")).one()
    return f"{cluster} {database} {schema}"


def _sqlite_place(connection: Connection) -> str:
    """Hosts may have the same path, so a random word lies beside the file."""
    file = Path(str(connection.engine.url.database)).resolve()
    word = Folder(file.parent).read_or_create(f"{file.name}-owner", secrets.token_hex(8).encode())
    return f"{file} {word.decode()}"


def _has_gone(owner: str, since: datetime) -> bool:
    long_ago = clock.now() - INHERIT_AFTER
    if since > long_ago:
        return False
    try:
        return datetime.fromisoformat(storage().read(f"{_SIGNS_OF_LIFE}/{owner}").decode()) <= long_ago
    except Missing:
        return True
    except (StorageError, ValueError):
        return False
