"""Meeting the runs that hold a request's key under another spelling: in clear, or digested with another key."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from sqlalchemy import bindparam, exists, false, literal_column, select, true, union_all, update
from sqlalchemy.orm import Session

from taskflow.database import lock
from taskflow.database.schema import among, unindexed
from taskflow.ledger.tables import (
    CANCELLED,
    DEBOUNCED,
    FAILED,
    HOLDS_KEY,
    LIVE,
    QUEUED,
    TAKES_NEWER_ARGUMENTS,
    runs,
    stopping,
)

#: PostgreSQL has room for only some thousands of locks, among all its transactions.
MAX_LOCKS = 500
#: A key may have a long history, of which a dispatch reads no more than this.
MAX_EARLIER_RUNS = 200
_locks_taken: WeakKeyDictionary[object, int] = WeakKeyDictionary()

# Not `among`: a planner that cannot see these keys takes them for the ledger's commonest, and reads all of it.
_HAS_OTHER_KEY = runs.c.unique_key.in_(bindparam("others", expanding=True))
_LATEST = select(runs.c.id, runs.c.job, runs.c.state).where(_HAS_OTHER_KEY)
_latest = _LATEST.order_by(runs.c.unique_key.desc(), runs.c.id.desc()).limit(MAX_EARLIER_RUNS).subquery()
_WITH_UNIQUE_KEY = union_all(
    select(runs.c.id, true().label("live")).where(HOLDS_KEY, runs.c.job == bindparam("name"), _HAS_OTHER_KEY),
    select(_latest.c.id, false()).where(_latest.c.job == bindparam("name"), _latest.c.state.in_([FAILED, CANCELLED])),
)
_STOPPING = select(runs.c.id).where(
    runs.c.id == stopping.c.run_id,
    unindexed(runs.c.job) == bindparam("name"),
    among(unindexed(runs.c.debounce_key), "others"),
)
_WITH_DEBOUNCE_KEY = union_all(
    select(runs.c.id).where(DEBOUNCED & LIVE, runs.c.job == bindparam("name"), among(runs.c.debounce_key, "others")),
    select(_STOPPING.scalar_subquery()).select_from(stopping),
)


def lock_key(db: Session, job: str, name: str) -> None:
    """While the installation's key changes, processes differ in their spelling, which no index keeps apart."""
    db.connection()  # which begins one
    transaction = db.get_transaction()
    taken = _locks_taken[transaction] = _locks_taken.get(transaction, 0) + 1
    if taken <= MAX_LOCKS:
        lock(db, f"key {name} of {job}")


def other_holder(db: Session, job: str, key: str, others: Sequence[str]) -> int | None:
    """The live run that has this `unique` key as one of `others`.

    If there is none, the runs that could be retried take the new spelling, so that the index refuses their retry.
    """
    rows = db.connection().execute(_WITH_UNIQUE_KEY, {"name": job, "others": others}).all()
    if rows and not any(row.live for row in rows):
        ended = among(runs.c.id, "ids", [row.id for row in rows]) & ~LIVE
        db.connection().execute(update(runs).where(ended).values(unique_key=key))
        rows = db.connection().execute(_WITH_UNIQUE_KEY, {"name": job, "others": others}).all()  # retried meanwhile
    return next((int(row.id) for row in rows if row.live), None)


def respell_debounced(db: Session, job: str, key: str, others: Sequence[str]) -> None:
    """So that a waiting run takes the new arguments, and one that has started holds its successor back."""
    for run_id in filter(None, db.connection().scalars(_WITH_DEBOUNCE_KEY, {"name": job, "others": others}).all()):
        twin = runs.alias("twin")
        waits = (twin.c.state == literal_column(f"'{QUEUED}'")) & (twin.c.attempt == literal_column("0"))
        collides = TAKES_NEWER_ARGUMENTS & exists().where(twin.c.job == job, twin.c.debounce_key == key, waits)
        db.connection().execute(update(runs).where(runs.c.id == run_id, ~collides).values(debounce_key=key))
