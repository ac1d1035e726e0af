"""Sync code on an async driver. SQLAlchemy runs it in a greenlet, which awaits each trip on the driver's event loop."""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sqlalchemy import Connection
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn

from taskflow.base.errors import Refused
from taskflow.base.event_loop import made_while_handling
from taskflow.base.tasks import holds_up, running_loop
from taskflow.hosting import current_host

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession

T = TypeVar("T")
TRIP_SECONDS = 10
#: It cannot be imported without greenlet, and whoever has one of its sessions has imported it.
_ASYNCIO = "sqlalchemy.ext.asyncio"


class Home(NamedTuple):
    """The event loop that a connection works on, and its thread."""

    loop: asyncio.AbstractEventLoop
    thread: int

    @classmethod
    def here(cls) -> "Home | None":
        return cls(loop, threading.get_ident()) if (loop := running_loop()) else None

    def is_in_reach(self) -> bool:
        """Not from plain code on that very loop, which would wait for itself."""
        if in_greenlet() and running_loop() is self.loop:
            return True
        return self.loop.is_running() and not holds_up(self.thread)

    def call(self, function: Callable[[], T]) -> T:
        if running_loop() is self.loop:
            return function()
        bounded = asyncio.wait_for(greenlet_spawn(function), TRIP_SECONDS)
        return Context().run(asyncio.run_coroutine_threadsafe, bounded, self.loop).result(2 * TRIP_SECONDS)


def in_greenlet() -> bool:
    """SQLAlchemy has a function for this only in its later releases."""
    greenlet = sys.modules.get("greenlet")
    return greenlet is not None and type(greenlet.getcurrent()).__name__ == "_AsyncIoGreenlet"


def off_the_loop(function: Callable[[], T], *, of: str) -> T:
    """Call what blocks. In such a greenlet, the event loop goes on meanwhile."""
    return await_only(current_host().in_a_thread(function, of=of)) if in_greenlet() else function()


def on_a_new_loop(function: Callable[[], T]) -> T:
    """For sync code that needs an async driver for a moment. The caller's thread may have a loop already."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, asyncio.wait_for(greenlet_spawn(function), TRIP_SECONDS)).result()


def passing_exception() -> type[BaseException] | None:
    """The one that is being handled. A greenlet sees none of its task's, and `async with` closes in another task."""

    async def of_the_task() -> type[BaseException] | None:
        return sys.exc_info()[0] or made_while_handling.get(asyncio.current_task())

    return sys.exc_info()[0] or (await_only(of_the_task()) if in_greenlet() else None)


def async_session_of(db: Session) -> "AsyncSession | None":
    find = getattr(sys.modules.get(_ASYNCIO), "async_session", None)
    return find(db) if find else None


def sync_session_of(given: Any) -> Any:
    """The session behind an `AsyncSession`, and anything else as it is."""
    scoped: Any = getattr(sys.modules.get(_ASYNCIO), "async_scoped_session", ())
    return getattr(given() if isinstance(given, scoped) else given, "sync_session", given)


def is_async(it: Session | Connection) -> bool:
    if isinstance(it, Connection):
        return it.dialect.is_async
    # The app may have dropped its `AsyncSession`, which is freed sooner.
    return async_session_of(it) is not None or bool(it.bind and it.bind.dialect.is_async)


def must_be_awaited(db: Session) -> bool:
    return is_async(db) and not in_greenlet()


def refuse_unless_awaited(db: Session) -> None:
    if must_be_awaited(db):
        raise Refused(
            "This belongs in the transaction of an AsyncSession, which sync code cannot use. Await `adispatch`, "
            "`adispatch_many` or `asend_signal`, or write `async with completing(session)`. For anything else, "
            "commit first, or call it through `await session.run_sync(…)`."
        )
