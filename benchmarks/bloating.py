"""A bad day: an old snapshot keeps every old version of a row, or a million runs wait for a later time."""

import time
from collections.abc import Iterator
from functools import partial

import psycopg

from benchmarks import jobs
from benchmarks.crowding import DATABASE_DRIVER, copy_the_run
from benchmarks.rig import Rig, show
from benchmarks.rows import Median, Row, compare_rates
from benchmarks.tally import Tally
from taskflow import Job
from taskflow.ledger.bookmarks import DEAD_ROWS_A_SECOND, MAX_REST_SECONDS
from tests.support.site import Process, Site
from tests.support.waiting import wait_for

RUNS, CHURN, KEYS, DELAYED = 20_000, 300_000, 1_000, 1_000_000
IDLE_SECONDS = 20
#: A server's counters are up to a second old, and a new worker looks twice at what it holds.
SETTLING_SECONDS = 12


def old_snapshot(rig: Rig) -> Iterator[Row]:
    """Each job is drained three times, then as often as makes the churn, and then three times more."""
    for job, what, target in (
        (jobs.stamp, "Plain runs", 0.8),
        (jobs.keyed, "Runs under a concurrency key", 0.7),
        (jobs.batched, "Runs in batches, from one line", 0.7),
    ):
        with rig.site(**DATABASE_DRIVER) as site:
            (idle_before, before), (idle_after, after) = _before_and_after(rig, site, job)
        work = f"after {rig.sized(CHURN):,} runs under an old snapshot"
        yield compare_rates(f"{what}, {work}", after, "Before", before, target)
        yield _compare_buffers(f"Buffers that an idle worker reads, {work} of those", idle_after, idle_before, 5)


def delayed_runs(rig: Rig) -> Iterator[Row]:
    def idle(delayed: int) -> float:
        with rig.site() as site:
            jobs.stamp.using(delay=86400).dispatch(0)
            copy_the_run(rig, delayed)
            return _idle_reading(rig, site)[0]

    total = rig.sized(DELAYED)
    yield _compare_buffers(
        f"Buffers that an idle worker reads beside {total:,} delayed runs", idle(total), idle(1), 1.5
    )


def _before_and_after(rig: Rig, site: Site, job: Job[...]) -> list[tuple[float, Median]]:
    """An idle worker's buffers in a second, and the rate of a drain."""
    total, churns = rig.sized(RUNS), -(-CHURN // RUNS)
    tally, numbers = Tally(total * (2 * rig.repeats + churns)), iter(range(0, 2**31, total))

    def drain() -> float:
        these = range(first := next(numbers), first + total)
        keys = (({"key": each % rig.sized(KEYS)} if job is jobs.keyed else {}) for each in these)
        job.using().dispatch_many({"number": each, **key} for each, key in zip(these, keys, strict=True))
        times = tally.times(these)
        return (total - 1) / (max(times) - min(times))

    def measured(name: str) -> Median:
        show(f"{job.name}, {name}", rates := [drain() for _ in range(rig.repeats)])
        return Median(rates)

    idle_before = _idle_reading(rig, site)[0]
    worker = site.worker(processes=2, threads=8)
    before = measured("before")
    with psycopg.connect(rig.postgres.url(rig.database)) as holder:
        holder.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        holder.execute("SELECT count(*) FROM taskflow_leases")
        show(f"{job.name}, meanwhile", [drain() for _ in range(churns)])
        after = measured("after")
        _stop(worker)
        assert rig.sql("SELECT count(*) FROM taskflow_runs WHERE state <> 'done'") == [(0,)], "a run has not ended"
        idle, starting = _idle_reading(rig, site)
        [(dead_rows,)] = rig.sql("SELECT pg_stat_get_dead_tuples('taskflow_runs'::regclass)")
        assert dead_rows >= total * churns, "the snapshot has not held back vacuum"
    # A new worker makes each scan from an index's head that an old one repeats only after a long rest.
    return [(idle_before, before), (idle + starting / min(dead_rows / DEAD_ROWS_A_SECOND, MAX_REST_SECONDS), after)]


def _idle_reading(rig: Rig, site: Site) -> tuple[float, float]:
    """The buffers of the engine's tables that one new process reads in a second, and all that it reads as it starts."""
    vacuuming = partial(str.format, "ALTER TABLE taskflow_runs SET (autovacuum_enabled = {})")
    rig.sql(vacuuming("false"))  # which would be counted too
    wait_for(lambda: _is_still(rig), what="the server's counters have settled")
    counts, worker = [_buffers(rig)], site.worker(processes=1, threads=8)
    for seconds in (SETTLING_SECONDS, IDLE_SECONDS):
        time.sleep(seconds)
        counts.append(_buffers(rig))
    _stop(worker)
    rig.sql(vacuuming("true"))
    print(f"  buffers as a worker starts: {counts[1] - counts[0]:,}; then {counts[2] - counts[1]:,}", flush=True)
    return (counts[2] - counts[1]) / IDLE_SECONDS, counts[1] - counts[0]


def _stop(worker: Process) -> None:
    worker.terminate()
    worker.wait(60)


def _is_still(rig: Rig) -> bool:
    before = _buffers(rig)
    time.sleep(1.5)
    return _buffers(rig) == before


def _buffers(rig: Rig) -> int:
    each = "heap_blks_hit + heap_blks_read + coalesce(idx_blks_hit + idx_blks_read, 0)"
    return int(rig.sql(f"SELECT sum({each}) FROM pg_statio_user_tables")[0][0])


def _compare_buffers(work: str, ours: float, usual: float, target: float) -> Row:
    figures = f"{ours:,.0f}/s", f"Otherwise: {usual:,.0f}/s", f"{ours / usual:.1f}×", f"{target:g}×"
    return Row(work, *figures, ours <= target * usual)
