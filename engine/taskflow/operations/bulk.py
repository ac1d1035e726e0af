"""What an operator does to many runs at once: those given, or all that match."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, repeat
from typing import Any

from sqlalchemy import ColumnElement, Row, case, exists, select, union_all
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.database import long_transactions, reading, transaction
from taskflow.database.schema import among, unindexed
from taskflow.history import RunFilter
from taskflow.jobs.cancelling import call_back
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.cancelling import cancel_waiting
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim
from taskflow.ledger.requests import record
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, LIVE, LIVE_STATES, QUEUED, runs, state_guard, state_is
from taskflow.ledger.transitions import end_unstarted, hooks_due
from taskflow.ledger.workflow_tables import steps
from taskflow.operations.control import BY_AN_OPERATOR, cancel, requeue, retry, retry_parts
from taskflow.operations.step_control import IS_ACTED_ON

BATCH = 500
STATEMENT_SECONDS = 300
#: One commit calls hooks for no longer than this, since on SQLite the workers wait meanwhile.
CALLBACK_SECONDS = 0.25
Action = Callable[[Session, int], object]
#: For each run, why it was refused, or None.
Results = Iterator[Refused | None]
Conditions = Sequence[ColumnElement[bool]]
#: Acts on those of the runs that need no closer look, and returns them.
Together = Callable[[Sequence[int], Conditions], set[int]]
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
    return _in_batches(counted, conditions, _retry_together if action is retry else None, one_by_one, stop_at)


def live_runs(only: RunFilter) -> Sequence[Row[*tuple[Any, ...]]]:
    """The id, job and state of each that matches."""
    with long_transactions(STATEMENT_SECONDS), reading() as db:
        # One state at a time, since each has an index that spares reading the history.
        states = [state for state in LIVE_STATES if only.state in (None, state)]
        matching = select(runs.c.id, runs.c.job, runs.c.state).where(*only.conditions(db))
        return db.execute(union_all(*(matching.where(state_is(each)) for each in states))).all() if states else []


def cancel_all(
    only: RunFilter, counted: Sequence[int], one_by_one: Action = cancel, *, stop_at: float = math.inf
) -> Results:
    """Those of the `counted` runs that are still live and still match, in an order that lets none of them start.

    The runs that wait go first, and the newest first. Those that others wait for, by an order key or a limit, go last.
    """
    with long_transactions(STATEMENT_SECONDS), reading() as db:
        conditions = [*only.conditions(db), LIVE]
        holds_a_place = runs.c.has_turn | ~(runs.c.awaits_limit & state_guard(QUEUED))
        rows = select(runs.c.id, case((_IS_A_PART, runs.c.parent_id)), holds_a_place)
        found = db.execute(rows.where(among(runs.c.id, "ids", counted))).all()
    ids = set(counted)
    # A part goes with its workflow, which would otherwise wake and act on that part's end.
    places = {run_id: (1, 0, run_id) if of in ids else (0, holds, -run_id) for run_id, of, holds in found}
    for _, alike in groupby(sorted(places, key=places.__getitem__), lambda each: places[each][:2]):
        yield from _in_batches(list(alike), conditions, _cancel_together, one_by_one, stop_at)


def _in_batches(
    ids: Sequence[int], conditions: Conditions, together: Together | None, one_by_one: Action, stop_at: float
) -> Results:
    for batch in (ids[start : start + BATCH] for start in range(0, len(ids), BATCH)):
        left = batch
        while together and left and time.monotonic() <= stop_at and (done := together(left, conditions)):
            yield from repeat(None, len(done))
            left = [each for each in left if each not in done]
        if time.monotonic() > stop_at:
            return
        for run_id in _matching(left, conditions):
            if time.monotonic() > stop_at:
                return
            # Acting on an earlier run can change this one: a retry cancels the run's hooks.
            yield from apply_to_each(one_by_one, _matching([run_id], conditions))


def _cancel_together(ids: Sequence[int], conditions: Conditions) -> set[int]:
    """The queued runs that have no steps, in one commit. Only an `on_cancel` takes statements for each."""
    jobs, until = known_jobs(), time.monotonic() + CALLBACK_SECONDS
    has_steps = select(steps.c.id).where(steps.c.run_id == runs.c.id).limit(1).scalar_subquery().is_not(None)
    plain = (state_guard(QUEUED), among(unindexed(runs.c.job), "jobs", list(jobs)), ~has_steps)
    these = select(*CLAIM_COLUMNS).where(among(runs.c.id, "ids", ids), *conditions, *plain)
    try:
        with transaction() as db:
            found = db.execute(these.order_by(runs.c.id).with_for_update(of=runs)).all()
            ended = [Claim._make(run) for run in found if not jobs[run.job].cancel_callback]
            cancel_waiting(db, among(runs.c.id, "ids", [each.run_id for each in ended]), BY_AN_OPERATOR)
            record(db, [hook for each in ended for hook in hooks_due(each, CANCELLED)])
            for run in reversed(found):
                if (callback := jobs[run.job].cancel_callback) and time.monotonic() < until:
                    ended.append(Claim._make(run))
                    end_unstarted(db, ended[-1], CANCELLED, BY_AN_OPERATOR)
                    call_back(db, jobs[run.job], callback, run)
    except Refused:  # one by one, that run is cancelled all the same, and says why
        return set()
    return {each.run_id for each in ended}


def _retry_together(ids: Sequence[int], conditions: Conditions) -> set[int]:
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


def _matching(ids: Sequence[int], conditions: Conditions) -> Sequence[int]:
    with reading() as db:
        found = set(db.scalars(select(runs.c.id).where(among(runs.c.id, "ids", ids), *conditions)))
    return [each for each in ids if each in found]
