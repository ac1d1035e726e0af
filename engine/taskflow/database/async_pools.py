"""An async connection works only on the event loop that made it, and only in that process.

An app's engine meets several: one as the app is imported, a test's or a server's, and the one that runs jobs.
"""

import asyncio
import os
from functools import partial

from sqlalchemy import Engine, Pool, PoolProxiedConnection, event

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
        self._others: dict[_Place, Pool] = {}
        self._take_over()
        event.listen(engine, "engine_disposed", self._disposed)

    def _take_over(self) -> None:
        """No event comes before a pool tests a connection, which would already be a trip on it."""
        pool = self._pool = self._engine.pool
        self._owner: _Place | None = None
        vars(pool)["connect"] = partial(self._connect, pool)

    def _connect(self, pool: Pool) -> PoolProxiedConnection:
        here = self._here()
        if self._owner and self._owner != here and self._is_gone(self._owner, pool):
            self._engine.pool = pool = pool.recreate()
            self._take_over()
        self._owner = self._owner or here
        if self._owner != here or here in self._others:
            if here not in self._others:
                living = {place: each for place, each in self._others.items() if not self._is_gone(place, each)}
                self._others = living | {here: pool.recreate()}
            pool = self._others[here]
        return type(pool).connect(pool)

    def _here(self) -> _Place:
        return os.getpid(), None if self._engine.dialect.name == "sqlite" else running_loop()  # aiosqlite takes any

    def _is_gone(self, place: _Place, pool: Pool) -> bool:
        process, loop = place
        if process != os.getpid():
            _inherited.append(pool)
        return process != os.getpid() or (loop is not None and loop.is_closed())

    def _disposed(self, _engine: Engine) -> None:
        if own := self._others.pop(self._here(), None):
            own.dispose()
        self._take_over()
