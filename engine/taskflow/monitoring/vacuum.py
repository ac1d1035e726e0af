"""What keeps PostgreSQL from clearing away the old versions of the ledger's rows.

It reads only what every role may see, and never a session's query. Such a role is not told when a transaction began,
and nobody is told that of a slot. So the runs serve as the clock: each has its time, and its transaction's id.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Integer, Row, func, literal_column, select, text
from sqlalchemy.orm import Session

from taskflow.clock import iso
from taskflow.database import on_postgresql
from taskflow.database.schema import db_now, metadata
from taskflow.hosting.current import per_host
from taskflow.hosting.extension import Finding
from taskflow.ledger.tables import DONE, runs, state_is
from taskflow.monitoring.lists import LISTED, some_of, worst_first

#: Fewer old rows than this slow nothing.
MANY = 50_000
HELD_SECONDS, OVERDUE_SECONDS = 10 * 60, 30 * 60
COUNT_SECONDS = 5 * 60
#: A run may be written again after its end, so the oldest id among some neighbours stands for their time.
_NEIGHBOURS = 100
_XID_AGE = literal_column("age(xmin)", Integer).label("age")


def _option(name: str, kind: str, otherwise: str | None = None) -> str:
    """The table's own, or else the server's."""
    own = f"SELECT option_value FROM pg_options_to_table(reloptions) WHERE option_name = '{name}'"
    return f"""CAST(coalesce(({own}), {otherwise or f"current_setting('{name}')"}) AS {kind})"""


_TABLES = text(f"""
    SELECT relname AS name, CAST(CAST(oid AS regclass) AS text) AS spelled, pg_stat_get_dead_tuples(oid) AS dead,
        CAST({_option("autovacuum_vacuum_threshold", "float8")}
            + {_option("autovacuum_vacuum_scale_factor", "float8")} * greatest(reltuples, 0) AS bigint) AS threshold,
        CAST(current_setting('autovacuum') AS boolean) AS server_on,
        {_option("autovacuum_enabled", "boolean", "'on'")} AS table_on,
        coalesce(
            greatest(pg_stat_get_last_vacuum_time(oid), pg_stat_get_last_autovacuum_time(oid)),
            pg_postmaster_start_time()
        ) AS vacuumed_at
    FROM pg_class WHERE oid = ANY (ARRAY(SELECT to_regclass(each) FROM unnest(string_to_array(:names, ' ')) AS each))
    ORDER BY dead DESC
""")
_MAY_LOOK = text("""
    SELECT bool_and(has_table_privilege(each, 'SELECT')) FROM unnest(ARRAY[
        'pg_stat_activity', 'pg_stat_progress_vacuum', 'pg_prepared_xacts', 'pg_replication_slots'
    ]) AS each
""")
# A transaction that has written counts in any database, since every new snapshot reaches back to it. For the same
# reason a snapshot that reaches back just that far is not to blame. A slot's `catalog_xmin` keeps no row of ours.
_HOLDERS = text("""
    WITH sessions AS (
        SELECT pid, usename, application_name, datname, xact_start, backend_xid, backend_xmin FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND usesysid IS NOT NULL AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    ), writers AS (
        SELECT backend_xid AS xid FROM pg_stat_activity UNION ALL SELECT transaction FROM pg_prepared_xacts
    ), holders AS (
        SELECT CASE WHEN datname IS NULL THEN 'standby' ELSE 'session' END AS kind, CAST(pid AS text) AS name,
            usename AS role, application_name AS application, datname AS database, xact_start AS since,
            greatest(age(backend_xid), CASE
                WHEN coalesce(datname = current_database(), true)
                    AND NOT EXISTS (SELECT FROM writers WHERE xid = backend_xmin)
                THEN age(backend_xmin)
            END) AS age
        FROM sessions
        UNION ALL
        SELECT 'prepared', quote_literal(gid), owner, NULL, database, prepared, age(transaction) FROM pg_prepared_xacts
        UNION ALL
        SELECT CASE WHEN active THEN 'slot' ELSE 'unused slot' END, quote_literal(slot_name), NULL, NULL, NULL, NULL,
            age(xmin)
        FROM pg_replication_slots WHERE NOT EXISTS (SELECT FROM writers WHERE xid = xmin)
    )
    SELECT * FROM holders WHERE age IS NOT NULL ORDER BY age DESC, name
""")
_ON_THE_STANDBY = "End the oldest transaction on that standby, or turn its hot_standby_feedback off."
#: For each kind of holder, what to call it and what to do about it.
_KINDS = {
    "session": (
        "the transaction of process {name}",
        "Have its program commit, or end it with `SELECT pg_terminate_backend({name})`. "
        "idle_in_transaction_session_timeout ends forgotten ones.",
    ),
    "prepared": (
        "the prepared transaction {name}",
        "Find out how it was to end, and run `COMMIT PREPARED {name}` or `ROLLBACK PREPARED {name}` in its database.",
    ),
    "standby": ("the feedback of the standby that process {name} serves", _ON_THE_STANDBY),
    "slot": ("the replication slot {name}", _ON_THE_STANDBY),
    "unused slot": (
        "the replication slot {name}, which nothing is using",
        "Bring its standby back or, if that is gone for good, run `SELECT pg_drop_replication_slot({name})`.",
    ),
}
TableState = Row[*tuple[Any, ...]]


class Holder(NamedTuple):
    kind: str
    #: As SQL spells it.
    name: str
    role: str | None
    application: str | None
    database: str | None
    since: datetime | None
    #: In transactions.
    age: int

    def words(self) -> str:
        known = {"role": self.role, "application": self.application, "database": self.database}
        facts = [f"{label} {value!r}" for label, value in known.items() if value]
        facts += [f"open since {iso(self.since)}"] if self.since else []
        return _KINDS[self.kind][0].format(name=self.name) + (f" ({', '.join(facts)})" if facts else "")


@dataclass
class _Count:
    """A count back through many runs reads them all, so it is kept. An old one can only make the finding late."""

    #: When the earliest of those runs ended.
    reached: datetime | None = None
    #: On the monotonic clock.
    at: float = -math.inf


_last_count = per_host(_Count)


def vacuum_findings(db: Session) -> Iterator[Finding]:
    if not on_postgresql():
        return
    tables = db.execute(_TABLES, {"names": " ".join(metadata.tables)}).all()
    if (dead := sum(each.dead for each in tables)) < MANY:
        return
    if holders := _old_holders(db):
        yield _held_back(holders, dead)
    due = [each for each in tables if each.dead >= max(MANY, 2 * each.threshold)]
    if off := [each for each in due if not (each.server_on and each.table_on)]:
        yield _turned_off(off)
    elif not holders:
        yield from (_overdue(each) for each in due if each.name == runs.name and _has_long_been_due(db, each))


def _old_holders(db: Session) -> list[Holder]:
    """Those that are older than many runs which have been done for long."""
    if not db.scalar(_MAY_LOOK):
        return []
    holders = _older(db, list(map(Holder._make, db.execute(_HOLDERS))), db_now(-HELD_SECONDS))
    if not holders:
        return []
    count = _last_count()
    if len(old := _older(db, holders, count.reached)) == len(holders) or time.monotonic() < count.at + COUNT_SECONDS:
        return old
    long_done = select(runs.c.finished_at).where(state_is(DONE), runs.c.finished_at < db_now(-HELD_SECONDS))
    count.reached = db.scalar(long_done.order_by(runs.c.finished_at.desc()).offset(MANY).limit(1))
    count.at = time.monotonic()
    return _older(db, holders, count.reached)


def _older(db: Session, holders: list[Holder], than: ColumnElement[datetime] | datetime | None) -> list[Holder]:
    """Than the runs that were done by that time."""
    if not holders or than is None:
        return []
    done = select(_XID_AGE).where(state_is(DONE), runs.c.finished_at <= than)
    some = done.order_by(runs.c.finished_at.desc()).limit(_NEIGHBOURS).subquery()
    age = db.scalar(select(func.max(some.c.age)))
    return [each for each in holders if age is not None and each.age >= age]


def _has_long_been_due(db: Session, table: TableState) -> bool:
    """After a burst the last vacuum may be old too, although the next is on its way. Each run leaves an old row."""
    unswept = runs.c.finished_at.between(table.vacuumed_at, db_now(-OVERDUE_SECONDS))
    enough = select(runs.c.finished_at).where(state_is(DONE), unswept).offset(table.threshold).limit(1)
    return db.scalar(enough) is not None


def _held_back(holders: Sequence[Holder], dead: int) -> Finding:
    named = some_of([each.words() for each in holders], "; ")
    cause = (
        f"The ledger has {dead:,} old versions of rows, and for over {HELD_SECONDS // 60} minutes vacuum has been held "
        f"back by {named}."
    )
    remedies = dict.fromkeys(_KINDS[each.kind][1].format(name=each.name) for each in holders[:LISTED])
    remedy = f"{' '.join(remedies)} Until then the ledger grows, and reading it gets slower."
    subjects = [f"{each.kind.split()[-1]} {each.name}" for each in holders[:LISTED]]
    return Finding("vacuum", "Vacuum is held back", cause, remedy, subjects=subjects, flaps=True)


def _turned_off(tables: Sequence[TableState]) -> Finding:
    counts = worst_first({each.name: each.dead for each in tables})
    steps = [] if tables[0].server_on else ["Set `autovacuum = on` for the server."]
    steps += [f"Run `ALTER TABLE {each.spelled} RESET (autovacuum_enabled)`." for each in tables if not each.table_on]
    return _behind(f"Autovacuum is off for tables that have many old versions of rows: {counts}.", " ".join(steps))


def _overdue(table: TableState) -> Finding:
    cause = (
        f"{table.name} has {table.dead:,} old versions of rows, and is due for a vacuum at {table.threshold:,}. It has "
        f"been due for over {OVERDUE_SECONDS // 60} minutes, and none has finished since {iso(table.vacuumed_at)}."
    )
    remedy = (
        f"Run `VACUUM {table.spelled}` now. Then look at `pg_stat_progress_vacuum`: if other tables have every worker, "
        "raise autovacuum_max_workers, and if this one's is slow, raise autovacuum_vacuum_cost_limit."
    )
    return _behind(cause, remedy)


def _behind(cause: str, remedy: str) -> Finding:
    return Finding("autovacuum", "Autovacuum is not keeping up", cause, remedy, flaps=True)
