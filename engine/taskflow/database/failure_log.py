"""Logging for work that is tried again and again, and may fail for hours."""

import time

from redis import RedisError
from sqlalchemy.exc import SQLAlchemyError

from taskflow.database.errors import cause_of, is_contention
from taskflow.hosting.logs.background import BackgroundLog

log = BackgroundLog("taskflow.upkeep")
#: Meeting another transaction's lock is normal, unless it goes on for longer than this.
CONTENTION_SECONDS = 2


class FailureLog:
    """Logs a series of failures once when it starts, and once when it ends."""

    def __init__(self, doing: str) -> None:
        self.doing = doing
        self._since: float | None = None
        self._cause = ""
        self._logged = False

    def failed(self, error: Exception) -> None:
        self._cause = cause_of(error)
        self._since = self._since or time.monotonic()
        if not self._logged and (not is_contention(error) or self.lasting(CONTENTION_SECONDS)):
            self._logged = True
            unexpected = None if isinstance(error, SQLAlchemyError | RedisError) else error
            log.error("Cannot %s; trying on: %s", self.doing, self._cause, exc_info=unexpected)

    def succeeded(self) -> None:
        if self._logged:
            log.info("Able to %s again.", self.doing)
        self._since, self._logged = None, False

    def lasting(self, seconds: float) -> str | None:
        """What is wrong, as a phrase, if it has been wrong for this long."""
        since = self._since
        return f"cannot {self.doing}: {self._cause}" if since and time.monotonic() - since >= seconds else None
