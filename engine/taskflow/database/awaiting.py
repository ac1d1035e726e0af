"""Awaiting the engine's sync writes: on the caller's `AsyncSession` if they belong there, and else in a thread."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn

from taskflow.base.tasks import UNQUEUED, in_a_thread
from taskflow.database.async_drivers import in_greenlet, is_async
from taskflow.database.host_work import bare_connections, has_changes, open_sessions
from taskflow.database.pools import shared_pool
from taskflow.database.transactions import open_transaction
from taskflow.database.writes import connections_of, has_written, not_asking_async_drivers, took_write_lock
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import adopted_host, per_host

T = TypeVar("T")
_POLL_SECONDS = 0.002


class _Turn(asyncio.Lock):
    holder: asyncio.Task[Any] | None = None

    def release(self) -> None:
        self.holder = None
        super().release()


#: A session does one thing at a time. Each turn lasts for as long as someone has it or waits for it.
_turns: WeakValueDictionary[Session, _Turn] = WeakValueDictionary()


async def awaited(write: Callable[[], T], db: Session | None = None, *, at_once: bool = False) -> T:
    """Call `write`, which finds its transaction as a dispatch with this `db` and `at_once` does."""
    await connect_off_the_loop()
    chosen = None if at_once else db or open_transaction()
    sessions = [chosen] if chosen else open_sessions()
    candidates: list[Session | Connection] = [] if at_once else [*sessions, *([] if chosen else bare_connections())]
    if candidates := list(filter(is_async, candidates)):
        async with _in_turn(sessions):
            if chosen or await greenlet_spawn(lambda: any(map(_is_writing, candidates))):
                return await greenlet_spawn(write)
    with not_asking_async_drivers():  # they have just answered
        if not (sessions := [each for each in sessions if not is_async(each)]):
            # Under the sync driver a thread waits for a job, which may need another thread to dispatch.
            kind = UNQUEUED if settings().queue_connection == "sync" else "dispatches"
            return await current_host().in_a_thread(write, of=kind)
        async with _in_turn(sessions):
            # It may hold a lock that all the threads of a kind are waiting for.
            return await _to_its_end(asyncio.ensure_future(current_host().in_a_thread(write, of=UNQUEUED)))


async def connect_off_the_loop() -> None:
    """The first use loads the host and the driver, and asks the app's engine where it leads."""
    if adopted_host() is None or not _is_connected():
        await in_a_thread(shared_pool, of="dispatches")
        _is_connected().append(True)


@per_host
def _is_connected() -> list[bool]:
    return []


def _is_writing(it: Session | Connection) -> bool:
    if isinstance(it, Connection):
        return has_written(it)
    return has_changes(it) or any(map(took_write_lock, connections_of(it)))


async def _to_its_end(work: asyncio.Future[T]) -> T:
    """A thread cannot be cancelled, and a caller that went on would use its session beside it."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        raise


@asynccontextmanager
async def _in_turn(sessions: list[Session]) -> AsyncIterator[None]:
    with ExitStack() as stack:
        for db in sorted(sessions, key=id):
            turn = _turns.setdefault(db, _Turn())
            await turn.acquire()
            while is_async(db) and _is_busy(db):
                turn.release()  # for which a commit may be waiting
                await asyncio.sleep(_POLL_SECONDS)
                await turn.acquire()
            turn.holder = asyncio.current_task()
            stack.callback(turn.release)
        yield


def _is_busy(db: Session) -> bool:
    """Whether the task that started this one is flushing it or ending its transaction. Nothing public tells."""
    transaction = db.get_transaction()
    return db._flushing or (transaction is not None and transaction._current_fn is not None)


@event.listens_for(Session, "before_commit")
def _let_dispatches_end(db: Session) -> None:
    """One in a task that nobody has awaited would send its statements after the COMMIT."""
    if _turns and (turn := _turns.get(db)) and in_greenlet() and turn.holder is not asyncio.current_task():
        await_only(turn.acquire())
        turn.release()
