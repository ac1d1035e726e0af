"""The sessions and connections that the host's code has open in this request or attempt, and what they hold."""

from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from sqlalchemy import Connection, Dialect, Engine, event, inspect
from sqlalchemy.orm import Session, SessionTransaction

from taskflow.database.async_drivers import is_async
from taskflow.database.changing import on_each_change
from taskflow.database.closing import closed_with_changes, forget_the_merged, is_counting_the_closed, watch_close
from taskflow.database.handing_back import follow_makers, handed_back, note_beginner
from taskflow.database.listening import listen_once
from taskflow.database.statements import is_a_write
from taskflow.database.writes import connections_of, has_changed_rows, has_written, is_watched, watch_writes
from taskflow.hosting import current_host

_BEGUN, _CHANGED = "taskflow.begun", "taskflow.changed"
#: The tasks and threads of one request share its scope. Each may join only what it, or its maker, has begun.
_begun_here: ContextVar[tuple[ref[Any], ...]] = ContextVar("host_transactions", default=())
#: Those that a session has used. Their writes are that session's, as in tests that roll back an outer transaction.
_of_sessions: WeakKeyDictionary[Connection, ref[Session]] = WeakKeyDictionary()
_crossing: WeakSet[Dialect] = WeakSet()


def follow_transactions(engine: Engine) -> None:
    """Find the sessions that the host makes on this engine itself, and knows nothing of."""
    if not is_watched(engine):
        watch_writes(engine)
        event.listen(engine, "begin", _note)
    if not event.contains(Session, "after_begin", _note_connection):
        event.listen(Session, "after_begin", _note_connection)
        event.listen(Session, "after_transaction_create", _note_session)
        event.listen(Session, "before_flush", forget_the_merged)


def follow_across_tasks(engine: Engine) -> None:
    """For a host whose request moves between tasks or threads. Whichever uses a session may join it, too."""
    listen_once(engine, "before_cursor_execute", _note_statement)
    _crossing.add(engine.dialect)
    if engine.dialect.is_async:
        follow_makers()


def all_sessions(*, of_other_tasks: bool = False) -> list[Session]:
    """The one that the host names, and any others that are in a transaction."""
    if (named := current_host().session()) is None and not current_host().scope():  # as for most attempts
        return []
    found = dict.fromkeys([*_begun(of_other_tasks), *handed_back()])
    others = [each for each in found if isinstance(each, Session) and each is not named]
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
    if not ((host := current_host()).scope() or host.session() is not None):  # as for most attempts
        return closed_with_changes()
    sessions = (each for each in open_sessions(of_other_tasks=of_other_tasks) if each is not besides)
    return [
        *filter(has_changes, sessions),
        *filter(has_written, bare_connections(of_other_tasks=of_other_tasks)),
        *closed_with_changes(),
    ]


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
        if is_counting_the_closed():
            watch_close(begun)
        _begun_here.set((*(each for each in _begun_here.get() if each in all_noted and each() is not begun), noted))


def _note_use(used: Session | Connection | None) -> None:
    if used is not None and used.in_transaction() and used not in _begun(of_other_tasks=False):
        _note(used)


def _note_change(changed: Session | Connection | None) -> None:
    """In a job it is kept, or the garbage collector could hide a forgotten commit."""
    _note_use(changed)
    if changed is not None and is_counting_the_closed() and (scope := current_host().scope()) is not None:
        kept = scope.setdefault(_CHANGED, set())
        if changed not in kept:
            kept -= {each for each in kept.copy() if not each.in_transaction()}
            kept.add(changed)


def _note_statement(connection: Connection, _cursor: Any, statement: str, *_: Any) -> None:
    note = _note_change if is_counting_the_closed() and is_a_write(statement) else _note_use
    note(_of_sessions[connection]() if connection in _of_sessions else connection)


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
        note_beginner(db)
    elif is_counting_the_closed() and db is current_host().session():  # it may choose its bind for each statement
        watch_close(db)


def _note_connection(db: Session, _transaction: SessionTransaction, connection: Connection) -> None:
    if is_watched(connection):
        _of_sessions[connection] = ref(db)
        _note_bound(db, connection)


def _note_bound(db: Session, bind: Engine | Connection) -> None:
    _note(db)
    if bind.dialect in _crossing:
        on_each_change(db, _note_change)
