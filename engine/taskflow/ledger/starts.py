"""Counting the starts in a rate's window, at a cost that does not grow with their number.

A claim only adds a row, and so waits for nobody. Admission sums the new rows up, and subtracts those that have expired.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Executable,
    Float,
    bindparam,
    cast,
    delete,
    func,
    insert,
    select,
    union_all,
    update,
)
from sqlalchemy.orm import Session

from taskflow.database import try_lock, upsert
from taskflow.database.schema import among, db_now
from taskflow.ledger.claims import Claim
from taskflow.ledger.limit_tables import keys, starts
from taskflow.ledger.transitions import fence_name

BATCH = 5000
_KEY = func.coalesce(starts.c.rate_key, "")
_ITS = starts.c.job == bindparam("limit")
_EXPIRED = starts.c.counts_until <= db_now()
_NOTE = insert(starts).values(counts_until=db_now(bindparam("seconds", type_=Float)))
# Not deleted, since it may be a part of a sum.
_TAKE_BACK = (
    update(starts).where(among(starts.c.job, "limits"), among(starts.c.claim, "claims")).values(counts_until=db_now(-1))
)


def _some(*which: ColumnElement[bool]) -> ColumnElement[bool]:
    found = select(starts.c.id).where(_ITS, *which).limit(BATCH).with_for_update(skip_locked=True)
    return starts.c.id.in_(select(found.cte("found").prefix_with("MATERIALIZED").c.id))


_SUM = update(starts).where(_some(~starts.c.summed)).values(summed=True).returning(_KEY)
_DROP = delete(starts).where(_some(starts.c.summed, _EXPIRED)).returning(_KEY)
_DROP_EMPTY = delete(keys).where(
    keys.c.name == bindparam("limit"),
    among(keys.c.key, "keys"),
    keys.c.starts == 0,
    keys.c.postponed_until.is_(None) | (keys.c.postponed_until <= db_now()),
)
_both = union_all(
    select(keys.c.name, keys.c.key, keys.c.starts).where(keys.c.starts != 0),
    select(starts.c.job, _KEY, -func.count()).where(starts.c.summed).group_by(starts.c.job, starts.c.rate_key),
).subquery()
_excess = cast(func.sum(_both.c.starts), BigInteger)
_EXCESS = select(_both.c.name, _both.c.key, _excess).group_by(_both.c.name, _both.c.key).having(_excess != 0)
_SUBTRACT = (
    update(keys)
    .where(keys.c.name == bindparam("limit"), keys.c.key == bindparam("of_key"))
    .values(starts=keys.c.starts - bindparam("excess"))
)


def note(db: Session, started: Sequence[tuple[Claim, str, str | None, float]]) -> None:
    """Each claim with a limit's name, its key and its window."""
    rows = [
        {"job": name, "rate_key": key, "seconds": window, "claim": fence_name(it)} for it, name, key, window in started
    ]
    if rows:
        db.connection().execute(_NOTE, rows)


def take_back(db: Session, limits: Collection[str], claims: Sequence[Claim]) -> None:
    db.connection().execute(_TAKE_BACK, {"limits": list(limits), "claims": list(map(fence_name, claims))})


def sum_up(db: Session, limit: str) -> bool:
    """Returns whether there may be more to do."""
    connection, given = db.connection(), {"limit": limit}
    added, dropped = (Counter(connection.scalars(each, given)) for each in (_SUM, _DROP))
    if changed := sorted(added.keys() | dropped.keys()):
        new = upsert(keys)
        summing = new.on_conflict_do_update(
            index_elements=["name", "key"], set_={"starts": keys.c.starts + new.excluded.starts}
        )
        connection.execute(summing, [{"name": limit, "key": it, "starts": added[it] - dropped[it]} for it in changed])
    if dropped:
        connection.execute(_DROP_EMPTY, given | {"keys": list(dropped)})
    return BATCH in (added.total(), dropped.total())


def mend_sums(db: Session) -> None:
    """A worker of an earlier version deletes expired starts without subtracting them, and they would count for ever."""
    # What one statement finds stays true while others sum up, so only this needs a lock.
    if try_lock(db, "sums of starts") and (wrong := db.connection().execute(_EXCESS.limit(BATCH)).all()):
        db.connection().execute(_SUBTRACT, [{"limit": name, "of_key": key, "excess": by} for name, key, by in wrong])


def counted(db: Session, limit: str, of_keys: Collection[str] | None) -> Counter[str]:
    """The starts in the window, for these keys or for all."""
    found = Counter[str]()
    for key, number in db.connection().execute(
        _counting(of_keys is None), {"limit": limit, "keys": list(of_keys or ())}
    ):
        found[key] += int(number)
    return found


def limits_with_expired_starts(db: Session) -> Sequence[str]:
    return db.scalars(select(starts.c.job).where(_EXPIRED).distinct()).all()


@cache
def _counting(of_all_keys: bool) -> Executable:
    """One statement, so that it is right while another transaction sums up."""
    key: Any = starts.c.rate_key
    sums = select(keys.c.key, keys.c.starts).where(keys.c.name == bindparam("limit"))
    return union_all(
        sums if of_all_keys else sums.where(among(keys.c.key, "keys")),
        select(_KEY, func.count()).where(_ITS, ~starts.c.summed, ~_EXPIRED).group_by(key),
        select(_KEY, -func.count()).where(_ITS, starts.c.summed, _EXPIRED).group_by(key),
    )
