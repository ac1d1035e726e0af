"""For each job with a gate, the oldest transaction whose runs are still in its lines, or past them.

The indexes of such runs end with that id. So a scan passes over the old versions of ended runs without reading their
rows. Unlike a bookmark, a watermark is exact at any age, so what counts against a limit may rely on it.
"""

from collections.abc import Collection, Iterable
from typing import Any, Literal, get_args

from sqlalchemy import ColumnElement, FromClause, Select, Text, bindparam, func, select
from sqlalchemy.orm import Session

from taskflow.database.for_each import ForEach
from taskflow.database.snapshots import Snapshot, first_unread, watermark
from taskflow.hosting.current import per_host
from taskflow.ledger.bookmarks import Recheck, read_snapshot
from taskflow.ledger.tables import GATED, QUEUED, keeps_order, runs, state_guard

Kind = Literal["waiting", "admitted", "ordered"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_RUNS: dict[Kind, ColumnElement[bool]] = {
    "waiting": GATED & runs.c.awaits_limit & state_guard(QUEUED),
    "admitted": GATED & ~runs.c.awaits_limit,
    "ordered": keeps_order(runs),
}


def above_watermark(kind: Kind, run: FromClause = runs, mark: ColumnElement[str] | None = None) -> ColumnElement[bool]:
    """True of every run of this kind, of the jobs whose `watermarks` the statement is given, if it is given any."""
    return run.c.written_in >= first_unread(_GIVEN[kind] if mark is None else mark)


def watermarks(jobs: Collection[str]) -> dict[str, Any]:
    """The parameters of `above_watermark`."""
    known = [each for each in map(_known().get, jobs) if each]
    if len(known) < len(jobs) or len(servers := {snapshot.server for snapshot, _ in known}) != 1:
        return {f"{kind}_mark": None for kind in KINDS}
    [server], still_open = servers, {each for snapshot, _ in known for each in snapshot.open}
    return {f"{kind}_mark": watermark(server, min(it[kind] for _, it in known), still_open) for kind in KINDS}


def raise_watermarks(db: Session, jobs: Iterable[str]) -> bool:
    """It reads all their live runs. Returns whether it has started afresh, for a row changed without being named.

    The old ones stay until that has worked, since it may run out of time.
    """
    if afresh := _afresh().is_due():
        _afresh().note(found=False)
    snapshot = read_snapshot(db)
    # After a crash, the server may use ids again that nothing durable bears.
    highest = min(snapshot.next, db.connection().scalar(_NEWEST) or 0)
    for job, *lowest in _LOWEST.rows(db, [{"name": job, **watermarks([] if afresh else [job])} for job in jobs]):
        found = (highest if each is None else min(each, highest) for each in lowest)
        _known()[job] = snapshot, dict(zip(KINDS, found, strict=True))
    return afresh


def forget_watermarks() -> None:
    _known().clear()


@per_host
def _known() -> dict[str, tuple[Snapshot, dict[Kind, int]]]:
    return {}


def _lowest(name: ColumnElement[str], **marks: ColumnElement[str]) -> Select[*tuple[Any, ...]]:
    def of(kind: Kind) -> ColumnElement[int]:
        above = above_watermark(kind, mark=marks[f"{kind}_mark"])
        its = select(func.min(runs.c.written_in)).where(_RUNS[kind], runs.c.job == name, above)
        return its.correlate_except(runs).scalar_subquery().label(kind)

    return select(name.label("job"), *map(of, KINDS)).correlate_except(runs)


_afresh = per_host(Recheck)
_GIVEN = {kind: bindparam(f"{kind}_mark", None, type_=Text) for kind in KINDS}
#: True of a run that has passed its gate, and has not ended.
ADMITTED = _RUNS["admitted"] & above_watermark("admitted")
_LOWEST = ForEach(_lowest, name=Text(), **{f"{kind}_mark": Text() for kind in KINDS})
_NEWEST = select(runs.c.written_in).order_by(runs.c.id.desc()).limit(1)
