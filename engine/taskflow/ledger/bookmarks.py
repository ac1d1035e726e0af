"""Where the runs that wait begin in their indexes, so that no scan has to cross the old versions of ended ones.

Each run names the transaction that wrote it last. So one that appears before a bookmark, since it has committed late or
was handed back, is found among the rows of the transactions that have ended since the bookmarks were last moved.
"""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import (
    BigInteger,
    Boolean,
    ColumnElement,
    Integer,
    Row,
    ScalarSelect,
    Select,
    SmallInteger,
    Text,
    bindparam,
    exists,
    func,
    literal_column,
    select,
    tuple_,
)
from sqlalchemy.orm import Session

from taskflow.database.autocommit import Rows, execute_alone
from taskflow.database.for_each import as_keys, for_all
from taskflow.database.pools import has_only_the_tests_connection
from taskflow.database.schema import Instant, among
from taskflow.database.snapshots import Snapshot, snapshot_for
from taskflow.hosting.current import per_host
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.tables import IS_SUSPECT, MAY_EXPIRE, QUEUED, SUSPENDED, WAITS, runs, state_guard, state_is

#: To cross fewer old versions costs less than to keep track of what has changed.
FEW_DEAD_ROWS = 2000
#: A scan from an index's head is made so seldom that it crosses about so many of them in a second.
DEAD_ROWS_A_SECOND = 1000
MAX_REST_SECONDS = 900
#: After more new runs than these, it starts from the heads again.
MAX_CHANGES = 50_000
#: A lane is read only so far ahead. Beyond may lie the old versions of delayed runs that were cancelled or put off.
LOOK_AHEAD = timedelta(seconds=5)
LONG_AGO = datetime.min.replace(tzinfo=UTC)
_T = TypeVar("_T", datetime, int)


class Lane(NamedTuple):
    """The queued runs that have these in common wait in the order of their places."""

    queue: str
    priority: int
    awaits_limit: bool


class Place(NamedTuple):
    run_at: datetime
    id: int


@dataclass(frozen=True)
class Bookmarks:
    """No run that `snapshot` sees is before any of them. One that is None, or missing, has no such run."""

    snapshot: Snapshot = field(default=Snapshot(-1, 0, frozenset(), LONG_AGO, 0))
    lanes: Mapping[Lane, Place] = field(default_factory=dict)
    #: Of the suspended runs, the first time that one waits for, and the first step that one gathers.
    wakes_at: datetime | None = LONG_AGO
    gathering: int | None = 0
    expires_at: datetime | None = LONG_AGO
    any_suspects: bool = False
    #: When they were last found from the indexes' heads.
    scanned_at: float = -math.inf

    def due_lanes(self) -> list[Lane]:
        return [lane for lane, head in self.lanes.items() if self.has_come(head.run_at)]

    def has_come(self, moment: datetime | None) -> bool:
        return moment is not None and moment <= self.snapshot.time

    def first_in(self, lane: Lane) -> Place:
        return min(self.lanes.get(lane, fresh := self.fresh()), fresh)

    def fresh(self) -> Place:
        """Before the runs that have been dispatched since, and where that is cheap, before any."""
        return Place(self.snapshot.time if self.dead_rows_are_many else LONG_AGO, 0)

    def of_lane(self, lane: Lane) -> dict[str, Any]:
        """The parameters of `in_lane`."""
        return dict(zip(LANE_KEY, (*lane, *self.first_in(lane)), strict=True))

    @property
    def dead_rows_are_many(self) -> bool:
        return self.snapshot.dead_rows >= FEW_DEAD_ROWS and not has_only_the_tests_connection()

    def may_scan_again(self, scanned_at: float) -> bool:
        """Whether a scan from an index's head is due, which finds what no bookmark can."""
        rest = min(self.snapshot.dead_rows / DEAD_ROWS_A_SECOND, MAX_REST_SECONDS)
        return not self.dead_rows_are_many or time.monotonic() - scanned_at >= rest


LANE_KEY: dict[str, Any] = {
    "in_queue": Text(),
    "of_priority": SmallInteger(),
    "at_gates": Boolean(),
    "from_time": Instant(),
    "from_id": BigInteger(),
}


def in_lane(**key: ColumnElement[Any]) -> ColumnElement[bool]:
    """True of a lane's runs from its bookmark on. Without a `key`, its parts are bound by name."""
    queue, priority, awaits_limit, *place = (key.get(it, bindparam(it, type_=kind)) for it, kind in LANE_KEY.items())
    lane = (runs.c.queue == queue) & (runs.c.priority == priority) & (runs.c.awaits_limit == awaits_limit)
    return state_is(QUEUED) & lane & (tuple_(runs.c.run_at, runs.c.id) >= tuple_(*place))


def bookmarks() -> Bookmarks:
    """As this process has last moved them."""
    return _latest()[0]


def read_snapshot(db: Session | None) -> Snapshot:
    return Snapshot.from_row(*_rows(db, _SNAPSHOT)[0])


def move_bookmarks(db: Session | None = None) -> Bookmarks:
    """From any thread, and with no `db` outside any transaction. Whichever is stored last is right for its snapshot."""
    last = bookmarks()
    # First, so that whatever the next statements miss is among the changes next time.
    marks = replace(last, snapshot=read_snapshot(db))
    is_known = marks.snapshot.follows(last.snapshot) and not marks.may_scan_again(last.scanned_at)
    if is_known and (rewound := _rewound(db, marks, last.snapshot)):
        marks, due, until = rewound, rewound.due_lanes(), rewound.snapshot.time + LOOK_AHEAD
        heads = _rows(db, _NEXT_HEADS, keys=as_keys(list(map(marks.of_lane, due))), until=until) if due else []
        lanes = {**marks.lanes, **dict.fromkeys(due, Place(until, 0))}
    else:
        _latest()[0] = replace(last, scanned_at=time.monotonic())  # or one that runs out of time would be repeated
        marks, heads, lanes = Bookmarks(marks.snapshot, scanned_at=time.monotonic()), _rows(db, _ALL_HEADS), {}
    lanes |= {Lane(*row[:3]): Place(*row[3:]) for row in heads}
    # As with a lane, a time stays until it has come. Beyond it lie the old versions of runs that did not wait so long.
    times = {"wakes_at": marks.wakes_at, "expires_at": marks.expires_at}
    ahead: dict[str, Any] = {name: moment for name, moment in times.items() if not marks.has_come(moment)}
    [firsts] = _rows(db, _FIRSTS, gathering=marks.gathering, **times | dict.fromkeys(ahead))
    _latest()[0] = moved = replace(marks, lanes=lanes, **firsts._asdict() | ahead)
    return moved


def note_queued(ready: Iterable[Message | Row[*tuple[Any, ...]]]) -> None:
    """This process has just let these runs in or put them back, and is not to wait for the next move to find them."""
    marks = bookmarks()
    places = sorted(((it.run_at, it.queue, it.priority) for it in ready), reverse=True)
    firsts = {Lane(queue, priority, False): Place(run_at, 0) for run_at, queue, priority in places}
    if earlier := {lane: place for lane, place in firsts.items() if place < marks.first_in(lane)}:
        _latest()[0] = replace(marks, lanes={**marks.lanes, **earlier})


class Recheck:
    """A scan from an index's head, for a rare case that nothing else finds. The dearer it is, the longer it rests."""

    def __init__(self) -> None:
        self._found_nothing_at = -math.inf

    def is_due(self) -> bool:
        return bookmarks().may_scan_again(self._found_nothing_at)

    def note(self, *, found: bool) -> None:
        self._found_nothing_at = -math.inf if found else time.monotonic()


@per_host
def _latest() -> list[Bookmarks]:
    return [Bookmarks()]


def _rows(db: Session | None, statement: Select[*tuple[Any, ...]], **parameters: object) -> Rows:
    return db.connection().execute(statement, parameters).all() if db else execute_alone(statement, parameters)


def _rewound(db: Session | None, marks: Bookmarks, since: Snapshot) -> Bookmarks | None:
    """To before the runs that have been written since. None if those are too many to read."""
    now = marks.snapshot
    changes = _rows(db, _CHANGES, first=since.next, next=now.next, ended=list(since.open - now.open))
    if sum(row.runs for row in changes) >= MAX_CHANGES:
        return None
    lanes = dict(marks.lanes)
    for row in (row for row in changes if row.state == QUEUED):
        lane, place = Lane(*row[1:4]), Place(row.run_at, 0)
        lanes[lane] = min(lanes.get(lane, place), place)
    suspended = [row for row in changes if row.state == SUSPENDED]
    return replace(
        marks,
        lanes=lanes,
        wakes_at=_least(marks.wakes_at, *(row.wakes_at for row in suspended)),
        gathering=_least(marks.gathering, *(row.gathering for row in suspended)),
        expires_at=_least(marks.expires_at, *(row.expires_at for row in changes)),
    )


def _least(*values: _T | None) -> _T | None:
    return min((each for each in values if each is not None), default=None)


def _changes() -> Select[*tuple[Any, ...]]:
    first, following = (bindparam(name, 0, type_=BigInteger) for name in ("first", "next"))
    waiting = select(*runs.c["state", *Lane._fields, "run_at", "gathering", "expires_at"]).where(WAITS)
    newer = waiting.where(runs.c.written_in >= first, runs.c.written_in < following)
    rows = newer.union_all(waiting.where(among(runs.c.written_in, "ended"))).limit(MAX_CHANGES).subquery()
    firsts = (func.min(rows.c[name]).label(name) for name in ("run_at", "gathering", "expires_at"))
    wakes_at = func.min(rows.c.run_at).filter(rows.c.gathering.is_(None)).label("wakes_at")
    alike = rows.c["state", *Lane._fields]
    return select(*alike, *firsts, wakes_at, func.count().label("runs")).group_by(*alike)


def _all_heads() -> Select[*tuple[Any, ...]]:
    """Steps through the index from the oldest run of one lane to that of the next, reading no backlog."""
    other, names = runs.alias("other"), (*Lane._fields, *Place._fields)

    def first(*after: ColumnElement[bool]) -> ScalarSelect[int]:
        queued = select(other.c.id).where(other.c.state == literal_column(f"'{QUEUED}'"), *after)
        return queued.order_by(*other.c[names]).limit(_ONE).scalar_subquery()

    heads = select(first().label("id")).cte("heads", recursive=True)
    same_queue = other.c.queue == runs.c.queue
    following = func.coalesce(
        first(same_queue, other.c.priority == runs.c.priority, other.c.awaits_limit > runs.c.awaits_limit),
        first(same_queue, other.c.priority > runs.c.priority),
        first(other.c.queue > runs.c.queue),
    )

    def of_the_head(value: ColumnElement[Any]) -> ScalarSelect[Any]:
        """Not a join, which a planner that takes the table for small would make by reading all of it."""
        return select(value).where(runs.c.id == heads.c.id).correlate(heads).scalar_subquery()

    heads = heads.union_all(select(of_the_head(following)).where(heads.c.id.is_not(None)))
    return select(*(of_the_head(runs.c[name]).label(name) for name in names)).where(heads.c.id.is_not(None))


def _next_head(**key: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
    in_order = select(*runs.c[*Lane._fields, *Place._fields]).where(in_lane(**key)).order_by(runs.c.run_at, runs.c.id)
    return in_order.where(runs.c.run_at < bindparam("until", None, type_=Instant)).limit(_ONE)


def _first(name: str, parameter: str, which: ColumnElement[bool], *before: ColumnElement[Any]) -> ColumnElement[Any]:
    """`before` is what its index is sorted by first."""
    column = runs.c[name]
    from_its_bookmark = select(column).where(which, column >= bindparam(parameter, None, type_=column.type))
    return from_its_bookmark.order_by(*before, column).limit(_ONE).scalar_subquery().label(parameter)


_ONE = literal_column("1", Integer)
_SNAPSHOT, _CHANGES, _ALL_HEADS = snapshot_for(runs.name), _changes(), _all_heads()
_NEXT_HEADS = for_all(_next_head, **LANE_KEY)
_FIRSTS = select(
    _first("run_at", "wakes_at", state_is(SUSPENDED) & runs.c.gathering.is_(None), runs.c.gathering),
    _first("gathering", "gathering", state_is(SUSPENDED)),
    _first("expires_at", "expires_at", MAY_EXPIRE & state_guard(QUEUED)),
    exists().where(IS_SUSPECT).label("any_suspects"),
)
