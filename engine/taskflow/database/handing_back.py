"""The sessions that a task has made and has had another write to, as `asyncio.wait_for` and `gather` do."""

import asyncio
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any
from weakref import ref

from sqlalchemy.orm import Session

from taskflow.base.tasks import running_loop
from taskflow.hosting import current_host
from taskflow.hosting.current import adopted_host

_MADE, _MAKER, _BEGINNER = "taskflow.made", "taskflow.maker", "taskflow.beginner"
#: A job's tasks share its scope, and a request may start with the last one's variables. So a session must be in both.
_made_here: ContextVar[tuple[ref[Session], ...]] = ContextVar("made_sessions", default=())


@cache
def follow_makers() -> None:
    """A session's first event comes only with its transaction, and so in the other task."""
    from sqlalchemy.ext.asyncio import AsyncSession

    make = AsyncSession.__init__

    @wraps(make)
    def noting(self: AsyncSession, *args: Any, **options: Any) -> None:
        make(self, *args, **options)
        if (host := adopted_host()) and (scope := host.scope()) is not None:
            _note_task(self.sync_session, _MAKER)
            noted, made = ref(self.sync_session), scope.setdefault(_MADE, set())
            made -= {each for each in made.copy() if each() is None}
            made.add(noted)
            _made_here.set((*(each for each in _made_here.get() if each in made), noted))

    AsyncSession.__init__ = noting  # type: ignore[method-assign]


def note_beginner(db: Session) -> None:
    if _MAKER in vars(db):
        _note_task(db, _BEGINNER)


def handed_back() -> list[Session]:
    """Those that are in a transaction that was begun by a task that has ended, while their maker goes on."""
    if not (here := _made_here.get()):
        return []
    made = (current_host().scope() or {}).get(_MADE, ())
    begun = (db for each in here if each in made and (db := each()) and _BEGINNER in vars(db))
    return [db for db in begun if db.in_transaction() and _goes_on(db, _MAKER) and not _goes_on(db, _BEGINNER)]


def _note_task(db: Session, role: str) -> None:
    """Not in its `info`, which the app may read or replace."""
    if task := running_loop() and asyncio.current_task():
        vars(db)[role] = ref(task)


def _goes_on(db: Session, role: str) -> bool:
    task = vars(db)[role]()
    return task is not None and not task.done()
