"""Which transactions a statement sees. So a scan can tell what has been written since an earlier one.

While any old snapshot is open, PostgreSQL keeps each old version of a row, and a scan from the head of an index has to
read them all. SQLite keeps none, so there every transaction has the id 0.
"""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, Text, literal_column, select

from taskflow.database.schema import db_now, spelled

THIS_TRANSACTION = spelled(
    BigInteger(), on_postgresql="CAST(CAST(pg_current_xact_id() AS TEXT) AS BIGINT)", on_sqlite="0"
)()
# Another server, after a failover or a restore, numbers its transactions in its own way.
_SERVER = "CAST(date_part('epoch', pg_postmaster_start_time()) * 1000 AS BIGINT)"
_server = spelled(BigInteger(), on_postgresql=_SERVER, on_sqlite="0")
_snapshot = spelled(Text(), on_postgresql="CAST(pg_current_snapshot() AS TEXT)", on_sqlite="'0:0:'")
_dead_rows = spelled(BigInteger(), on_postgresql="pg_stat_get_dead_tuples(to_regclass({0}))", on_sqlite="0")
_first_unread = spelled(
    BigInteger(),
    on_postgresql=(
        f"(SELECT CASE WHEN given[1] = {_SERVER} THEN least(given[2], (SELECT min(id) FROM unnest(given[3:]) id "
        "WHERE pg_visible_in_snapshot(CAST(CAST(id AS TEXT) AS xid8), pg_current_snapshot()))) ELSE 0 END "
        "FROM CAST({0} AS BIGINT[]) given)"
    ),
    on_sqlite="coalesce(0, {0})",
)


class Snapshot(NamedTuple):
    server: int
    #: It sees no transaction from this id on, nor those that were `open`.
    next: int
    open: frozenset[int]
    time: datetime
    #: By the server's estimate, how many old versions one table has that vacuum has yet to remove.
    dead_rows: int

    @classmethod
    def from_row(cls, server: int, text: str, time: datetime, dead_rows: int | None) -> "Snapshot":
        _, following, listed = text.split(":")
        return cls(server, int(following), frozenset(map(int, filter(None, listed.split(",")))), time, dead_rows or 0)

    def follows(self, earlier: "Snapshot") -> bool:
        return self.server == earlier.server and self.next >= earlier.next


def snapshot_for(table: str) -> Select[int, str, datetime, int]:
    named = {
        "server": _server(),
        "text": _snapshot(),
        "time": db_now(),
        "dead": _dead_rows(literal_column(f"'{table}'")),
    }
    return select(*(value.label(name) for name, value in named.items()))


def watermark(server: int, lowest: int, still_open: Collection[int]) -> str:
    """Says that a scan on this server found no row of a transaction before `lowest`, while these had yet to end."""
    return "{" + ",".join(map(str, (server, lowest, *(each for each in still_open if each < lowest)))) + "}"


def first_unread(mark: ColumnElement[str]) -> ColumnElement[int]:
    """The lowest id of a transaction whose rows that scan could find now, however old its `watermark` is. 0 for NULL.

    A transaction that stays open holds it back only once it has ended.
    """
    return _first_unread(mark)
