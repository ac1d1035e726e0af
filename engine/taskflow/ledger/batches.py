"""Batches. Only a batch's first run is admitted. Its claim takes the others from its line, and they share its fate.

They keep `awaits_limit`, so a batch counts as one against limits and threads.
"""

from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Select, Text, bindparam, case, func, select
from sqlalchemy.orm import Session

from taskflow.database.autocommit import Statement
from taskflow.database.for_each import ForEach
from taskflow.database.schema import db_now
from taskflow.hosting.under_test import OF_A_TEST
from taskflow.ledger.claiming import claiming_a_full_batch, claiming_members
from taskflow.ledger.claims import Claim, Ending, Outcome, cut_short
from taskflow.ledger.lines import IN_LINE_ORDER, in_line, in_lines_of, line_name
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.tables import Cause, runs

# A suspect may kill its process, and an entry's run has conditions of its own.
_MAY_JOIN = ~runs.c.suspect & runs.c.schedule.is_(None)
_AS_THE_FIRST = (func.coalesce(runs.c.request_id, "") == OF_A_TEST) == bindparam("of_a_test")
_LINE = select(runs.c.id).where(in_line(bindparam("at_gate"), bindparam("line"))).order_by(*IN_LINE_ORDER)
_NEXT = _LINE.where(_MAY_JOIN, _AS_THE_FIRST).limit(bindparam("most"))
_CLAIM_MEMBERS = claiming_members(_NEXT)
_CLAIM_WHOLE = claiming_a_full_batch(_NEXT.where(runs.c.priority >= bindparam("as_high_as")))
_RAISED = (Ending.FAILED, Ending.PERMANENT, Ending.SKIPPED, Ending.LOST)


def _gathered(at_gate: ColumnElement[str], line: ColumnElement[str]) -> Select[*tuple[Any, ...]]:
    waiting = select(runs.c.run_at, case((_MAY_JOIN, 1), else_=bindparam("most")).label("fills")).where(
        in_line(at_gate, line)
    )
    first = waiting.order_by(*IN_LINE_ORDER).limit(bindparam("most")).correlate_except(runs).subquery()
    named = (at_gate.label("its_gate"), line.label("its_line"))
    return select(
        *named,
        func.coalesce(func.sum(first.c.fills), 0).label("waiting"),
        func.min(first.c.run_at).label("since"),
        db_now().label("now"),
    )


#: For each line: how many of a batch it has, and since when. A run that must go alone is a whole batch.
GATHERED = ForEach(_gathered, at_gate=Text(), line=Text())


def filled(db: Session, first: Claim, worker: str, *, size: int, shape: str) -> Claim:
    """The same claim, with the runs that wait behind it as its members."""
    if first.suspect or first.schedule or size == 1:
        return first
    return first._replace(members=tuple(_claim(db, _CLAIM_MEMBERS, first, worker, size - 1, shape)))


def batch_after(db: Session, last: Claim, worker: str, *, size: int, shape: str) -> Claim | None:
    """Claim the next batch of the same line without its being admitted, if that is full and of no lower priority."""
    claims = _claim(db, _CLAIM_WHOLE, last, worker, size, shape)
    return claims[0]._replace(members=tuple(claims[1:])) if claims else None


def _claim(db: Session, statement: Statement, like: Claim, worker: str, most: int, shape: str) -> list[Claim]:
    line = {"at_gate": like.gate, "line": line_name(like), **in_lines_of(like.job, shape, [like.queue])}
    given = {"most": most, "by": worker, "as_high_as": like.priority, "of_a_test": like.request_id == OF_A_TEST}
    return sorted(map(Claim._make, db.connection().execute(statement, line | given).all()))


def outcomes_of(claim: Claim, outcome: Outcome) -> list[tuple[Claim, Outcome]]:
    """For each run of an attempt. What the attempt has printed stays with the first."""
    if not claim.members:
        return [(claim, outcome)]
    batch = claim.batch
    if outcome.of_each:
        outcomes = (
            [replace(each, still_running=True) for each in outcome.of_each]
            if outcome.still_running
            else list(outcome.of_each)
        )
    elif outcome.ending in _RAISED:
        outcomes = _split(batch, outcome)
    else:
        outcomes = [replace(outcome, report=None)] * len(batch)
    return list(zip(batch, [replace(outcomes[0], report=outcome.report), *outcomes[1:]], strict=True))


def _split(batch: tuple[Claim, ...], outcome: Outcome) -> list[Outcome]:
    """Any one of them may be the cause, so none pays a try. Each half gets a line of its own."""
    was_stopped = outcome.cause in (Cause.TIMEOUT, Cause.MEMORY, Cause.LOST) and not outcome.traceback
    what = (
        outcome.reason
        if was_stopped
        else f"It raised {'Skip' if outcome.ending is Ending.SKIPPED else outcome.reason}."
    )
    reason, middle = f"Its batch of {len(batch):,} was split. {what}", len(batch) // 2
    outcomes = []
    for half in (batch[:middle], batch[middle:]):
        keys = keys_in(half[0].keys)._replace(half=str(half[0].run_id)).text()
        for each in half:
            back = cut_short(each, reason) if was_stopped else Outcome(Ending.HANDED_BACK, reason)
            outcomes.append(replace(back, keys=keys, still_running=outcome.still_running))
    return outcomes
