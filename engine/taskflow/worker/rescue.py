"""Rescuing the runs of processes that are gone, or whose lease has run out."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import compress
from typing import Any

from sqlalchemy import Row, delete, exists, func, select, true, update
from sqlalchemy.orm import Session

from taskflow.database import transaction
from taskflow.database.autocommit import execute_alone
from taskflow.database.errors import affects_every_row
from taskflow.database.other_sessions import end_transactions
from taskflow.database.schema import among, unindexed
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.ledger.bookmarks import Recheck
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim, Ending, Outcome, cut_short, lost_with_others
from taskflow.ledger.leases import ABANDONED, ALIVE, ANY_LAPSED, HAS_RUNS
from taskflow.ledger.outcomes import Ended, end_attempts
from taskflow.ledger.tables import RUNNING, Cause, leases, runs, state_is
from taskflow.worker.completer import halves, store_or_fail
from taskflow.worker.keeper.verdict import GONE

log = BackgroundLog(__name__)
BATCH = 1000
SILENT = "was lost: it died, froze or could not reach the database"

_ANY_LAPSED = select(ANY_LAPSED)
_ANYTHING = select(ANY_LAPSED | exists().where(ABANDONED))
_ABANDONED = (
    select(*CLAIM_COLUMNS, runs.c.worker, runs.c.started_at, runs.c.prefetched)
    .add_columns(leases.c.verdict, leases.c.blameless, leases.c.details, leases.c.expires_at.label("gone_at"))
    .outerjoin_from(runs, leases, leases.c.id == runs.c.worker)
    .where(state_is(RUNNING), leases.c.id.is_(None) | ~ALIVE)
    .limit(BATCH)
)


def anything_to_rescue(without_a_lease: Recheck) -> bool:
    """Cheap to ask, which spares `rescue` its transactions."""
    is_thorough = without_a_lease.is_due()
    [(found,)] = execute_alone(_ANYTHING if is_thorough else _ANY_LAPSED, {})
    if is_thorough:
        without_a_lease.note(found=found)
    return bool(found)


def rescue(may_judge: Callable[[], bool] = lambda: True) -> list[Claim]:
    """End the attempts that no process will end, and return them.

    Unless `may_judge`, silence proves nothing, and only a process that is known to be gone loses its runs.
    """
    with transaction() as db:
        db.connection()  # first, because getting it may mean waiting out an outage
        judged = true() if may_judge() else leases.c.verdict.is_not(None)
        names = select(leases.c.connection_name)
        gone, living = (db.scalars(names.where(each)).all() for each in (~ALIVE & judged, ALIVE))
        end_transactions(db, of=gone, sparing=living)
        # A lease that someone keeps locked could not be renewed, so its silence proves nothing either.
        unlocked = db.scalars(select(leases.c.id).where(~ALIVE).with_for_update(skip_locked=True)).all()
        abandoned = db.execute(_ABANDONED.where(judged, leases.c.id.is_(None) | leases.c.id.in_(unlocked))).all()
        crowd = _crowd_among(db, abandoned)
    wedged = {row.worker for row in abandoned if _timed_out(row)}
    endings = []
    for row in abandoned:
        claim = Claim._make(row[: len(CLAIM_COLUMNS)])
        endings.append(Ended(claim, _outcome(claim, row, was_wedged=row.worker in wedged, in_a_crowd=row.id in crowd)))
    rescued, failure = _store(endings)
    for claim, outcome, _ in rescued:
        fields = {"run_id": claim.run_id, "job": claim.job, "attempt": claim.attempt}
        log.warning("Ended an attempt: %s", outcome.reason, extra=fields)
    with transaction() as db:
        emptied = select(leases.c.id).where(~ALIVE, ~HAS_RUNS, judged).with_for_update(skip_locked=True)
        db.execute(delete(leases).where(leases.c.id.in_(emptied)))
    if failure:
        raise failure
    return [each.claim for each in rescued]


def _store(endings: Sequence[Ended]) -> tuple[list[Ended], Exception | None]:
    """Together if that works, and else by halves, so that one bad row stops no other. It returns the last error."""
    try:
        if len(endings) == 1:
            return [each for each in endings if store_or_fail(each.claim, each.outcome)], None
        with transaction() as db:
            return list(compress(endings, end_attempts(db, endings))), None
    except Exception as error:
        if affects_every_row(error):
            raise
        if len(endings) <= 1:
            return [], error
    (first, earlier_failure), (second, failure) = map(_store, halves(endings))
    return first + second, failure or earlier_failure


def _timed_out(row: Row[*tuple[Any, ...]]) -> bool:
    return bool(row.blameless and row.timeout and row.gone_at - row.started_at > timedelta(seconds=row.timeout))


def _outcome(claim: Claim, row: Row[*tuple[Any, ...]], *, was_wedged: bool, in_a_crowd: bool) -> Outcome:
    had_a_process = claim.suspect or claim.job in (row.details or {}).get("isolated_jobs", ())
    reason = f"The worker {row.worker} {row.verdict or SILENT}."
    if had_a_process and row.verdict not in (None, GONE.cause):  # only the worker's own has died
        return cut_short(claim, reason)
    # Either may be what held the GIL. Among ordinary runs, the next short timeout would end the worker again.
    if _timed_out(row) and not row.prefetched:
        reason = f"The attempt timed out after {row.timeout:g} s, and its worker had to be ended."
        return Outcome(Ending.FAILED, reason, cause=Cause.TIMEOUT, suspect=not in_a_crowd)
    if row.blameless:
        return cut_short(claim, reason, suspect=was_wedged and not in_a_crowd)
    if row.prefetched:
        return cut_short(claim, f"{reason} This run may not have started.", suspect=True)
    if in_a_crowd:  # they could not each have a process, which is kept for one that would otherwise fail
        return (
            cut_short(claim, reason, suspect=True) if claim.last_try else Outcome(Ending.LOST, reason, cause=Cause.LOST)
        )
    return lost_with_others(claim, reason)


def _crowd_among(db: Session, abandoned: Sequence[Row[*tuple[Any, ...]]]) -> set[int]:
    """The async runs of a process that had more of them in flight than it has threads."""
    on_a_loop = [it for it in abandoned if not it.suspect and it.job in (it.details or {}).get("async_jobs", ())]
    workers = {row.worker: row.details for row in on_a_loop}
    crowded = {worker for worker, details in workers.items() if _was_crowded(db, worker, details)}
    return {row.id for row in on_a_loop if row.worker in crowded}


def _was_crowded(db: Session, worker: str, details: dict[str, Any]) -> bool:
    """Its lease, which the caller has locked, keeps the answer for the batch that finds only its last few runs."""
    if details.get("crowded"):
        return True
    its = select(func.count()).where(state_is(RUNNING), runs.c.worker == worker, ~runs.c.suspect, ~runs.c.prefetched)
    in_flight = db.execute(its.where(among(unindexed(runs.c.job), "jobs", details["async_jobs"]))).scalar_one()
    if crowded := bool(in_flight > details["threads"]):
        db.execute(update(leases).where(leases.c.id == worker).values(details=details | {"crowded": True}))
    return crowded
