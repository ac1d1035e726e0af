"""The sessions and connections that the host's code has open in this request or attempt, and what they hold."""

import sys
from collections.abc import Awaitable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

from sqlalchemy import Connection, Dialect, Engine, event, inspect
from sqlalchemy.orm import InstanceState, Session, SessionTransaction

from taskflow.base.context_vars import Bound
from taskflow.base.errors import Skip
from taskflow.database.async_drivers import async_session_of, is_async
from taskflow.database.changing import on_each_change
from taskflow.database.listening import listen_once
from taskflow.database.writes import (
    connections_of,
    has_changed_rows,
    has_written,
    is_watched,
    rolled_back_by_close,
    watch_writes,
)
from taskflow.hosting import current_host

_BEGUN = "taskflow.begun"
#: The tasks and threads of one request share its scope. Each may join only what it, or its maker, has begun.
_begun_here: ContextVar[tuple[ref[Any], ...]] = ContextVar("host_transactions", default=())
#: Those that a session has used. Their writes are that session's, as in tests that roll back an outer transaction.
_of_sessions: WeakKeyDictionary[Connection, ref[Session]] = WeakKeyDictionary()
_crossing: WeakSet[Dialect] = WeakSet()


class _Closed(NamedTuple):
    """A session or a connection that was closed with changes, and with neither a commit nor a rollback."""

    which: Session | Connection
    lost_rows: bool
    #: Objects keep their changes, so another transaction may still save them.
    objects: list[object]

    def has_lost_any(self) -> bool:
        states: list[InstanceState[Any]] = [inspect(each, raiseerr=True) for each in self.objects]
        return self.lost_rows or any(each.transient or each.modified for each in states)


_closed: ContextVar[list[_Closed] | None] = ContextVar("closed_with_changes", default=None)


def follow_transactions(engine: Engine) -> None:
    """Find the sessions that the host makes on this engine itself, and knows nothing of."""
    if not is_watched(engine):
        watch_writes(engine)
        event.listen(engine, "begin", _note)
    if not event.contains(Session, "after_begin", _note_connection):
        event.listen(Session, "after_begin", _note_connection)
        event.listen(Session, "after_transaction_create", _note_session)
        event.listen(Session, "before_flush", _forget_the_merged)


def follow_across_tasks(engine: Engine) -> None:
    """For a host whose request moves between tasks or threads. Whichever uses a session may join it, too."""
    listen_once(engine, "before_cursor_execute", _note_statement)
    _crossing.add(engine.dialect)


def all_sessions(*, of_other_tasks: bool = False) -> list[Session]:
    """The one that the host names, and any others that are in a transaction."""
    named = current_host().session()
    others = [each for each in _begun(of_other_tasks) if isinstance(each, Session) and each is not named]
    return others if named is None else [named, *others]


def expire_unchanged(db: Session) -> None:
    """Have its objects read the database again. Unlike `expire_all`, this keeps changes that are not flushed."""
    for each in () if is_async(db) else db.identity_map.values():  # whose objects could not load them again
        state = inspect(each)
        if names := state.unmodified_intersection(state.mapper.attrs.keys()):
            db.expire(each, names)


def open_sessions(*, of_other_tasks: bool = False) -> list[Session]:
    """Those that are in a transaction."""
    return [each for each in all_sessions(of_other_tasks=of_other_tasks) if each.in_transaction()]


def bare_connections(*, of_other_tasks: bool = False) -> list[Connection]:
    """Those that no session uses, as from `engine.begin()`."""
    return [each for each in _begun(of_other_tasks) if isinstance(each, Connection) and each not in _of_sessions]


def has_changes(db: Session) -> bool:
    """Whether it holds anything that only its commit would keep. It is not flushed."""
    if not is_active(db):
        return False
    connections = connections_of(db)
    if any(map(has_changed_rows, connections)):  # first, since a loop may dispatch once for each of many new objects
        return True
    return bool(db.new or db.deleted or any(map(db.is_modified, db.dirty)) or any(map(has_written, connections)))


def is_active(db: Session) -> bool:
    """Not after a flush has failed, nor while its `after_commit` listeners are called."""
    transaction = db.get_nested_transaction() or db.get_transaction()
    return transaction is None or transaction.is_active


def uncommitted(*, besides: Session | None = None, of_other_tasks: bool = False) -> list[Session | Connection]:
    """All that would lose changes if the request or attempt ended now."""
    sessions = (each for each in open_sessions(of_other_tasks=of_other_tasks) if each is not besides)
    return [
        *filter(has_changes, sessions),
        *filter(has_written, bare_connections(of_other_tasks=of_other_tasks)),
        *(each.which for each in _closed.get() or () if each.has_lost_any()),
    ]


def counting_the_closed() -> AbstractContextManager[None]:
    """In this block, changes stay `uncommitted` when they are dropped, as by the end of `with Session(engine)`."""
    return Bound(_closed, [])


def _watch_close(begun: Session | Connection) -> None:
    """No event comes before a close, or tells it from a rollback."""
    noted = ref(begun)

    def close() -> None:
        if (it := noted()) is not None:
            try:
                _note_close(it)
            finally:
                type(it).close(it)  # type: ignore[arg-type]

    vars(begun).setdefault("close", close)
    if isinstance(begun, Session) and (outer := async_session_of(begun)):
        vars(outer).setdefault("close", partial(_close_async, ref(outer)))


def _close_async(noted: ref[Any]) -> Awaitable[None]:
    """The sync session is closed in a greenlet, and by `async with` in another task. Neither sees the exception."""
    outer: Any = noted()
    is_passing = _is_failing()

    async def close() -> None:
        with Bound(_closed, None if is_passing else _closed.get()):
            await type(outer).close(outer)

    return close()


def _is_failing() -> bool:
    return not isinstance(sys.exc_info()[1], Skip | None)


def _note_close(it: Session | Connection) -> None:
    # To close as an exception passes is the usual way to roll back.
    if (closed := _closed.get()) is None or _is_failing():
        return
    if isinstance(it, Connection):
        if has_written(it):
            closed.append(_Closed(it, True, []))
    elif is_active(it):
        lost_rows = bool(it.deleted) or any(map(has_written, rolled_back_by_close(it)))
        if (objects := [*it.new, *filter(it.is_modified, it.dirty)]) or lost_rows:
            closed.append(_Closed(it, lost_rows, objects))


def _forget_the_merged(db: Session, *_: Any) -> None:
    """`merge` saves a copy, and the object itself still seems changed."""
    if closed := [each for each in _closed.get() or () if each.objects]:
        copies = {row: each for each in (*db.new, *db.dirty) if (row := _row_of(each))}
        for each in closed:
            each.objects[:] = [it for it in each.objects if not _is_copied(it, copies.get(_row_of(it)))]


def _row_of(it: object) -> tuple[Any, ...]:
    """Empty while it has no primary key."""
    state: InstanceState[Any] = inspect(it, raiseerr=True)
    mapper = state.mapper
    key = state.identity or [state.dict.get(mapper.get_property_by_column(each).key) for each in mapper.primary_key]
    return () if any(each is None for each in key) else (mapper, *key)


def _is_copied(it: object, copy: object) -> bool:
    state: InstanceState[Any] = inspect(it, raiseerr=True)
    changed = (name for name in state.committed_state if name in state.mapper.column_attrs)
    return copy is not None and all(vars(copy).get(name) is state.dict.get(name) for name in changed)


def _begun(of_other_tasks: bool) -> list[Session | Connection]:
    if not (begun := (current_host().scope() or {}).get(_BEGUN)):
        return []
    found = (each() for each in (begun.copy() if of_other_tasks else _begun_here.get()) if each in begun)
    return [each for each in found if each is not None and each.in_transaction()]


def _note(begun: Session | Connection) -> None:
    if (scope := current_host().scope()) is not None:
        # Weakly, since a session that the app has dropped gives its connection back only when it is freed.
        noted, all_noted = ref(begun), scope.setdefault(_BEGUN, set())
        all_noted -= {each for each in all_noted.copy() if not _is_open(each)}
        all_noted.add(noted)
        if _closed.get() is not None:
            _watch_close(begun)
        _begun_here.set((*(each for each in _begun_here.get() if each in all_noted and each() is not begun), noted))


def _note_use(used: Session | Connection | None) -> None:
    if used is not None and used.in_transaction() and used not in _begun(of_other_tasks=False):
        _note(used)


def _note_statement(connection: Connection, *_: Any) -> None:
    _note_use(_of_sessions[connection]() if connection in _of_sessions else connection)


def _is_open(noted: ref[Session | Connection]) -> bool:
    """A connection is noted just before its transaction begins."""
    begun = noted()
    return not begun.closed if isinstance(begun, Connection) else begun is not None and begun.in_transaction()


def _note_session(db: Session, transaction: SessionTransaction) -> None:
    """It takes no connection until it is flushed."""
    if transaction.parent is not None:
        return
    binds = getattr(db, "binds", None) or getattr(db, "_Session__binds", {})  # which is public from SQLAlchemy 2.1 on
    if watched := [each for each in (db.bind, *binds.values()) if each and is_watched(each)]:
        _note_bound(db, watched[0])
    elif _closed.get() is not None and db is current_host().session():  # it may choose its bind for each statement
        _watch_close(db)


def _note_connection(db: Session, _transaction: SessionTransaction, connection: Connection) -> None:
    if is_watched(connection):
        _of_sessions[connection] = ref(db)
        _note_bound(db, connection)


def _note_bound(db: Session, bind: Engine | Connection) -> None:
    _note(db)
    if bind.dialect in _crossing:
        on_each_change(db, _note_use)
