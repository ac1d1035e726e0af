"""Claiming runs, and releasing those that were prefetched and never started."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, Select, Update, bindparam, case, false, null, select, true, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from taskflow.database.autocommit import execute_alone
from taskflow.database.schema import among, db_now
from taskflow.database.transactions import ended_if_idle_for
from taskflow.ledger.announcing import announce
from taskflow.ledger.backlog import BEHIND_ITS_PREDECESSOR, EXPIRED
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.tables import QUEUED, RUNNING, runs, state_guard, state_is, stopping
from taskflow.ledger.transitions import FENCE_NAME, STARTED, fence, fence_name, owned

#: A job may take the GIL while the runs to prefetch are locked. After this long, the database frees them.
IDLE_SECONDS = 1


class Candidates:
    """The runs that `ids` selects, except those that someone else has locked. A worker builds its statements once."""

    def __init__(self, ids: Select[int], worker: str) -> None:
        self._claim = _claiming(_unless_locked(ids), worker).returning(*CLAIM_COLUMNS)
        self._claim_locked = _claiming(among(runs.c.id, "ids"), worker, among(runs.c.id, "prefetch"))
        as_claimed = (runs.c.id, runs.c.attempt + 1, runs.c.token + 1, *CLAIM_COLUMNS[3:])
        columns = ids.with_only_columns(*as_claimed, runs.c.run_at, runs.c.priority)
        self._lock = columns.where(ended_if_idle_for(IDLE_SECONDS)).with_for_update(skip_locked=True, of=runs)

    def claim(self, db: Session | None, **parameters: object) -> list[Claim]:
        """With no `db`, outside any transaction."""
        rows = db.connection().execute(self._claim, parameters).all() if db else execute_alone(self._claim, parameters)
        return list(map(Claim._make, rows))

    def lock(self, db: Session, **parameters: object) -> list[tuple[Claim, Message]]:
        """What each one's claim would be, and its place in its queue."""
        rows = db.connection().execute(self._lock, parameters).all()
        return [(claim := Claim._make(row[:-2]), Message(claim.run_id, claim.queue, *row[-2:])) for row in rows]

    def claim_locked(self, db: Session, at_once: list[Claim], prefetched: list[Claim]) -> None:
        if ids := [claim.run_id for claim in (*at_once, *prefetched)]:
            db.connection().execute(self._claim_locked, {"ids": ids, "prefetch": ids[len(at_once) :]})


def claim(db: Session, run_id: int, worker: str) -> Claim | None:
    """Start one queued run, whatever its delay, limits and pauses. None means that it cannot start."""
    this = select(runs.c.id).where(runs.c.id == run_id, state_guard(QUEUED), ~EXPIRED, ~BEHIND_ITS_PREDECESSOR)
    row = db.execute(_claiming(_unless_locked(this), worker).returning(*CLAIM_COLUMNS)).first()
    return Claim._make(row) if row else None


def confirm_start(claim: Claim) -> bool:
    """Whether a claim that has grown old may still start. If so, its start window opens anew."""
    return bool(execute_alone(_CONFIRM, {"run": claim.run_id, "by": claim.token}))


def record_start(db: Session, claim: Claim, age: float) -> None:
    """A prefetched run has started, `age` seconds ago. It waits for no locked row."""
    this = _unless_locked(select(runs.c.id).where(fence(claim), runs.c.prefetched))
    db.execute(update(runs).where(this).values(**STARTED, started_at=db_now(-age)))


def release(db: Session, claims: Sequence[Claim]) -> bool:
    """Put prefetched runs that never started back as they were. False means that some are locked, or have moved on."""
    given = {"ids": [claim.run_id for claim in claims], "fences": list(map(fence_name, claims))}
    announce(db, released := db.connection().execute(_RELEASE, given).all())
    return len(released) == len(claims)


def unclaim(db: Session, claim: Claim) -> bool:
    """The same for a first claim that had a thread. False if it is over, or a newer run has its debounce key."""
    with suppress(IntegrityError), db.begin_nested():
        return claim.attempt == 1 and bool(db.execute(_releasing(fence(claim))).all())
    return False


def held_by(db: Session, worker: str) -> tuple[list[Claim], list[Claim], set[tuple[int, int]]]:
    """Its claims that count as started, its prefetched ones, and the ids and tokens that are still stopping."""
    rows = db.execute(select(*CLAIM_COLUMNS, runs.c.prefetched).where(state_is(RUNNING), runs.c.worker == worker)).all()
    started, prefetched = ([Claim._make(row[:-1]) for row in rows if row.prefetched == it] for it in (False, True))
    ended = db.execute(select(stopping.c.run_id, stopping.c.token).where(stopping.c.worker == worker))
    return started, prefetched, set(map(tuple, ended))


def _unless_locked(candidates: Select[int]) -> ColumnElement[bool]:
    unlocked = candidates.with_for_update(skip_locked=True, of=runs).cte("chosen").prefix_with("MATERIALIZED")
    return runs.c.id.in_(select(unlocked.c.id))


def _claiming(which: ColumnElement[bool], worker: str, prefetch: ColumnElement[bool] | None = None) -> Update:
    counted: dict[str, Any] = {"attempt": runs.c.attempt + 1}
    if prefetch is not None:
        counted = {"attempt": case((prefetch, runs.c.attempt), else_=runs.c.attempt + 1), "prefetched": prefetch}
    return (
        update(runs)
        .where(which)
        .values(state=RUNNING, token=runs.c.token + 1, worker=worker, started_at=db_now(), awaits_limit=False)
        .values(dict.fromkeys(("reason", "cause", "error", "output", "progress", "progress_of"), null()) | counted)
    )


def _releasing(which: ColumnElement[bool]) -> Update:
    queued = (
        update(runs).where(which).values(state=QUEUED, attempt=0, prefetched=false(), worker=null(), started_at=null())
    )
    columns = (runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority, runs.c.awaits_limit)
    return queued.returning(*columns, runs.c.run_at.label("created_at"))


_ONE = owned(bindparam("run", 0), bindparam("by", 0))
_PREFETCHED = select(runs.c.id).where(runs.c.prefetched == true())
_RELEASE = _releasing(_unless_locked(_PREFETCHED.where(among(runs.c.id, "ids"), among(FENCE_NAME, "fences"))))
#: For a keeper, which gives it `run` and the token, `by`.
RELEASE_ONE = _releasing(_unless_locked(_PREFETCHED.where(_ONE)))
_CONFIRM = update(runs).where(_ONE, NOT_PAUSED, ~EXPIRED).values(**STARTED, started_at=db_now()).returning(runs.c.id)
