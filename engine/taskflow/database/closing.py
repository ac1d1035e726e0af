"""The changes that a job has dropped by closing a session or a connection without a commit or a rollback."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import ref

from sqlalchemy import Connection, inspect
from sqlalchemy.orm import InstanceState, Session

from taskflow.base.context_vars import Bound
from taskflow.base.errors import Skip
from taskflow.database.async_drivers import passing_exception
from taskflow.database.writes import has_written, rolled_back_by_close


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


def counting_the_closed() -> AbstractContextManager[None]:
    """In this block, changes stay `uncommitted` when they are dropped, as by the end of `with Session(engine)`."""
    return Bound(_closed, [])


def is_counting_the_closed() -> bool:
    return _closed.get() is not None


def closed_with_changes() -> list[Session | Connection]:
    return [each.which for each in _closed.get() or () if each.has_lost_any()]


def watch_close(begun: Session | Connection) -> None:
    """No event comes before a close, or tells it from a rollback."""
    noted = ref(begun)

    def close() -> None:
        if (it := noted()) is not None:
            try:
                _note_close(it)
            finally:
                type(it).close(it)  # type: ignore[arg-type]

    vars(begun).setdefault("close", close)


def _note_close(it: Session | Connection) -> None:
    # To close as an exception passes is the usual way to roll back.
    if (closed := _closed.get()) is None or not issubclass(passing_exception() or Skip, Skip):
        return
    if isinstance(it, Connection):
        if has_written(it):
            closed.append(_Closed(it, True, []))
    elif it.is_active:
        lost_rows = bool(it.deleted) or any(map(has_written, rolled_back_by_close(it)))
        if (objects := [*it.new, *filter(it.is_modified, it.dirty)]) or lost_rows:
            closed.append(_Closed(it, lost_rows, objects))


def forget_the_merged(db: Session, *_: Any) -> None:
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
