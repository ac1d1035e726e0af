"""An async connection works only on the event loop that made it, and only in that process.

An app's engine meets several: one as the app is imported, a test's or a server's, and the one that runs jobs.
"""

import asyncio
import os
from functools import partial

from sqlalchemy import Engine, Pool, PoolProxiedConnection, QueuePool, event
from sqlalchemy.util import greenlet_spawn

from taskflow.base.tasks import running_loop

_Place = tuple[int, asyncio.AbstractEventLoop | None]
#: To free one of these would close its connections, which are the parent process's.
_inherited: list[Pool] = []


def keep_connections_to_their_loop(engine: Engine) -> None:
    """The engine's pool serves the first loop that uses it, until that is closed. Any other gets a pool like it."""
    _Pools(engine)


class _Pools:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._needs_its_loop = engine.dialect.name != "sqlite"  # aiosqlite takes any
        self._others: dict[_Place, Pool] = {}
        self._take_over()
        if isinstance(engine.pool, QueuePool) and engine.pool.checkedin():
            self._owner: _Place | None = self._here()
        event.listen(engine, "engine_disposed", lambda _: self._take_over())

    def _take_over(self) -> None:
        """No event comes before a pool tests or closes a connection, which would already be a trip on it."""
        pool, self._owner = self._engine.pool, None
        vars(pool).update(connect=partial(self._connect, pool), dispose=partial(self._dispose, pool))

    def _connect(self, pool: Pool) -> PoolProxiedConnection:
        here = self._here()
        if self._owner and self._owner != here and self._is_gone(self._owner, pool):
            self._engine.pool = pool = pool.recreate()
            self._take_over()
        if here not in self._others:
            self._owner = self._owner or here
            if self._owner != here:
                living = {place: each for place, each in self._others.copy().items() if not self._is_gone(place, each)}
                self._others = living | {here: pool.recreate()}
        pool = self._others.get(here, pool)
        return type(pool).connect(pool)

    def _dispose(self, own: Pool) -> None:
        others, self._others = self._others, {}
        for place, pool in [(self._owner or self._here(), own), *others.items()]:
            if place == self._here():
                type(pool).dispose(pool)
            elif not self._is_gone(place, pool) and (loop := place[1]):
                asyncio.run_coroutine_threadsafe(greenlet_spawn(type(pool).dispose, pool), loop)

    def _here(self) -> _Place:
        return os.getpid(), running_loop() if self._needs_its_loop else None

    def _is_gone(self, place: _Place, pool: Pool) -> bool:
        process, loop = place
        if process != os.getpid():
            _inherited.append(pool)
            return True
        return self._needs_its_loop and (loop is None or loop.is_closed())
