import os

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks import work

broker = RedisBroker(url=os.environ["REDIS_URL"])


@dramatiq.actor(broker=broker)
def noop(number: int) -> None:
    pass


mark = dramatiq.actor(work.mark, broker=broker)
