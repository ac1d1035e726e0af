"""What an operator does to many runs at once: those given, or all that match."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.database import long_transactions, reading, transaction
from taskflow.database.schema import among
from taskflow.history import RunFilter
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, LIVE, runs
from taskflow.operations.control import requeue, retry, retry_parts
from taskflow.operations.step_control import IS_ACTED_ON

BATCH = 500
STATEMENT_SECONDS = 300
Action = Callable[[Session, int], object]
#: For each run, why it was refused, or None.
Results = Iterator[Refused | None]
_IS_A_PART = runs.c.step_id.is_not(None) & runs.c.parent_id.is_not(None)


def apply_to_each(action: Action, ids: Iterable[int]) -> Results:
    """Each in a transaction of its own, so that one refusal stops no other."""
    for run_id in ids:
        try:
            with transaction() as db:
                action(db, run_id)
        except Refused as refusal:
            yield refusal
        else:
            yield None


def apply_to_all(
    action: Action, only: RunFilter, counted: Sequence[int] | None = None, *, stop_at: float = math.inf
) -> Results:
    """Act on the runs that match now, oldest first, or on those of the `counted` ones that still do.

    No transaction begins after `stop_at`, on the monotonic clock.
    """
    with long_transactions(STATEMENT_SECONDS), reading() as db:
        conditions = only.conditions(db)
        if counted is None:
            counted = db.scalars(select(runs.c.id).where(*conditions).order_by(runs.c.id)).all()
    one_by_one = partial(retry, ended_by=only.ended_by) if action is retry else action
    for batch in (counted[start : start + BATCH] for start in range(0, len(counted), BATCH)):
        if time.monotonic() > stop_at:
            return
        retried = _retry_together(batch, conditions) if action is retry else set()
        yield from repeat(None, len(retried))
        for run_id in _matching([each for each in batch if each not in retried], conditions):
            if time.monotonic() > stop_at:
                return
            # Acting on an earlier run can change this one: a retry cancels the run's hooks.
            yield from apply_to_each(one_by_one, _matching([run_id], conditions))


def _retry_together(ids: Sequence[int], conditions: Sequence[ColumnElement[bool]]) -> set[int]:
    """With the same few statements for any number. It leaves out the runs that `retry` would have to look into."""
    these = (among(runs.c.id, "ids", ids), *conditions, runs.c.state.in_([FAILED, CANCELLED]))
    holder = runs.alias("holder")
    key_is_held = exists().where(
        holder.c.job == runs.c.job, holder.c.unique_key == runs.c.unique_key, holder.c.finished_at.is_(None)
    )
    try:
        with long_transactions(STATEMENT_SECONDS), transaction() as db:
            # A workflow is locked before its parts, so that a cancel of it cannot miss them.
            theirs = db.scalars(select(runs.c.parent_id).where(*these, _IS_A_PART).distinct()).all()
            going_on = select(runs.c.id).where(among(runs.c.id, "ids", theirs), LIVE | (runs.c.state == DONE))
            workflows = db.scalars(going_on.with_for_update(skip_locked=True)).all()
            plain = select(runs.c.id, runs.c.job, runs.c.unique_key).where(
                *these,
                runs.c.step_id.is_(None) | among(runs.c.parent_id, "workflows", workflows),
                ~IS_ACTED_ON,
                runs.c.hook_of.is_(None) & runs.c.debounce_key.is_(None),
                runs.c.unique_key.is_(None) | ~key_is_held,
            )
            rows = db.execute(plain.with_for_update(skip_locked=True, of=runs)).all()
            oldest_of_key = {(job, key or run_id): run_id for run_id, job, key in sorted(rows, reverse=True)}
            retried = requeue(db, among(runs.c.id, "ids", list(oldest_of_key.values())))
            retry_parts(db, retried)
    except (Refused, IntegrityError):  # one by one, it shows which run that was for
        return set()
    return set(retried)


def _matching(ids: Sequence[int], conditions: Sequence[ColumnElement[bool]]) -> Sequence[int]:
    with reading() as db:
        return db.scalars(select(runs.c.id).where(among(runs.c.id, "ids", ids), *conditions).order_by(runs.c.id)).all()
