"""Claiming runs, and putting back those that never started."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Float,
    Integer,
    Select,
    Update,
    bindparam,
    case,
    exists,
    false,
    func,
    null,
    select,
    true,
    update,
)
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from taskflow.database import after_commit
from taskflow.database.autocommit import Statement, execute_alone
from taskflow.database.by_id import ById
from taskflow.database.schema import among, db_now, found_by
from taskflow.database.transactions import ended_if_idle_for
from taskflow.ledger.announcing import announce
from taskflow.ledger.backlog import BEHIND_ITS_PREDECESSOR, EXPIRED
from taskflow.ledger.bookmarks import note_queued
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.tables import ATTEMPT, QUEUED, RUNNING, attempts, runs, state_guard, state_is, stopping
from taskflow.ledger.transitions import FENCED, STARTED, fences

#: A job may take the GIL while the runs to prefetch are locked. After this long, the database frees them.
IDLE_SECONDS = 1


class Candidates:
    """The runs that `ids` selects, except those that someone else has locked. A worker builds its statements once."""

    def __init__(self, ids: Select[int], worker: str) -> None:
        self._claim = _claiming(_unless_locked(ids), worker).returning(*CLAIM_COLUMNS)
        self._claim_locked = _claiming(among(runs.c.id, "ids"), worker, ~among(runs.c.id, "at_once"))
        self._lock = as_if_claimed(ids).with_for_update(skip_locked=True, of=runs)

    def claim(self, db: Session | None, **parameters: object) -> list[Claim]:
        """With no `db`, outside any transaction."""
        rows = db.connection().execute(self._claim, parameters).all() if db else execute_alone(self._claim, parameters)
        return list(map(Claim._make, rows))

    def lock(self, db: Session, **parameters: object) -> list[Claim]:
        """What each one's claim would be."""
        return list(map(Claim._make, db.connection().execute(self._lock, parameters).all()))

    def claim_locked(self, db: Session, at_once: list[Claim], prefetched: list[Claim]) -> None:
        if ids := [claim.run_id for claim in (*at_once, *prefetched)]:
            db.connection().execute(self._claim_locked, {"ids": ids, "at_once": ids[: len(at_once)]})


def as_if_claimed(ids: Select[int]) -> Select[*tuple[Any, ...]]:
    """What each run's claim would be, for a statement that locks them."""
    columns = (runs.c.id, (runs.c.attempt + 1).label("attempt"), (runs.c.token + 1).label("token"), *CLAIM_COLUMNS[3:])
    return ids.with_only_columns(*columns).where(ended_if_idle_for(IDLE_SECONDS))


def messages_for(db: Session, unclaimed: Sequence[Claim]) -> list[Message]:
    """The places in their queues of runs that have only been locked."""
    return list(map(Message._make, db.connection().execute(_PLACES, {"ids": [each.run_id for each in unclaimed]})))


def claim(db: Session, run_id: int, worker: str) -> Claim | None:
    """Start one queued run, whatever its delay, limits and pauses. None means that it cannot start."""
    this = select(runs.c.id).where(runs.c.id == run_id, state_guard(QUEUED), ~EXPIRED, ~BEHIND_ITS_PREDECESSOR)
    claiming = _claiming(_unless_locked(this), worker).values(has_turn=runs.c.order_key.is_not(None))
    row = db.execute(claiming.returning(*CLAIM_COLUMNS)).first()
    return Claim._make(row) if row else None


def claiming_members(ids: Select[int]) -> Statement:
    """Of a batch, for the worker `by`."""
    return _claiming(_unless_locked(ids), bindparam("by")).values(awaits_limit=True).returning(*CLAIM_COLUMNS)


def claiming_a_full_batch(ids: Select[int]) -> Statement:
    """It claims none unless it can lock `most` of them. The one with the lowest id is the batch's first run."""
    locked = ids.with_for_update(skip_locked=True, of=runs).cte("locked")
    is_full = select(func.count()).select_from(locked).scalar_subquery() == bindparam("most")
    claiming = _claiming(found_by(runs.c.id, select(locked.c.id).scalar_subquery()) & is_full, bindparam("by"))
    first = select(func.min(locked.c.id)).scalar_subquery()
    return claiming.values(awaits_limit=runs.c.id != first).returning(*CLAIM_COLUMNS)


def confirm_start(claim: Claim) -> bool:
    """Whether a claim that has grown old may still start. If so, its start window opens anew."""
    return len(execute_alone(_CONFIRM, fences(batch := claim.batch))) == len(batch)


def record_starts(db: Session, started: Sequence[tuple[Claim, float]]) -> None:
    """Prefetched runs have started, each so many seconds ago. It waits for no locked row."""
    db.connection().execute(_RECORD_STARTS, _STARTS.parameters((it.run_id, it.token, age) for it, age in started))


def release(db: Session, claims: Sequence[Claim]) -> bool:
    """Put prefetched runs that never started back as they were. False means that some are locked, or have moved on."""
    announce(db, released := db.connection().execute(RELEASE, fences(claims)).all())
    after_commit(db, lambda: note_queued(released))
    return len(released) == len(claims)


def unclaim(db: Session, claims: Sequence[Claim]) -> set[tuple[int, int]]:
    """The same for claims that had a place. Returns each id and token that went back.

    One that is over does not, nor a first attempt whose debounce key a newer run has.
    """
    may_collide = any(claim.debounce_key for claim in claims)  # with one that is dispatched at this moment
    with suppress(IntegrityError), db.begin_nested() if may_collide else nullcontext():
        return {(row.id, row.token) for row in db.connection().execute(_UNCLAIM, fences(claims))}
    return set()


def held_by(db: Session, worker: str) -> tuple[list[Claim], list[Claim], set[tuple[int, int]]]:
    """Its claims that count as started, its prefetched ones, and the ids and tokens that are still stopping."""
    rows = db.execute(select(*CLAIM_COLUMNS, runs.c.prefetched).where(state_is(RUNNING), runs.c.worker == worker)).all()
    started, prefetched = ([Claim._make(row[:-1]) for row in rows if row.prefetched == it] for it in (False, True))
    ended = db.execute(select(stopping.c.run_id, stopping.c.token).where(stopping.c.worker == worker))
    return started, prefetched, set(map(tuple, ended))


def _unless_locked(candidates: Select[int]) -> ColumnElement[bool]:
    return found_by(runs.c.id, candidates.with_for_update(skip_locked=True, of=runs).correlate(None).scalar_subquery())


def _claiming(
    which: ColumnElement[bool], worker: str | ColumnElement[str], prefetch: ColumnElement[bool] | None = None
) -> Update:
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
    its_last = (attempts.c.run_id == runs.c.id) & (attempts.c.attempt == runs.c.attempt - 1)
    before = {name: select(attempts.c[name]).where(its_last).scalar_subquery() for name in ("worker", "started_at")}
    queued = update(runs).where(which).values(state=QUEUED, attempt=ATTEMPT.element - 1, prefetched=false(), **before)
    columns = (runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority, runs.c.awaits_limit)
    return queued.returning(*columns, runs.c.run_at.label("created_at"))


_PLACES = select(*runs.c["id", "queue", "run_at", "priority"]).where(among(runs.c.id, "ids"))
_PREFETCHED = select(runs.c.id).where(runs.c.prefetched == true())
#: A keeper executes it too.
RELEASE = _releasing(_unless_locked(_PREFETCHED.where(FENCED)))
_STARTS = ById(runs.c.id, tokens=Integer(), ages=Float())
_RECORD_STARTS = (
    update(runs)
    .where(_unless_locked(_PREFETCHED.where(_STARTS.found, runs.c.token == _STARTS["tokens"])))
    .values(**STARTED, started_at=db_now(-_STARTS["ages"]))
)
_newer = runs.alias("newer")
_SUCCEEDED = exists().where(
    *(_newer.c[name] == runs.c[name] for name in ("job", "debounce_key")),
    _newer.c.id > runs.c.id,
    _newer.c.finished_at.is_(None),
)
_MAY_GO_BACK = runs.c.debounce_key.is_(None) | (ATTEMPT.element > 1) | ~_SUCCEEDED
_UNCLAIM = _releasing(FENCED & _MAY_GO_BACK).returning(runs.c.token)
_CONFIRM = update(runs).where(FENCED, NOT_PAUSED, ~EXPIRED).values(**STARTED, started_at=db_now()).returning(runs.c.id)
