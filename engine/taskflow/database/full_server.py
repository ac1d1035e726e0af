"""A server that has no connection to spare: telling that it is so, and who waits because of it."""

import asyncio
import math
import os
import random
import re
import time
from collections.abc import Callable
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

from sqlalchemy.util import await_only

from taskflow.base.deadlines import awake_seconds
from taskflow.database.chosen_pool import in_upkeep
from taskflow.database.errors import cause_of
from taskflow.hosting.current import is_kept, per_host
from taskflow.hosting.logs.background import BackgroundLog

log = BackgroundLog(__name__)
T = TypeVar("T")
REMEDY = "If this goes on, raise max_connections or the role's limit, or use PgBouncer."
LOG_SECONDS = 60
ABANDONED_SECONDS = 5
#: How long a request or a command waits, and how long a job does.
CALLER_SECONDS, JOB_SECONDS = 5, 600
#: A refusal costs the server a process, so none is asked for more often than about this.
RETRY_SECONDS = 1
_FULLNESS = """
SELECT max(used::float / allowed) FROM pg_roles role, pg_database db, LATERAL (
    SELECT count(*) AS of_all, count(*) FILTER (WHERE usesysid = role.oid) AS of_role,
        count(*) FILTER (WHERE datid = db.oid) AS of_db
    FROM pg_stat_activity WHERE datid IS NOT NULL AND usesysid IS NOT NULL
) counted, LATERAL (VALUES
    (of_all, current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int),
    (of_role, role.rolconnlimit), (of_db, db.datconnlimit)
) limits (used, allowed)
WHERE role.rolname = session_user AND db.datname = current_database() AND allowed > 0
"""
_MAY_COUNT = """
SELECT bool_and(has_table_privilege(each, 'SELECT'))
FROM unnest(ARRAY['pg_stat_activity', 'pg_roles', 'pg_database']) AS each
"""
# libpq gives no SQLSTATE for a connection that is refused. The last is PgBouncer's.
_REFUSALS = re.compile("too many (clients|connections)|connection slots are reserved|no more connections allowed")


class Wait:
    """For a connection. While its block lasts, `waits_for_room` knows of it."""

    _logged_at = -math.inf

    def __init__(self) -> None:
        #: Empty until the server has been found full.
        self.cause = ""
        self.since = self.excused_until = time.monotonic()
        self._noted_at = awake_seconds()
        self.context = copy_context()
        #: Set once the attempt that it is for has been interrupted.
        self.is_called_off = False
        self.bell: SimpleQueue[None] = SimpleQueue()

    def note(self, cause: str) -> None:
        self.cause, now = cause or self.cause, time.monotonic()
        self._noted_at = awake_seconds()
        if cause and now - self.since >= RETRY_SECONDS and now - Wait._logged_at >= LOG_SECONDS:
            Wait._logged_at = now
            log.warning("Work is waiting for a database connection: %s. %s", cause, REMEDY)

    def goes_on(self) -> bool:
        """An interruption can keep its thread from tidying it away."""
        return awake_seconds() - self._noted_at < ABANDONED_SECONDS

    def __enter__(self) -> "Wait":
        _waits.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _waits.discard(self)


_waits: set[Wait] = set()
os.register_at_fork(after_in_child=_waits.clear)


def waits_for_room() -> list[Wait]:
    return [each for each in _waits.copy() if each.cause and each.goes_on()]


def fullness(ask: Callable[[str], Any]) -> float:
    """How much of the tightest limit is in use: the server's, the role's or the database's. 0 if it may not know."""
    return float(ask(_FULLNESS)) if ask(_MAY_COUNT) else 0


def refusal_in(error: BaseException) -> str | None:
    """The server's words, if they say that it is full."""
    return cause_of(error) if _REFUSALS.search(str(error)) else None


def retry_seconds() -> float:
    """At random, or processes that were refused together would come back together."""
    return RETRY_SECONDS * random.uniform(0.5, 1.5)


@per_host
def before_the_app_connects() -> list[Callable[[], None]]:
    """What a worker does first. It may raise the server's refusal."""
    return []


def once_there_is_room(connect: Callable[[], T], *, is_async: bool = False, to_the_ledger: bool = True) -> T:
    """For the app's own connections, which in a worker wait as the engine's do."""
    if not is_kept() or in_upkeep():
        return connect()
    wait = Wait()
    while True:
        try:
            for first in before_the_app_connects() if to_the_ledger else ():
                await_only(asyncio.to_thread(first)) if is_async else first()
            return connect()
        except Exception as error:
            may_wait = not wait.is_called_off and time.monotonic() < wait.since + JOB_SECONDS
            if not (may_wait and (refusal := refusal_in(error))):
                raise
            wait.note(refusal)
        with wait:
            if is_async:
                await_only(asyncio.sleep(retry_seconds()))
            else:
                time.sleep(retry_seconds())
