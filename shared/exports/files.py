"""Export files in storage."""

import re
import secrets
from collections.abc import Callable
from contextlib import closing, suppress

from shared.exports.formats import FORMATS
from shared.exports.layout import Layout
from shared.exports.rows import snapshot
from shared.exports.tables import Export
from shared.storage import StorageError, storage
from shared.storage.owners import owned_name, this_owner
from shared.tasks.filters import TaskFilter
from shared.users.tables import User

FOLDER = "exports"
_OURS = re.compile(rf"{FOLDER}/tasks-([1-9]\d{{0,17}})-[0-9a-f]{{16}}\.by-\w+\.(?:{'|'.join(FORMATS)})")


def export_id_of(file: str) -> int | None:
    """None for a file that is no export, or whose name carries no owner."""
    match = _OURS.fullmatch(file)
    return int(match[1]) if match else None


def write_file(export: Export, owner: User, on_progress: Callable[[int, int], None]) -> tuple[str, int]:
    """Write a new file, and return its name and number of rows. Nobody sees it until a row names it."""
    file = owned_name(f"{FOLDER}/tasks-{export.id}-{secrets.token_hex(8)}", export.format, this_owner().name)
    only, layout = TaskFilter(**export.filters), Layout(**export.layout)
    try:
        with snapshot(owner, only, layout, lambda done: on_progress(done, rows.total), f"export {export.id}") as rows:
            on_progress(0, rows.total)
            with closing(FORMATS[export.format].write(rows)) as chunks, rows.read_ahead(chunks) as read:
                storage().write(file, read)
    except BaseException:
        discard(file)
        raise
    return file, rows.total


def discard(file: str) -> None:
    with suppress(StorageError):  # the prune will find it
        storage().delete(file)
