"""A request for a run, and its way into the ledger."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from functools import cache, partial
from itertools import groupby
from typing import Any

from sqlalchemy import (
    JSON,
    ColumnElement,
    Float,
    Row,
    Text,
    bindparam,
    cast,
    column,
    delete,
    func,
    insert,
    select,
    update,
)
from sqlalchemy.orm import Session

from taskflow.base.seams import Seam
from taskflow.database import after_commit, on_postgresql, transaction, upsert
from taskflow.database.autocommit import Statement, execute_at_hand
from taskflow.database.schema import Instant, db_now, earlier, later
from taskflow.hosting import current_host
from taskflow.hosting.under_test import OF_A_TEST
from taskflow.ledger.announcing import Queued, announce, announce_now
from taskflow.ledger.key_rotation import lock_key, other_holder, respell_debounced
from taskflow.ledger.tables import HOLDS_KEY, TAKES_NEWER_ARGUMENTS, runs, tags

#: A run to insert when another one ends, as it is stored in that one's row.
Hook = dict[str, Any]
_KEYS = ("gate", "rate_key", "keys", "order_key")
HOOK_FIELDS = ("job", "queue", "arguments", "tries", "backoff", "timeout", "priority", "hooks", *_KEYS)


@dataclass
class Request:
    """Most fields are the column of that name. `Job.request` makes one; `dataclasses.replace` adapts it.

    Nothing changes one. It is not frozen only because that would take five times as long to make.
    """

    job: str
    queue: str
    arguments: str | None
    tries: int
    backoff: list[float]
    timeout: float
    gate: str | None = None
    hooks: list[Hook] = field(default_factory=list)
    rate_key: str | None = None
    keys: str | None = None
    order_key: str | None = None
    priority: int = 0
    tags: tuple[str, ...] = ()
    #: It is due after `delay` or at `at`, whichever is later. It expires by the later of the next two.
    delay: float = 0
    at: datetime | None = None
    expires_in: float | None = None
    expires_at: datetime | None = None
    unique_key: str | None = None
    debounce_key: str | None = None
    #: How other runs may have stored the same key, and the name to lock for it while the installation's key changes.
    other_spellings: tuple[str, ...] = field(default=(), repr=False)
    key_lock: str | None = None
    max_wait: float | None = None
    message_options: str | None = None
    in_turn: bool = False
    caught_up: bool = False
    needs_entry: bool = False
    in_maintenance: bool = False
    request_id: str | None = None
    trace: str | None = None
    parent_id: int | None = None
    step_id: int | None = None
    hook_of: int | None = None
    schedule: str | None = None
    slot: datetime | None = None


def hook(request: Request, *, on: Sequence[str], queue: str | None) -> Hook:
    """Have `request` follow a run that ends in one of the states `on`.

    With no queue, or no arguments, it takes those of the run that it follows.
    """
    return {name: getattr(request, name) for name in HOOK_FIELDS} | {"on": list(on), "queue": queue}


TURN_GATE = "turn:"

#: Called with the runs' ids, once they have committed.
Recorded = Callable[[Sequence[int]], None]
#: Dramatiq's middleware sees each batch of requests before it is inserted, and may change them.
enqueue_middleware: Seam[Callable[[Sequence[Request]], tuple[Sequence[Request], Recorded | None]]] = Seam()

# These are given as offsets from the database's clock, or are no columns at all.
_TIMING: dict[str, Any] = {
    "delay": Float(),
    "at": Instant(),
    "expires_in": Float(),
    "expires_at": Instant(),
    "max_wait": Float(),
}
_NO_COLUMNS = ("tags", "other_spellings", "key_lock")
_NAMES = [*(each.name for each in fields(Request) if each.name not in (*_TIMING, *_NO_COLUMNS)), "awaits_limit"]
_NOTICE = (runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority, runs.c.created_at, runs.c.awaits_limit)
_OF_JSON = [name for name in _NAMES if isinstance(runs.c[name].type, JSON)]
_OF_A_MISFIT = ("misfits", "reason", "cause", "error")
#: What a run that is waiting takes from a newer dispatch with its debounce key.
_NEWEST = [name for name in (*_NAMES, "expires_at", "written_in", *_OF_A_MISFIT) if name not in ("job", "debounce_key")]


def _times(given: Callable[[str], ColumnElement[Any]]) -> dict[str, ColumnElement[Any]]:
    latest = db_now(given("max_wait"))
    return {
        "created_at": db_now(),
        "run_at": earlier(later(given("at"), db_now(given("delay"))), latest),
        "latest_at": latest,
        "expires_at": later(given("expires_at"), db_now(given("expires_in"))),
    }


_TIMES = _times(lambda name: bindparam(f"given_{name}", type_=_TIMING[name]))
_INSERT = insert(runs).values(_TIMES).returning(*_NOTICE)

# On PostgreSQL any number of runs travel as one JSON parameter, which is one insert and the fastest to build.
_GIVEN = (
    func.json_to_recordset(cast(bindparam("rows", type_=Text), JSON))
    .table_valued(
        *(column(f"given_{name}", kind) for name, kind in _TIMING.items()),
        *(column(name, runs.c[name].type) for name in _NAMES),
    )
    .render_derived(with_types=True)
)
_INSERT_FROM_JSON = (
    insert(runs)
    .from_select(
        [*_NAMES, *_TIMES],
        select(*(_GIVEN.c[name] for name in _NAMES), *_times(lambda name: _GIVEN.c[f"given_{name}"]).values()),
    )
    .returning(*_NOTICE)
)
_to_json = json.JSONEncoder(default=str).encode


def record(db: Session, requests: Sequence[Request], *, announced: bool = True) -> list[int]:
    """Insert runs, to be announced when `db` commits. A request whose key is held gets the holder's id."""
    ids: list[int] = []
    requests, recorded = _observed(requests)
    if recorded:
        after_commit(db, partial(recorded, ids))
    queued: list[Row[*tuple[Any, ...]]] = []
    for keyed, group in groupby(requests, key=lambda request: bool(request.unique_key or request.debounce_key)):
        alike = list(group)
        ids += [_insert_keyed(db, each, queued) for each in alike] if keyed else _insert(db, alike, queued)
    tagged = [{"tag": tag, "run_id": id} for id, each in zip(ids, requests, strict=True) for tag in each.tags]
    taken = {row.id for row in queued} if tagged else ()  # and not dropped for its `unique` key
    if tagged := [each for each in tagged if each["run_id"] in taken]:
        db.connection().execute(upsert(tags).on_conflict_do_nothing(), tagged)
    if announced:
        announce(db, queued)
    return ids


def record_alone(requests: Sequence[Request]) -> list[int]:
    """`record` in a new transaction, which may be inside the host's own. One plain run takes a single statement."""
    plain = len(requests) == 1 and not (requests[0].tags or requests[0].unique_key or requests[0].debounce_key)
    if not (plain and on_postgresql()):
        with transaction() as db:
            return record(db, requests)
    requests, recorded = _observed(requests)

    def tell(queued: Queued) -> None:
        if recorded:
            recorded([queued[0].id])
        announce_now(queued)

    # Each parameter costs, and a flag that is left out is false.
    given = {name: value for name, value in _row(requests[0]).items() if value is not None and value is not False}
    given |= {name: _to_json(given[name]) for name in _OF_JSON if name in given}
    if not given["given_delay"]:
        del given["given_delay"]
    return [execute_at_hand(_insert_of(tuple(given)), given, tell)[0].id]


@cache
def _insert_of(given: tuple[str, ...]) -> Statement:
    """With only these columns and times it is planned in half the time, which a host that prepares nothing feels."""
    values: dict[str, Any] = {
        name: cast(bindparam(name, None, type_=Text), JSON) if name in _OF_JSON else bindparam(name, None)
        for name in given
        if name in runs.c
    }
    if len(values) == len(given):
        return insert(runs).values(**values, created_at=db_now(), run_at=db_now()).returning(*_NOTICE)
    times = _times(lambda name: bindparam(f"given_{name}", 0 if name == "delay" else None, type_=_TIMING[name]))
    return insert(runs).values(values | times).returning(*_NOTICE)


def _observed(requests: Sequence[Request]) -> tuple[Sequence[Request], Recorded | None]:
    if not requests:
        return requests, None
    if current_host().under_test:
        requests = [replace(each, request_id=OF_A_TEST) for each in requests]
    return enqueue_middleware.call(requests)


def _as_json(requests: Sequence[Request]) -> dict[str, str]:
    """What is left out is NULL."""
    lean = [{name: value for name, value in _row(each).items() if value is not None} for each in requests]
    return {"rows": _to_json(lean)}


def _insert(db: Session, requests: list[Request], queued: list[Row[*tuple[Any, ...]]]) -> list[int]:
    if on_postgresql():
        inserted = db.connection().execute(_INSERT_FROM_JSON, _as_json(requests)).all()
    else:
        inserted = db.connection().execute(_INSERT, list(map(_row, requests))).all()
    queued += inserted
    # Both databases number the rows of an INSERT in the order given, but may return them in any.
    return sorted(row.id for row in inserted)


def _insert_keyed(db: Session, request: Request, queued: list[Row[*tuple[Any, ...]]]) -> int:
    if request.key_lock:
        lock_key(db, request.job, request.key_lock)
    if request.debounce_key:
        respell_debounced(db, request.job, request.debounce_key, request.other_spellings)
    elif held_by := other_holder(db, request.job, request.unique_key or "", request.other_spellings):
        return held_by
    new = upsert(runs).values(_TIMES)
    if request.debounce_key:
        newest = {name: new.excluded[name] for name in _NEWEST}
        latest = func.coalesce(runs.c.latest_at, new.excluded.latest_at)
        attempt = new.on_conflict_do_update(
            index_elements=[runs.c.job, runs.c.debounce_key],
            index_where=TAKES_NEWER_ARGUMENTS,
            set_=newest | {"run_at": earlier(new.excluded.run_at, latest), "latest_at": latest},
        )
    else:
        attempt = new.on_conflict_do_nothing(index_elements=[runs.c.job, runs.c.unique_key], index_where=HOLDS_KEY)
    holder = select(runs.c.id).where(HOLDS_KEY, runs.c.job == request.job, runs.c.unique_key == request.unique_key)
    while True:  # the holder may end between the two statements
        if inserted := db.connection().execute(attempt.returning(*_NOTICE), _row(request)).first():
            queued.append(inserted)
            if request.debounce_key:
                _follow_the_newest(db, request, inserted)
            return int(inserted.id)
        if existing := db.scalar(holder):
            return int(existing)


def _follow_the_newest(db: Session, request: Request, run: Row[*tuple[Any, ...]]) -> None:
    """A debounced run loses its earlier tags. Only now is it known how far `max_wait` has brought it forward."""
    db.connection().execute(delete(tags).where(tags.c.run_id == run.id))
    if request.expires_in is not None:
        expires_at = run.run_at + timedelta(seconds=request.expires_in - request.delay)
        db.connection().execute(update(runs).where(runs.c.id == run.id).values(expires_at=expires_at))


def _row(request: Request) -> dict[str, Any]:
    row = vars(request).copy()
    row["gate"] = request.gate or (f"{TURN_GATE}{request.schedule}" if request.in_turn else None)
    row["awaits_limit"], row["hooks"] = row["gate"] is not None, request.hooks or None
    for name in _NO_COLUMNS:
        del row[name]
    for name in _TIMING:
        row[f"given_{name}"] = row.pop(name)
    return row
