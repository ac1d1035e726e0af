"""A worker's use of Redis, which it does without whenever Redis fails."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from taskflow.database.pools import UpkeepPool
from taskflow.database.service_loop import DEADLINE_SECONDS
from taskflow.hosting import settings
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.ledger.messages.redis_queues import Message, Place, redis_queues

log = BackgroundLog(__name__)
REST_SECONDS = 3


class RedisLink:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._configured = settings().queue_connection == "redis"
        self._failed_at: float | None = None

    @property
    def works(self) -> bool:
        """If not, the ledger is polled."""
        return self._configured and self._failed_at is None

    def take(self, wanted: Mapping[str, int], most: int, lowest: Mapping[str, int]) -> dict[str, list[int]] | None:
        """None if Redis cannot be asked."""
        try:
            return redis_queues().take(wanted, most, lowest) if self.works else None
        except Exception as error:
            self._failed(error)
            return None

    def publish(self, messages: Sequence[Message], *, notify: bool, first_in_line: bool = False) -> dict[str, int]:
        """Returns how many of the messages Redis did not have, for each queue."""
        if not (messages and self.works):
            return {}
        try:
            queues = {message.queue for message in messages} if notify else ()
            return redis_queues().publish(messages, notify=queues, first_in_line=first_in_line)
        except Exception as error:
            self._failed(error)
            return {}

    def places_at(self, ranks: Mapping[str, int]) -> dict[str, Place]:
        try:
            return redis_queues().places_at(ranks) if ranks and self.works else {}
        except Exception as error:
            self._failed(error)
            return {}

    def try_again(self) -> None:
        """Return to Redis if it has had a rest and works again."""
        if self._failed_at is None or self._clock() - self._failed_at < REST_SECONDS:
            return
        try:
            redis_queues().probe()
        except Exception as error:
            self._failed(error)
        else:
            self._failed_at = None
            log.info("Redis is back.")

    def listen(self, on_notice: Callable[[str], None]) -> None:
        """Call `on_notice`, from another thread, whenever someone publishes."""

        def relay(pool: UpkeepPool) -> None:
            while True:
                with pool.in_use(), suppress(Exception):  # meanwhile the sweeps find the work
                    for name in redis_queues().listen():
                        on_notice(name)
                time.sleep(1)

        if self._configured:
            pool = UpkeepPool(DEADLINE_SECONDS)  # for the ledger's name, which the keys in Redis begin with
            threading.Thread(target=relay, args=(pool,), name="listener", daemon=True).start()

    def _failed(self, error: Exception) -> None:
        if self._failed_at is None:
            log.warning("Redis cannot be used, so this worker polls the ledger: %s", error)
        self._failed_at = self._clock()
