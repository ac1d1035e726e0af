"""Adding the runs that have ended to their jobs' tallies, in batches, so that finishing a run costs nothing more."""

import time
from collections.abc import Iterable
from datetime import datetime, timedelta

from sqlalchemy import Insert, delete, func, select, text, update
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.database import on_postgresql, reading, transaction, try_lock, upsert
from taskflow.database.schema import earlier, later, read_clock
from taskflow.ledger.claims import MAX_BACKDATING
from taskflow.ledger.endings import EPOCH, Tally, count_endings, end_of_batch
from taskflow.ledger.tables import runs
from taskflow.ledger.tally_tables import kept_endings, tallies, tally_mark

ALL_TIME, MINUTE, HOUR, SIX_HOURS, DAY = 0, 60, 3600, 6 * 3600, 86400
#: How many stretches of each width are kept, with the one that is still filling.
STRETCHES = {MINUTE: 60, HOUR: 24, SIX_HOURS: 28, DAY: 30}
BATCH = 50_000
#: How many runs a reader will count for itself.
MAX_UNTALLIED = 250_000
#: For a statement that has read the clock and has yet to take its lock, and for small corrections of that clock.
MARGIN = timedelta(seconds=2 + MAX_BACKDATING)
#: Tallies that are further ahead than this were made by a wrong clock, and do not wait for the right one.
CLOCK_ERROR = timedelta(minutes=10)

# Unlike the times in pg_stat_activity, every role may see these.
_WRITERS = text(
    "SELECT virtualtransaction FROM pg_locks WHERE relation = CAST(:runs AS regclass) AND mode = 'RowExclusiveLock' "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
).bindparams(runs=runs.name)


class TalliesBehind(Refused):
    """To leave some runs out instead would make counters fall."""


def roll_up(*, seconds: float) -> None:
    """Tally what has ended for certain, in batches for about this long. Any number of processes may do so at once."""
    give_up = time.monotonic() + seconds
    if mark := _settle():
        tallied, settled = mark
        while tallied < settled and (reached := _tally_batch(tallied, settled)):
            tallied = reached
            if time.monotonic() > give_up:
                break


def read_tallies(width: int, *, since: int = 0, job: str | None = None, in_sum: bool = False) -> list[Tally]:
    """Up to this moment, with the runs that are not rolled up yet. `in_sum` adds the stretches together."""
    keys = (tallies.c.job, *([] if in_sum else [tallies.c.start]), tallies.c.measure, tallies.c.bound)
    sums = (func.sum(tallies.c.runs), func.sum(tallies.c.milliseconds))
    extremes = (func.min(tallies.c.shortest), func.max(tallies.c.longest))
    stored = select(*keys, *sums, *extremes).where(tallies.c.width == width, tallies.c.start >= since).group_by(*keys)
    with reading() as db:
        if on_postgresql():  # SQLite reads from one snapshot anyway
            db.connection(execution_options={"isolation_level": "REPEATABLE READ"})
        after = max(db.scalar(select(tally_mark.c.tallied_until)) or EPOCH, EPOCH + timedelta(seconds=since))
        if end_of_batch(db, after, MAX_UNTALLIED):
            raise TalliesBehind(
                f"Over {MAX_UNTALLIED:,} runs have yet to be counted. A worker or a beat catches up within minutes, "
                "unless a transaction that has written to runs stays open."
            )
        rows = db.execute(stored if job is None else stored.where(tallies.c.job == job)).all()
        found = [Tally(row[0], 0 if in_sum else row[1], *row[-6:-4], *map(int, row[-4:])) for row in rows]
        width = ALL_TIME if in_sum else width
        return _merged([*found, *count_endings(db, width, after, job=job)], width)


def first_kept(width: int, now: datetime) -> int:
    """The start of the oldest stretch of this width that is kept."""
    return _start_of(int(now.timestamp()), width) - (STRETCHES.get(width, 1) - 1) * width


def prune_tallies(db: Session) -> None:
    now = read_clock(db)
    for width in STRETCHES:
        db.execute(delete(tallies).where(tallies.c.width == width, tallies.c.start < first_kept(width, now)))


def _settle() -> tuple[datetime, datetime] | None:
    """How far the tallies reach, and how far they may. None means that another process is at work on them.

    A run's end bears the time of its statement, and shows only at the commit. So a time is settled once every
    transaction is over that was writing to runs then.
    """
    with transaction() as db:
        if not try_lock(db, tally_mark.name):
            return None
        if (mark := db.execute(select(tally_mark)).first()) is None:
            times = dict.fromkeys(("tallied_until", "settled_until", "settling_until"), EPOCH)
            mark = db.execute(tally_mark.insert().values(id=1, writers=[], **times).returning(tally_mark)).one()
        _, tallied, settled, settling, awaited = mark
        latest = read_clock(db) - MARGIN
        writers = sorted(db.scalars(_WRITERS)) if on_postgresql() else []  # on SQLite, this is the only one
        if settling > latest + CLOCK_ERROR:
            tallied, settled, settling = (min(each, latest) for each in (tallied, settled, settling))
        if set(awaited).isdisjoint(writers):
            settled, settling, awaited = max(settled, settling if writers else latest), latest, writers
        moved = {"tallied_until": tallied, "settled_until": settled, "settling_until": settling, "writers": awaited}
        db.execute(update(tally_mark).values(moved))
    return tallied, settled


def _tally_batch(after: datetime, settled: datetime) -> datetime | None:
    """Returns how far the tallies reach now, or None if another process has got there first."""
    with reading() as db:  # so that SQLite's write lock is held only for the sums
        until, now = min(end_of_batch(db, after, BATCH) or settled, settled), read_clock(db)
        narrowest = next((width for width in STRETCHES if first_kept(width, now) <= until.timestamp()), ALL_TIME)
        counted = _merged(count_endings(db, narrowest, after, until), narrowest)
    rows = [
        {"width": width, **each._asdict()}
        for width, since in ((width, first_kept(width, now)) for width in (ALL_TIME, *STRETCHES))
        for each in _merged((each for each in counted if each.start >= since), width)
    ]
    moving = update(tally_mark).where(tally_mark.c.tallied_until == after).values(tallied_until=until)
    with transaction() as db:
        if not try_lock(db, tally_mark.name) or not db.scalar(moving.returning(tally_mark.c.id)):
            return None
        if rows:
            db.connection().execute(_adding(), rows)
        db.execute(delete(kept_endings).where(kept_endings.c.finished_at <= until))
    return until


def _adding() -> Insert:
    new = upsert(tallies)
    sums = {name: tallies.c[name] + new.excluded[name] for name in ("runs", "milliseconds")}
    shortest, longest = (
        earlier(tallies.c.shortest, new.excluded.shortest),
        later(tallies.c.longest, new.excluded.longest),
    )
    changes = sums | {"shortest": shortest, "longest": longest}
    return new.on_conflict_do_update(index_elements=tallies.primary_key, set_=changes)


def _merged(given: Iterable[Tally], width: int) -> list[Tally]:
    merged: dict[tuple[object, ...], Tally] = {}
    for each in (Tally(tally.job, _start_of(tally.start, width), *tally[2:]) for tally in given):
        key = each[:4]
        merged[key] = merged[key].plus(each) if key in merged else each
    return list(merged.values())


def _start_of(second: int, width: int) -> int:
    return second - second % width if width else 0
