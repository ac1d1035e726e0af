"""Procrastinate, on its async psycopg connector."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from procrastinate import App, PsycopgConnector

from benchmarks import work


@asynccontextmanager
async def stamp_task(url: str) -> AsyncIterator[Any]:
    """It makes its tables first."""
    app = App(connector=PsycopgConnector(conninfo=url))
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        yield app.task(name="stamp")(work.stamp)
