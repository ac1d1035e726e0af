"""Deleting old and stuck exports, and the files that crashes left behind."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice

from sqlalchemy import ColumnElement, delete, select

from shared.exports.files import FOLDER, export_id_of
from shared.exports.scratch import clear_abandoned_scratch
from shared.exports.stuck import STUCK_AFTER
from shared.exports.tables import IS_PENDING, IS_STUCK, Export
from shared.exports.transitions import HAS_LIVE_RUN
from shared.storage import StorageError, Unlistable, storage
from shared.storage.owners import Owner, this_owner
from taskflow import clock
from taskflow.database import long_transactions, reading, transaction

BATCH = 1000
STATEMENT_SECONDS = 300
MAX_PROBLEMS_KEPT = 20


@dataclass
class Pruned:
    old: int = 0
    stuck: int = 0
    stray_files: int = 0
    #: Those that deleted rows named, and that another installation wrote.
    foreign_files: int = 0
    undeletable: int = 0
    problems: list[str] = field(default_factory=list)

    def note(self, name: str, error: StorageError) -> None:
        self.undeletable += 1
        self.problems = [*self.problems, f"{name}: {error}"][:MAX_PROBLEMS_KEPT]


def prune_exports(days: int) -> Pruned:
    """An export whose run is live is never deleted, however old: it was accepted, and will be delivered."""
    now, owner, pruned = clock.now(), this_owner(), Pruned()
    stuck = (Export.created_at < now - STUCK_AFTER) & (IS_STUCK | IS_PENDING)
    with long_transactions(STATEMENT_SECONDS):
        pruned.stuck = _delete_where(stuck & ~HAS_LIVE_RUN, owner, pruned)
        pruned.old = _delete_where((Export.created_at < now - timedelta(days=days)) & ~IS_PENDING, owner, pruned)
        clear_abandoned_scratch()
        try:
            _delete_strays(filter(owner.wrote, storage().names(FOLDER)), pruned)
        except Unlistable:
            pass  # the doctor reports it, and no later prune would do better
        except StorageError as error:
            pruned.note(FOLDER, error)
    return pruned


def _delete_where(condition: ColumnElement[bool], owner: Owner, pruned: Pruned) -> int:
    deleted = after = 0
    while True:
        with reading() as db:
            page = select(Export.id, Export.file).where(condition, Export.id > after).order_by(Export.id)
            rows = db.execute(page.limit(BATCH)).all()
        if not rows:
            return deleted
        after = rows[-1].id
        foreign = {row.file for row in rows if row.file and not owner.may_delete(row.file)}
        pruned.foreign_files += len(foreign)
        # A row whose file cannot be deleted stays, so that the next prune tries again.
        cleared = [row.id for row in rows if row.file is None or row.file in foreign or _delete_file(row.file, pruned)]
        with transaction() as db:
            gone = delete(Export).where(Export.id.in_(cleared), condition).returning(Export.id)
            deleted += len(db.connection().execute(gone).all())


def _delete_strays(names: Iterable[str], pruned: Pruned) -> None:
    ours = ((name, export_id) for name in names if (export_id := export_id_of(name)))
    while batch := dict(islice(ours, BATCH)):
        with reading() as db:
            rows = db.execute(select(Export.id, Export.file, HAS_LIVE_RUN).where(Export.id.in_(batch.values()))).all()
        named = {file for _, file, _ in rows}
        being_written = {export_id for export_id, _, live in rows if live}
        strays = [name for name, export_id in batch.items() if name not in named and export_id not in being_written]
        pruned.stray_files += sum(_delete_file(name, pruned) for name in strays)


def _delete_file(name: str, pruned: Pruned) -> bool:
    try:
        storage().delete(name)
    except StorageError as error:
        pruned.note(name, error)
        return False
    return True
