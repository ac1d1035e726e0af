"""What many keys, many queues or a limited backlog cost, beside plain runs. The workers are up before the runs come."""

import time
from collections.abc import Callable, Iterator
from functools import cache

from benchmarks import jobs
from benchmarks.draining import DISTANT
from benchmarks.rig import Rig, show
from benchmarks.rows import Median, Row, compare_rates
from benchmarks.tally import PATIENCE, Tally, check_done
from taskflow.database import transaction
from taskflow.ledger.tables import runs
from tests.support.ledger import count_runs
from tests.support.waiting import wait_for

RUNS = 5_000
KEYS = 1_000
LIMITED = 200_000
QUEUES = 2_000
#: A run is sent to another queue this often, in seconds, and at most this many times.
PROBE_EVERY, PROBES = 0.1, 6_000

DATABASE_DRIVER = {"QUEUE_CONNECTION": "database", "REDIS_URL": None}
_OVERLAPS = """
    SELECT count(*) FROM (
        SELECT started_at < lag(finished_at) OVER (PARTITION BY gate ORDER BY started_at) AS early
        FROM taskflow_runs WHERE gate IS NOT NULL
    ) each WHERE early
"""


def concurrency_keys(rig: Rig) -> Iterator[Row]:
    total, keys = rig.sized(RUNS), rig.sized(KEYS)
    waits: list[float] = []

    def keyed() -> float:
        arguments = ({"number": number, "key": number % keys} for number in range(total))
        rate, wait = _probed(rig, jobs.keyed.name, lambda: jobs.keyed.using().dispatch_many(arguments))
        waits.append(wait * 1000)
        return rate

    rates = rig.medians(taskflow=keyed, plain=lambda: _probed(rig, jobs.stamp.name, lambda: _dispatch(range(total)))[0])
    work = f"{total:,} runs over {keys:,} concurrency keys, 2 ms from the database"
    yield compare_rates(work, rates["taskflow"], "Plain runs", rates["plain"], 0.5, 1)
    if waits:
        show("another queue's longest wait, in ms", waits)
        ms = Median(waits)
        yield Row("Meanwhile, another queue's longest wait", f"{ms:.0f} ms", "", "", "100 ms", ms < 100, "", ms.spread)


def behind_a_rate_limit(rig: Rig) -> Iterator[Row]:
    total = rig.sized(2 * RUNS)

    def rate(template: str) -> float:
        with rig.site(template, **DATABASE_DRIVER) as site:
            rig.sql("CHECKPOINT")
            tally, began = Tally(total), time.monotonic()
            site.worker(processes=2, threads=8)
            _dispatch(range(total))
            measured = tally.rate()  # from the first start, since where in its poll a worker is would be noise
            check_done(jobs.stamp.name, total)
            if count_runs(limited := runs.c.job == jobs.limited.name):
                started = wait_for(lambda: count_runs(limited, runs.c.attempt > 0), what="the limited runs move too")
                assert started <= (time.monotonic() - began + 1) * jobs.LIMITED_PER_SECOND, "the rate was exceeded"
            return measured

    rates = rig.medians(taskflow=lambda: rate(_limited_backlog(rig)), plain=lambda: rate("template1"))
    work = f"Plain runs behind {rig.sized(LIMITED):,} rate-limited ones, `database` driver"
    yield compare_rates(work, rates["taskflow"], "No backlog", rates["plain"], 0.8, 1)


def many_queues(rig: Rig) -> Iterator[Row]:
    total = rig.sized(3 * QUEUES)

    def rate(queues: int) -> float:
        with rig.site() as site:
            tally = Tally(total)
            site.worker(processes=2, threads=8)
            with transaction():
                for queue in range(queues):
                    _dispatch(range(queue, total, queues), queue=f"queue-{queue}")
            measured = _rate_since(time.time(), tally.times())
            check_done(jobs.stamp.name, total)
            assert rig.sql("SELECT count(DISTINCT queue) FROM taskflow_runs") == [(queues,)]
            return measured

    rates = rig.medians(taskflow=lambda: rate(rig.sized(QUEUES)), plain=lambda: rate(1))
    work = f"{total:,} runs spread over {rig.sized(QUEUES):,} queues"
    yield compare_rates(work, rates["taskflow"], "One queue", rates["plain"], 0.25, 0.5)


def _dispatch(numbers: range, queue: str = "default") -> None:
    jobs.stamp.using(queue=queue).dispatch_many({"number": number} for number in numbers)


def _rate_since(committed: float, starts: list[float]) -> float:
    """From the commit, so that whatever a worker does before the first start counts too."""
    return len(starts) / (max(starts) - min(committed, *starts))


def _probed(rig: Rig, job: str, dispatch: Callable[[], object]) -> tuple[float, float]:
    """The runs' rate, and the longest time from dispatch to start of those sent to another queue meanwhile."""
    total = rig.sized(RUNS)
    with rig.site() as site:
        tally = Tally(total + PROBES)
        site.worker(processes=2, threads=8, DATABASE_URL=rig.database_url(site, DISTANT))
        jobs.probe.dispatch(total)  # the workers have met that queue, and made their connections
        tally.times([total])
        dispatch()
        committed = moved = time.time()
        sent: dict[int, float] = {}
        awaited = 0
        for number in range(total + 1, total + PROBES):
            sent[number] = time.time()
            jobs.probe.dispatch(number)
            time.sleep(PROBE_EVERY)
            while awaited < total and tally.has_run(awaited):
                awaited, moved = awaited + 1, time.time()
            if awaited == total:
                break
            assert time.time() - moved < PATIENCE, f"job {awaited} has not run"
        rate = _rate_since(committed, tally.times(range(total)))
        wait = max(started - at for started, at in zip(tally.times(list(sent)), sent.values(), strict=True))
        check_done(job, total)
        assert rig.sql(_OVERLAPS) == [(0,)], "two runs of one key overlapped"
        return rate, wait


@cache
def _limited_backlog(rig: Rig) -> str:
    """The name of a template database."""
    with rig.site(keep=True, **DATABASE_DRIVER):
        jobs.limited.dispatch(0)
        copy_the_run(rig, rig.sized(LIMITED))
    return rig.database


def copy_the_run(rig: Rig, total: int) -> None:
    """Which is far quicker than to dispatch each."""
    columns = ", ".join(each.name for each in runs.c if each.name != "id")
    rig.sql(f"INSERT INTO taskflow_runs ({columns}) SELECT {columns} FROM taskflow_runs, generate_series(2, {total})")
    rig.sql("VACUUM ANALYZE")
