"""Draining a backlog with two worker processes, which start after it is queued."""

import asyncio
import sys
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from benchmarks import async_jobs, jobs
from benchmarks.rig import Rig, fastest
from benchmarks.rows import Row, compare_rates
from benchmarks.tally import Tally, check_done, check_lines
from taskflow.ledger.messages.publisher import publisher
from tests.support.site import Site
from tests.support.waiting import wait_for

JOBS = 20_000
#: For the peers that are slow to fill or to drain, whose rate does not depend on the amount.
FEWER = 5_000
HISTORY = 1_000_000
BATCH_SIZE = 1000
#: The round trip to a database on another machine, in seconds.
DISTANT = 0.002


def drain(rig: Rig) -> Iterator[Row]:
    return _beside_all(rig, "stamp", f"Drain {rig.sized(JOBS):,} no-op jobs")


def drain_other_kinds(rig: Rig) -> Iterator[Row]:
    rates = rig.medians(
        taskflow=lambda: _taskflow(rig, async_jobs.stamp, TASKFLOW_MODULES=async_jobs.__name__),
        batched=lambda: _taskflow(rig, jobs.batched),
        pgqueuer=lambda: pgqueuer_rate(rig, BATCH_SIZE),
    )
    work, peer = f"Drain {rig.sized(JOBS):,} no-op jobs", f"pgqueuer with batches of {BATCH_SIZE:,}"
    yield compare_rates(f"{work} that are `async def`", rates["taskflow"], peer, rates["pgqueuer"], 0.7)
    yield compare_rates(f"{work} with `batch=1000`", rates["batched"], peer, rates["pgqueuer"], 1.2)


def drain_writing(rig: Rig) -> Iterator[Row]:
    return _beside_all(rig, "write", f"Drain {rig.sized(JOBS):,} jobs that each write a line")


def drain_distant(rig: Rig) -> Iterator[Row]:
    """Celery and Taskiq use no database, so their rates are those on loopback."""
    rates = rig.medians(
        taskflow=lambda: _taskflow(rig, round_trip=DISTANT),
        pgqueuer=lambda: pgqueuer_rate(rig, None, round_trip=DISTANT),
        pgqueuer_best=lambda: pgqueuer_rate(rig, _batch_size(rig, DISTANT), round_trip=DISTANT),
    )
    beside = partial(compare_rates, f"Drain {rig.sized(JOBS):,} no-op jobs, 2 ms from the database", rates["taskflow"])
    yield beside("pgqueuer", rates["pgqueuer"])
    yield beside("pgqueuer at its best batch size", rates["pgqueuer_best"])


def drain_with_history(rig: Rig) -> Iterator[Row]:
    with rig.site(keep=True):
        fill_history(rig)
    full = rig.database
    rates = rig.medians(taskflow=lambda: _taskflow(rig, template=full), empty=lambda: _taskflow(rig))
    work = f"The drain, beside {rig.sized(HISTORY):,} finished runs"
    yield compare_rates(work, rates["taskflow"], "An empty ledger", rates["empty"], 0.9, 1)


def fill_history(rig: Rig) -> None:
    """A day of finished runs, one in a hundred failed."""
    rig.sql(f"""
        INSERT INTO taskflow_runs (job, queue, arguments, state, reason, attempt, worker,
                          created_at, run_at, started_at, finished_at)
        SELECT 'bench:noop', 'default', repeat('x', 100), CASE WHEN n % 100 = 0 THEN 'failed' ELSE 'done' END,
               CASE WHEN n % 100 = 0 THEN 'ValueError' END, 1, 'host:1:abcdef', at, at, at, at
        FROM generate_series(1, {rig.sized(HISTORY)}) n,
             LATERAL (SELECT now() - interval '25 hours' + n * interval '1 day' / {rig.sized(HISTORY)} AS at) moment
    """)
    rig.sql("VACUUM ANALYZE")


@cache
def celery_pool(rig: Rig) -> str:
    return str(fastest("Celery's pools", partial(_celery, rig), "prefork", "threads", "solo"))


def start_celery(site: Site, pool: str) -> None:
    """Two processes that run jobs. No other prefetch multiplier was faster."""
    workers, concurrency = {"prefork": (1, 2), "threads": (2, 8), "solo": (2, 1)}[pool]
    quiet = ("--without-gossip", "--without-mingle", "--without-heartbeat")
    flags = (f"--pool={pool}", f"--concurrency={concurrency}", "--prefetch-multiplier=64", *quiet)
    for number in range(workers):
        site.start("celery", "-A", "benchmarks.peers.on_celery", "worker", f"-n{number}", *flags)


def _beside_all(rig: Rig, job: str, work: str) -> Iterator[Row]:
    rates = rig.medians(
        taskflow=lambda: _taskflow(rig, getattr(jobs, job)),
        celery=lambda: _celery(rig, celery_pool(rig), job),
        pgqueuer=lambda: pgqueuer_rate(rig, None, job),
        pgqueuer_best=lambda: pgqueuer_rate(rig, _batch_size(rig, 0), job),
        taskiq=lambda: _taskiq(rig, job),
    )
    beside = partial(compare_rates, work, rates["taskflow"])
    yield beside("Celery with its best pool", rates["celery"], 2, 4)
    yield beside("pgqueuer", rates["pgqueuer"], 1)
    yield beside("pgqueuer at its best batch size", rates["pgqueuer_best"], 0.5, 1)
    yield beside("Taskiq on Redis streams", rates["taskiq"])


def queue_numbered(job: Any, total: int) -> None:
    job.using().dispatch_many({"number": number} for number in range(total))
    publisher().flush(30)


def _taskflow(
    rig: Rig, job: Any = jobs.stamp, *, template: str = "template1", round_trip: float = 0, **variables: Any
) -> float:
    total = rig.sized(JOBS)
    with rig.site(template, **variables) as site:
        tally = Tally(total)
        queue_numbered(job, total)
        rig.sql("CHECKPOINT")
        site.worker(processes=2, threads=8, wait=False, DATABASE_URL=rig.database_url(site, round_trip))
        rate = _rate(tally, job.fn.__name__, total)
        check_done(job.name, total)
        return rate


def _celery(rig: Rig, pool: str, job: str = "stamp") -> float:
    total = rig.sized(FEWER)
    with rig.site() as site:
        from benchmarks.peers import on_celery

        tally = Tally(total)
        with on_celery.app.producer_or_acquire() as producer:
            for number in range(total):
                getattr(on_celery, job).apply_async((number,), producer=producer)
        start_celery(site, pool)
        return _rate(tally, job, total)


@cache
def _batch_size(rig: Rig, round_trip: float) -> int:
    return int(
        fastest("pgqueuer's batch sizes", partial(pgqueuer_rate, rig, round_trip=round_trip), 100, 300, BATCH_SIZE)
    )


def pgqueuer_rate(rig: Rig, batch_size: int | None, job: str = "stamp", *, round_trip: float = 0) -> float:
    total = rig.sized(FEWER if round_trip and not batch_size else JOBS)
    with rig.site() as site:
        from benchmarks.peers import on_pgqueuer

        tally = Tally(total)
        asyncio.run(on_pgqueuer.fill(rig.database_url(site), job, total))
        rig.sql("ANALYZE pgqueuer")
        rig.sql("CHECKPOINT")
        url = rig.database_url(site, round_trip)
        for _ in range(2):
            site.start(sys.executable, "-m", on_pgqueuer.__name__, url, *([batch_size] if batch_size else []))
        rate = _rate(tally, job, total)
        wait_for(lambda: not rig.sql("SELECT count(*) FROM pgqueuer")[0][0], what="pgqueuer has recorded every job")
        return rate


def _taskiq(rig: Rig, job: str) -> float:
    total = rig.sized(2 * FEWER)
    with rig.site() as site:
        from benchmarks.peers import on_taskiq

        tally = Tally(total)
        asyncio.run(on_taskiq.fill(job, total))
        site.start("taskiq", "worker", f"{on_taskiq.__name__}:broker", "--workers=2", "--log-level=WARNING")
        return _rate(tally, job, total)


def _rate(tally: Tally, job: str, total: int) -> float:
    rate = tally.rate()
    if job == "write":
        check_lines(total)
    return rate
