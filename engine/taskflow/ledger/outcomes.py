"""Storing how attempts ended, and what they showed. Thousands may end at once, so each statement takes a list."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Float,
    Insert,
    Integer,
    Text,
    Update,
    bindparam,
    case,
    cast,
    exists,
    func,
    insert,
    select,
    update,
)
from sqlalchemy.orm import Session

from taskflow.database import upsert
from taskflow.database.by_id import ById
from taskflow.database.schema import among, db_now, later
from taskflow.hosting.keys import seal
from taskflow.hosting.logs import printable
from taskflow.ledger.claims import Claim, Ending, FailedStep, Outcome, Report, Timing
from taskflow.ledger.requests import record
from taskflow.ledger.shared_limits import postpone
from taskflow.ledger.tables import (
    CANCELLED,
    DONE,
    FAILED,
    IN_PLACE,
    LIVE_STATES,
    QUEUED,
    RUNNING,
    SKIPPED,
    SUSPENDED,
    Cause,
    attempts,
    leases,
    runs,
    state_guard,
    stopping,
)
from taskflow.ledger.transitions import STARTED, backoff_after, fence_name, hooks_due, owned
from taskflow.ledger.undos import queue_undos
from taskflow.ledger.workflow_tables import OPEN, signals, steps

MAX_REASON = 1000
_RUN, _TOKEN = bindparam("run", type_=runs.c.id.type), bindparam("by", type_=runs.c.token.type)
_TO_START, _TO_END, _DELAY = (bindparam(name, type_=Float) for name in ("to_start", "to_end", "delay"))


class Ended(NamedTuple):
    claim: Claim
    outcome: Outcome
    #: Without it, the attempt lasted from its claim until now.
    timing: Timing | None = None


def end_attempt(
    db: Session, claim: Claim, outcome: Outcome, timing: Timing | None = None, *, undo: bool = True
) -> str | None:
    """Store an outcome and return the run's new state. None means that the attempt was over already.

    Without `undo`, the caller queues the run's undos, in one line with those of its parts.
    """
    return end_attempts(db, [Ended(claim, outcome, timing)], undo=undo)[0]


def end_attempts(db: Session, endings: Sequence[Ended], *, undo: bool = True) -> list[str | None]:
    """The same for many, in a few statements."""
    mine = [(each, _state_after(each.claim, each.outcome.ending)) for each in _still_owned(db, endings)]
    alike: dict[tuple[frozenset[str], bool, bool], list[dict[str, Any]]] = defaultdict(list)
    for each, state in mine:
        row = _row_after(each, state)
        alike[frozenset(row), state in LIVE_STATES, each.outcome.unstarted].append(row)
    if not sum(db.connection().execute(_ending(*kind), rows).rowcount for kind, rows in alike.items()):
        return [None] * len(endings)
    # A workflow may suspend thousands of times, and its steps say why.
    quiet = {it.claim.run_id for it, state in mine if state == DONE or (state == SUSPENDED and not _output(it.outcome))}
    _for_each(db, _KEEP_ATTEMPT, [_kept(each) for each, _ in mine if each.claim.run_id not in quiet])
    _for_each(db, _MARK_STOPPING, [{"run": each.claim.run_id} for each, _ in mine if each.outcome.still_running])
    _keep_failed_steps(db, [(it.claim, step) for it, _ in mine if (step := it.outcome.failed_step)])
    # Only now that the rows are locked: a sender that locked one first found the run running, and woke nothing.
    awaited = [{"run": it.claim.run_id, "names": names} for it, _ in mine if (names := it.outcome.wait.signals)]
    _for_each(db, _WAKE_IF_SENT, awaited)
    postpone(db, dict(sorted((limit, it.outcome.delay) for it, _ in mine if (limit := it.outcome.postpones))))
    if hooks := [hook for each, state in mine for hook in hooks_due(each.claim, state)]:
        record(db, hooks)
    if undo:
        queue_undos(db, *([each.claim.run_id] for each, state in mine if state in (FAILED, CANCELLED)))
    states = {fence_name(each.claim): state for each, state in mine}
    return [states.get(fence_name(each.claim)) for each in endings]


def finish_all(db: Session, results: Sequence[tuple[Sequence[Claim], Timing, str | None]]) -> set[tuple[int, int]]:
    """Mark runs done that have only a result to store, in one statement. Returns each id and token that was."""
    rows: list[tuple[int, int, int, int, str | None]] = []
    for claims, timing, result in results:
        # Whole microseconds, which take a fraction of the time to write that a float does.
        start, end, sealed = int(timing.start * 1e6), int(timing.end * 1e6), result and seal(result)
        for claim in claims:
            rows.append((claim.run_id, claim.token, start, end, sealed))
    finished = db.connection().execute(_FINISH_ALL, _FINISHED.parameters(rows))
    if finished.rowcount == len(rows):  # which spares reading them
        finished.close()
        return set(map(itemgetter(0, 1), rows))
    return set(map(tuple, finished))


def save_reports(db: Session, reports: Sequence[tuple[Claim, Report]], *, interim: bool = False) -> None:
    """A job may go on printing after it has committed its finish, or until a cancel reaches it.

    An interim report neither waits for a locked row, nor overwrites the final one.
    """
    rows = [{"run": claim.run_id, "by": claim.token, **report.columns()} for claim, report in reports]
    _for_each(db, _saving_a_report(interim), rows)


def save_results(db: Session, results: Sequence[tuple[Claim, Outcome]]) -> None:
    """The functions of runs that `completing()` has finished have now returned, or never will."""
    rows = [{"run": claim.run_id, "by": claim.token, **_told(_as_done(outcome))} for claim, outcome in results]
    _for_each(db, _SAVE_RESULT, rows)


def _as_done(outcome: Outcome) -> Outcome:
    if outcome.ending is Ending.DONE:
        return outcome
    why = ": ".join(filter(None, (outcome.reason, outcome.error)))
    return Outcome(Ending.DONE, "It completed, but returned no result", why, cause=Cause.NO_RESULT)


def _still_owned(db: Session, endings: Sequence[Ended]) -> Sequence[Ended]:
    """Of one alone, the count of its fenced write tells."""
    if len(endings) <= 1:
        return endings
    tokens = dict(db.connection().execute(_LOCK_RUNNING, {"ids": [each.claim.run_id for each in endings]}).all())
    return [each for each in endings if tokens.get(each.claim.run_id) == each.claim.token]


def _row_after(ended: Ended, state: str) -> dict[str, Any]:
    """The columns that take a plain value, and the parameters of `_ending`."""
    claim, outcome, timing = ended
    return {
        "run": claim.run_id,
        "by": claim.token,
        "state": state,
        "trace": claim.trace,
        "failures": claim.failures + (outcome.ending in (Ending.FAILED, Ending.PERMANENT, Ending.LOST)),
        **_told(outcome),
        **(outcome.report.columns() if outcome.report else {}),
        **({"to_start": timing.start} if timing else {}),
        **(_waiting_again(claim, outcome) if state in LIVE_STATES else {"to_end": timing.end if timing else 0}),
    }


def _waiting_again(claim: Claim, outcome: Outcome) -> dict[str, Any]:
    # A job that has returned or raised did not kill its worker this time, and is no longer suspected.
    cut_short = outcome.ending is Ending.HANDED_BACK and (outcome.unstarted or not outcome.delay)
    suspect = outcome.suspect or (claim.suspect and (cut_short or outcome.cause in (Cause.TIMEOUT, Cause.MEMORY)))
    values: dict[str, Any] = {"suspect": suspect, "quarantined": suspect and (outcome.quarantined or claim.quarantined)}
    if outcome.keys:
        values["keys"] = outcome.keys
    if outcome.ending is Ending.FAILED:
        values["delay"] = backoff_after(claim.failures + 1, claim.backoff)
    elif outcome.ending is Ending.SUSPENDED:
        values |= {"run_at": outcome.wait.until} if outcome.wait.until else {"delay": outcome.delay}
        values |= {"gathering": outcome.wait.gathering, "expires_at": None}
    elif outcome.delay:
        values["delay"] = outcome.delay
    # Otherwise the run did nothing wrong, and keeps its place in the queue.
    return values


@cache
def _ending(given: frozenset[str], is_live: bool, unstarted: bool) -> Update:
    values: dict[str, Any] = STARTED | ({} if is_live else {"finished_at": _true_end(_TO_END)})
    if "to_start" in given:
        values["started_at"] = _true_start(_TO_START)
    if "delay" in given:
        values["run_at"] = db_now(_DELAY)
    if is_live and not unstarted:  # which has not used the place that it was admitted to
        values["awaits_limit"] = runs.c.gate.is_not(None)
    return update(runs).where(owned(_RUN, _TOKEN)).values(values)


@cache
def _saving_a_report(interim: bool) -> Update:
    in_its_state = state_guard(RUNNING) if interim else state_guard(DONE) | state_guard(CANCELLED)
    row = select(runs.c.id).where(runs.c.id == _RUN, runs.c.token == _TOKEN, in_its_state)
    locked = row.with_for_update(skip_locked=interim).correlate(None).scalar_subquery()
    return update(runs).where(runs.c.id == locked).values(IN_PLACE)


def _kept(ended: Ended) -> dict[str, Any]:
    claim, outcome, timing = ended
    how = {"its_ending": outcome.ending.value, "its_traceback": outcome.traceback and seal(outcome.traceback)}
    return {"run": claim.run_id, "to_end": timing.end if timing else 0, **how}


def _output(outcome: Outcome) -> str | None:
    return outcome.report and outcome.report.output


def _for_each(db: Session, statement: Insert | Update, rows: list[dict[str, Any]]) -> None:
    if rows:
        db.connection().execute(statement, rows)


def _true_start(offset: float | ColumnElement[Any]) -> ColumnElement[Any]:
    """A prefetched run bears the time of its claim until now."""
    return case((runs.c.prefetched, db_now(offset)), else_=runs.c.started_at)


def _true_end(offset: float | ColumnElement[Any]) -> ColumnElement[Any]:
    """The offset is by the worker's clock, which goes on when a test has stopped the database's."""
    return later(runs.c.started_at, db_now(offset))


def _state_after(claim: Claim, ending: Ending) -> str:
    if ending in (Ending.FAILED, Ending.LOST):
        return FAILED if claim.last_try else QUEUED
    return {
        Ending.DONE: DONE,
        Ending.PERMANENT: FAILED,
        Ending.HANDED_BACK: QUEUED,
        Ending.SUSPENDED: SUSPENDED,
        Ending.SKIPPED: SKIPPED,
        Ending.CANCELLED: CANCELLED,
    }[ending]


def _told(outcome: Outcome) -> dict[str, Any]:
    return {
        "reason": outcome.reason and printable(outcome.reason)[:MAX_REASON],
        "cause": outcome.cause,
        "awaits_result": outcome.awaits_result,
        "error": outcome.error and seal(outcome.error[:MAX_REASON]),
        "result": outcome.result and seal(outcome.result),
    }


def _keep_failed_steps(db: Session, failed: Sequence[tuple[Claim, FailedStep]]) -> None:
    """Unless a step's function has returned in the last moment."""
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for claim, step in failed:
        alike[tuple(columns := step.row(stands=True))].append({"run_id": claim.run_id, **columns})
    for names, rows in alike.items():
        new = upsert(steps).values(rows)
        newest = {name: new.excluded[name] for name in names}
        db.execute(new.on_conflict_do_update(index_elements=["run_id", "name"], set_=newest, where=OPEN))


_FINISHED = ById(runs.c.id, tokens=Integer(), starts=BigInteger(), ends=BigInteger(), results=Text())
_START, _END = (cast(_FINISHED[each], Float) / 1e6 for each in ("starts", "ends"))
_FINISH_ALL = (
    update(runs)
    .where(_FINISHED.found, state_guard(RUNNING), runs.c.token == _FINISHED["tokens"])
    .values(state=DONE, **STARTED, result=_FINISHED["results"])
    .values(started_at=_true_start(_START), finished_at=_true_end(_END))
    .returning(runs.c.id, runs.c.token)
)
_LOCK_RUNNING = select(runs.c.id, runs.c.token).where(among(runs.c.id, "ids"), state_guard(RUNNING)).with_for_update()
_SAVE_RESULT = update(runs).where(runs.c.id == _RUN, runs.c.token == _TOKEN, runs.c.awaits_result).values(IN_PLACE)
_SENT = exists().where(signals.c.run_id == _RUN, among(signals.c.name, "names"))
_WAKE_IF_SENT = update(runs).where(runs.c.id == _RUN, _SENT).values(run_at=db_now(), gathering=None)
_COPIED = ("attempt", "worker", "reason", "cause", "error", "output", "started_at")
_KEEP_ATTEMPT = insert(attempts).from_select(
    ["run_id", "ending", "traceback", "finished_at", *_COPIED],
    select(
        runs.c.id,
        *(bindparam(name, type_=Text) for name in ("its_ending", "its_traceback")),
        func.coalesce(runs.c.finished_at, _true_end(_TO_END)),
        *runs.c[_COPIED],
    ).where(runs.c.id == _RUN),
)
_MARK_STOPPING = insert(stopping).from_select(
    ["run_id", "token", "worker", "since"],
    select(runs.c.id, runs.c.token, leases.c.id, db_now())
    .join_from(runs, leases, leases.c.id == runs.c.worker)
    .where(runs.c.id == _RUN)
    # The lock keeps the lease from being deleted between this read and the check of the foreign key.
    .with_for_update(read=True, key_share=True, of=leases),
)
