"""What the benchmarks share: servers, fresh installations and repeated measuring."""

import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, chdir, contextmanager
from typing import Any

import psutil

from benchmarks.interrupts import exit_on_signals
from benchmarks.rows import Median
from benchmarks.rows import Row as Row
from shared.migrations import migrate
from shared.settings import Settings
from taskflow.hosting.keys import generate_key
from taskflow.worker.keeper.launching import NAME as KEEPER
from tests.support.servers import Postgres, Redis
from tests.support.site import Site, configure
from tests.support.waiting import free_port, port_answers, wait_for
from workers.loading import load

#: Variables that could point a contender at another server, or turn its telemetry on.
_FOREIGN = ("TASKFLOW_", "AWS_", "CELERY_", "DBOS_", "OTEL_", "PG", "TASKIQ_")


class Rig:
    """PostgreSQL has its default settings, so fsync and synchronous_commit are on."""

    def __init__(self, postgres: Postgres, redis: Redis, repeats: int, scale: float, only: Collection[str]) -> None:
        self.postgres, self.redis, self.repeats, self._scale, self._only = postgres, redis, repeats, scale, only
        self.database = ""
        #: What was measured last.
        self.latest: dict[str, Median] = {}

    def sized(self, count: int) -> int:
        return max(int(count * self._scale), 2)

    def sql(self, statement: str) -> Any:
        return self.postgres.sql(statement, self.database)

    @contextmanager
    def site(self, template: str = "template1", *, keep: bool = False, **variables: object) -> Iterator[Site]:
        """A new, migrated installation with default settings, which this process is part of."""
        self.database = self.postgres.new_database(template)
        self.redis.client.flushall()
        with tempfile.TemporaryDirectory(prefix="taskflow-bench-") as folder, chdir(folder):
            unset = dict.fromkeys([*Settings.variables(), *(name for name in os.environ if name.startswith(_FOREIGN))])
            ours = {"APP_ENV": "testing", "APP_KEY": _KEY, "TASKFLOW_MODULES": "benchmarks.jobs"}
            urls = {"DATABASE_URL": self.postgres.url(self.database), "REDIS_URL": self.redis.url}
            configure(**unset | ours | urls | variables)
            load()
            migrate()
            site, database = Site(), self.database
            try:
                yield site
            except Exception as error:
                for process in site.processes:
                    error.add_note(f"--- {' '.join(process.args)}\n{process.log[-2000:]}")
                raise
            finally:
                site.close()
                configure()
                if not keep:
                    self.postgres.sql(f"DROP DATABASE {database} WITH (FORCE)")

    def database_url(self, site: Site, round_trip: float = 0) -> str:
        """Of the site's database, as if it were this many seconds away."""
        url: str = self.postgres.url(self.database)
        if not round_trip:
            return url
        port = free_port()
        site.start(sys.executable, "-m", "benchmarks.delay", port, self.postgres.port, round_trip)
        wait_for(lambda: port_answers(port), what="the delaying proxy listens")
        return url.replace(f":{self.postgres.port}/", f":{port}/")

    def medians(self, **contenders: Callable[[], float]) -> dict[str, Median]:
        """Take turns, so that a slow spell of the machine falls on all alike. One that is left out gets a NaN."""
        samples: dict[str, list[float]] = {name: [] for name in contenders if name in (self._only or contenders)}
        for _ in range(self.repeats):
            for name, values in samples.items():
                values.append(contenders[name]())
        for name, values in samples.items():
            show(name, values)
        self.latest = {name: Median(samples.get(name, [math.nan])) for name in contenders}
        return dict(self.latest)


def show(name: str, samples: list[float]) -> None:
    print(f"  {name}: {', '.join(f'{value:.5g}' for value in samples)}", flush=True)


def fastest(what: str, rate_with: Callable[[Any], float], *choices: Any) -> Any:
    """Try each of a peer's settings once, so that only its best needs repeating."""
    rates = {choice: rate_with(choice) for choice in choices}
    print(f"  trying {what}: {', '.join(f'{choice} {rate:.0f}' for choice, rate in rates.items())}", flush=True)
    return max(choices, key=rates.__getitem__)


_KEY = generate_key()


@contextmanager
def rig(repeats: int = 1, scale: float = 1, only: Collection[str] = ()) -> Iterator[Rig]:
    exit_on_signals()
    with ExitStack() as stack:
        postgres = Postgres(durable=True)
        stack.callback(postgres.close)
        redis = Redis()
        stack.callback(redis.close)
        yield Rig(postgres, redis, repeats, scale, only)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def worker_child(parent_pid: int) -> psutil.Process:
    """One of the processes that run jobs."""
    return worker_processes(parent_pid)[1]


def worker_processes(parent_pid: int) -> list[psutil.Process]:
    """The supervisor, one of the processes that run jobs, and one of their keepers."""
    supervisor = psutil.Process(parent_pid).children()[0]
    by_kind = {each.name() == KEEPER: each for each in supervisor.children()}
    return [supervisor, by_kind[False], by_kind[True]]


def cpu_share(processes: list[psutil.Process], seconds: float) -> float:
    """Per cent of one core, for all together."""
    for process in processes:
        process.cpu_percent()
    time.sleep(seconds)
    return float(sum(process.cpu_percent() for process in processes))


def hardware() -> str:
    return f"{os.cpu_count()} cores ({os.uname().machine}), {psutil.virtual_memory().total / 2**30:.0f} GiB"
