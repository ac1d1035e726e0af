"""For migration 0010: the first release did not record whose tasks an export holds, so its files are read."""

import csv
import io
import json
import logging
from collections.abc import Iterator
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, NamedTuple
from xml.etree.ElementTree import ParseError, iterparse
from zipfile import BadZipFile, ZipFile

from sqlalchemy import Boolean, Connection, column, select, table, update

from shared.settings import settings
from shared.storage import Missing, StorageError, storage
from taskflow import Refused

log = logging.getLogger(__name__)
BATCH = 1000
_SHEET = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_exports = table("exports", *map(column, ("id", "user_id", "format", "file")), column("needs_admin", Boolean))
_users = table("users", column("id"), column("name"))
_tasks = table("tasks", *map(column, ("id", "created_by", "assigned_to")))

#: A task's id, and the names of its creator and its assignee.
Row = tuple[int, str, str]


class _Owner(NamedTuple):
    id: int
    name: str


def record_contents(connection: Connection) -> None:
    unknown = select(_exports, _users.c.name).where(_exports.c.file.is_not(None), _exports.c.needs_admin.is_(None))
    exports, missing = connection.execute(unknown.where(_users.c.id == _exports.c.user_id)).all(), 0
    for export in exports:
        try:
            found = _holds_others_tasks(connection, export.file, export.format, _Owner(export.user_id, export.name))
        except (Missing, BadZipFile, ParseError, csv.Error, KeyError, ValueError) as error:
            # No reason to stop: a copy of a database comes without its files.
            log.warning("The file of export %s is missing or damaged, so its owner must ask again.", export.id)
            found, missing = True, missing + isinstance(error, Missing)
        except StorageError as error:
            raise Refused(f"Export {export.id} must be read for the upgrade. {error} Check STORAGE_URL.") from error
        connection.execute(update(_exports).where(_exports.c.id == export.id).values(needs_admin=found))
    if exports and missing == len(exports) and settings().deployed:
        raise Refused(
            "The upgrade must read the files of the oldest exports, and finds none. Migrate where STORAGE_URL reaches "
            f"them. If they are gone for good, run DELETE FROM exports WHERE id <= {max(each.id for each in exports)}."
        )


def _holds_others_tasks(connection: Connection, name: str, kind: str, owner: _Owner) -> bool:
    with TemporaryFile() as file:
        if size := storage().size(name):
            file.writelines(storage().stream(name, 0, size))
        file.seek(0)
        if kind == "jsonl":
            return any(owner.id not in (row["creator_id"], row["assignee_id"]) for row in map(json.loads, file))
        return _any_of_others(connection, _csv_rows(file) if kind == "csv" else _xlsx_rows(file), owner)


def _any_of_others(connection: Connection, rows: Iterator[Row], owner: _Owner) -> bool:
    """A task may have been deleted or reassigned since, and the owner renamed, so either sign makes it theirs."""
    names = {owner.name, f"'{owner.name}"}  # as CSV writes one that looks like a formula
    unnamed = (task_id for task_id, *people in rows if names.isdisjoint(people))
    theirs = select(_tasks.c.id).where((_tasks.c.created_by == owner.id) | (_tasks.c.assigned_to == owner.id))
    while batch := set(islice(unnamed, BATCH)):
        if batch.difference(connection.scalars(theirs.where(_tasks.c.id.in_(batch)))):
            return True
    return False


def _csv_rows(file: IO[bytes]) -> Iterator[Row]:
    for row in csv.DictReader(io.TextIOWrapper(file, "utf-8-sig", newline="")):
        yield int(row["id"]), row["creator"], row["assignee"]


def _xlsx_rows(file: IO[bytes]) -> Iterator[Row]:
    book = ZipFile(file)
    for sheet in (name for name in book.namelist() if name.startswith("xl/worksheets/sheet")):
        for _, row in iterparse(book.open(sheet)):
            if row.tag == f"{_SHEET}row" and row.get("r") != "1":
                cells = {cell.attrib["r"][0]: "".join(cell.itertext()) for cell in row}
                yield int(cells["A"]), cells["E"], cells.get("F", "")
                row.clear()
