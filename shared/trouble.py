"""Logging for work that is tried again and again, and may fail for hours."""

import logging

from redis import RedisError
from sqlalchemy.exc import DBAPIError

from shared.database import cause_of


class Trouble:
    """Logs a series of failures once when it starts, and once when it ends."""

    def __init__(self, log: logging.Logger, doing: str) -> None:
        self._log = log
        self._doing = doing
        self._lasting = False

    def failed(self, error: Exception) -> None:
        if not self._lasting:
            unexpected = not isinstance(error, DBAPIError | RedisError)
            self._log.error("Cannot %s; trying on: %s", self._doing, cause_of(error), exc_info=unexpected)
        self._lasting = True

    def succeeded(self) -> None:
        if self._lasting:
            self._log.info("Able to %s again.", self._doing)
        self._lasting = False
