"""Awaiting the engine's sync writes: on the caller's `AsyncSession` if they belong there, and else in a thread."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn

from taskflow.base.errors import Refused
from taskflow.base.tasks import UNQUEUED, in_a_thread
from taskflow.database.async_drivers import TRIP_SECONDS, in_greenlet, is_async
from taskflow.database.host_work import bare_connections, has_changes, open_sessions
from taskflow.database.pools import current_pool
from taskflow.database.transactions import open_transaction
from taskflow.database.writes import connections_of, has_written, not_asking_async_drivers, took_write_lock
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import adopted_host, per_host

T = TypeVar("T")
_POLL_SECONDS = 0.002
_USES = ("commit", "rollback", "close", "_begin", "_connection_for_bind")
#: A session does one thing at a time. Each turn lasts for as long as someone has it or waits for it.
_turns: WeakValueDictionary[Session, asyncio.Lock] = WeakValueDictionary()


async def awaited(write: Callable[[], T], db: Session | None = None, *, at_once: bool = False) -> T:
    """Call `write`, which finds its transaction as a dispatch with this `db` and `at_once` does."""
    await _connect_off_the_loop()
    chosen = None if at_once else db or open_transaction()
    sessions = [chosen] if chosen else open_sessions()
    candidates: list[Session | Connection] = [] if at_once else [*sessions, *([] if chosen else bare_connections())]
    if candidates := list(filter(is_async, candidates)):
        async with _in_turn(sessions):
            if chosen is not None or await greenlet_spawn(lambda: any(map(_is_writing, candidates))):
                return await greenlet_spawn(write)
    with not_asking_async_drivers():  # they have just answered
        if not (sessions := [each for each in sessions if not is_async(each)]):
            # Under the sync driver a thread waits for a job, which may need another thread to dispatch.
            kind = UNQUEUED if settings().queue_connection == "sync" else "dispatches"
            return await current_host().in_a_thread(write, of=kind)
        async with _in_turn(sessions):
            # It may hold a lock that all the threads of a kind are waiting for.
            return await _to_its_end(asyncio.ensure_future(current_host().in_a_thread(write, of=UNQUEUED)))


async def _connect_off_the_loop() -> None:
    """The first use loads the host and the driver, and asks the app's engine where it leads."""
    if adopted_host() is None or not _is_connected():
        await in_a_thread(current_pool, of="dispatches")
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
            await _take(turn := _turns.setdefault(db, asyncio.Lock()), db)
            stack.callback(turn.release)
            if is_async(db):
                stack.enter_context(_holding_back_others(db, turn))
        yield


async def _take(turn: asyncio.Lock, db: Session) -> None:
    """A task that was started and not awaited may find its maker in a flush or a commit. Nothing public tells."""
    await turn.acquire()
    give_up = time.monotonic() + TRIP_SECONDS
    while is_async(db) and (
        db._flushing or ((it := db._transaction) and (it._current_fn or it._state.name == "PREPARED"))
    ):
        turn.release()  # for which that flush may be waiting
        if time.monotonic() > give_up:
            raise Refused("The AsyncSession that this belongs to is busy in another task. Give at_once=True, or wait.")
        await asyncio.sleep(_POLL_SECONDS)
        await turn.acquire()


@contextmanager
def _holding_back_others(db: Session, turn: asyncio.Lock) -> Iterator[None]:
    """Or that maker could commit between this task's statements. No event comes before all of these methods."""
    holder, transaction = asyncio.current_task(), db._transaction

    def in_turn(name: str, *args: Any, **options: Any) -> Any:
        if in_greenlet() and asyncio.current_task() is not holder:
            await_only(turn.acquire())
            turn.release()
        return getattr(type(transaction), name)(transaction, *args, **options)

    shadows = vars(transaction) if transaction else {}
    shadows.update({name: partial(in_turn, name) for name in _USES})
    try:
        yield
    finally:
        for name in _USES:
            del shadows[name]
