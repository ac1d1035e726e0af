"""For each job with a gate, the oldest transaction whose runs are still in its lines, or past them.

The indexes of such runs have that id. So a scan begins past the old versions of ended runs, or at least reads none of
their rows. Unlike a bookmark, a watermark is exact at any age, so what counts against a limit may rely on it.
"""

import time
from collections.abc import Collection
from functools import partial
from typing import Any, Literal, get_args

from sqlalchemy import ColumnElement, FromClause, Integer, Select, Text, bindparam, literal_column, select
from sqlalchemy.orm import Session

from taskflow.database.for_each import ForEach
from taskflow.database.service_loop import DEADLINE_SECONDS
from taskflow.database.snapshots import Snapshot, first_unread, watermark
from taskflow.hosting.current import per_host
from taskflow.ledger.bookmarks import Recheck, read_snapshot
from taskflow.ledger.tables import GATED_BY_JOB, keeps_order, runs

#: To raise those of one kind gets one part in so many of the time.
RESTS = 60
Kind = Literal["waiting", "admitted", "ordered"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_RUNS: dict[Kind, ColumnElement[bool]] = {
    "waiting": GATED_BY_JOB & runs.c.awaits_limit,
    "admitted": GATED_BY_JOB & ~runs.c.awaits_limit,
    "ordered": keeps_order(runs),
}


def above_watermark(kind: Kind, run: FromClause = runs, mark: ColumnElement[str] | None = None) -> ColumnElement[bool]:
    """True of every run of this kind, of the jobs whose `watermarks` the statement is given, if it is given any."""
    return run.c.written_in >= first_unread(_GIVEN[kind] if mark is None else mark)


def oldest_of(kind: Kind, job: ColumnElement[str], mark: ColumnElement[str]) -> Select[int]:
    """The lowest id of a transaction that has written such a run of the job, if it has any."""
    its = select(runs.c.written_in).where(_RUNS[kind], runs.c.job == job, above_watermark(kind, mark=mark))
    return its.order_by(runs.c.written_in).limit(literal_column("1", Integer))


def watermarks(jobs: Collection[str]) -> dict[str, Any]:
    """The parameters of `above_watermark`."""
    return {f"{kind}_mark": _marks()[kind].of(jobs) for kind in KINDS}


def raise_watermarks(db: Session, jobs: Collection[str]) -> None:
    """Those of each kind that has rested."""
    for each in _marks().values():
        if time.monotonic() >= each.due_at:
            each.raise_all(db, jobs)


def forget_watermarks() -> None:
    for each in _marks().values():
        each.known.clear()


class _Marks:
    """Of one kind. To raise them for ordered runs reads every live one, so each kind rests for itself."""

    def __init__(self, kind: Kind) -> None:
        self.known: dict[str, tuple[Snapshot, int]] = {}
        self.due_at = 0.0
        self._lowest = ForEach(partial(_lowest, kind), name=Text(), mark=Text())
        #: For a row that has been changed without being named.
        self._afresh = Recheck()

    def of(self, jobs: Collection[str]) -> str | None:
        known = [each for each in map(self.known.get, jobs) if each]
        if len(known) < len(jobs) or len(servers := {snapshot.server for snapshot, _ in known}) != 1:
            return None
        still_open = {each for snapshot, _ in known for each in snapshot.open}
        return watermark(servers.pop(), min(lowest for _, lowest in known), still_open)

    def raise_all(self, db: Session, jobs: Collection[str]) -> None:
        """The old ones stay until this has worked, since it may run out of time."""
        began = time.monotonic()
        self.due_at = began + 2 * DEADLINE_SECONDS  # so that a failure does not stop what comes after it for good
        if afresh := self._afresh.is_due():
            self._afresh.note(found=False)
        snapshot = read_snapshot(db)
        # After a crash, the server may use ids again that nothing durable bears.
        highest = min(snapshot.next, db.connection().scalar(_NEWEST) or 0)
        keys = [{"name": job, "mark": None if afresh else self.of([job])} for job in jobs]
        for job, lowest in self._lowest.rows(db, keys):
            self.known[job] = snapshot, highest if lowest is None else min(lowest, highest)
        # A fresh start has a rest of its own.
        self.due_at = time.monotonic() + (0 if afresh else RESTS * (time.monotonic() - began))


@per_host
def _marks() -> dict[Kind, _Marks]:
    return {kind: _Marks(kind) for kind in KINDS}


def _lowest(kind: Kind, name: ColumnElement[str], mark: ColumnElement[str]) -> Select[str, int]:
    its = oldest_of(kind, name, mark).correlate_except(runs).scalar_subquery()
    return select(name.label("job"), its.label(kind)).correlate_except(runs)


_GIVEN = {kind: bindparam(f"{kind}_mark", None, type_=Text) for kind in KINDS}
#: True of a run that has passed its gate, and has not ended.
ADMITTED = _RUNS["admitted"] & above_watermark("admitted")
_NEWEST = select(runs.c.written_in).order_by(runs.c.id.desc()).limit(1)
