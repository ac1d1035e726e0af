"""What one run of a drain costs the servers and the workers."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

from benchmarks import async_jobs, jobs
from benchmarks.draining import JOBS, queue_numbered
from benchmarks.rig import Rig
from benchmarks.rows import Median, Row, spreads
from benchmarks.tally import Tally, check_done

#: More than a drain has, since the processes' clocks tick only a hundred times a second.
TIMED_JOBS = 3 * JOBS


def cost_of_a_job(rig: Rig) -> Iterator[Row]:
    yield _by_the_servers_counters(rig)
    for what, job in (("plain", jobs.stamp), ("`async def`", async_jobs.stamp), ("batched", jobs.batched)):
        samples = [_microseconds(rig, job) for _ in range(rig.repeats)]
        server, workers = (Median(list(each)) for each in zip(*samples, strict=True))
        took = f"{server:.0f} µs in PostgreSQL, {workers:.0f} µs in the workers"
        yield Row(f"Processor time of one {what} run", took, "", "", "", None, spread=spreads(server, workers))


def _microseconds(rig: Rig, job: Any) -> tuple[float, float]:
    """By the processes' own clocks. From the first run's start, so that the workers' own is left out."""
    total = rig.sized(TIMED_JOBS)
    with rig.site(TASKFLOW_MODULES=async_jobs.__name__ if job.is_async else jobs.__name__) as site:
        tally = Tally(total)
        queue_numbered(job, total)
        rig.sql("CHECKPOINT")
        worker = site.worker(processes=2, threads=8, wait=False)
        postmaster = int((rig.postgres.folder / "data" / "postmaster.pid").read_text().split()[0])
        tally.times([0])
        before, began = [_seconds(each) for each in (postmaster, worker.pid)], time.time()
        timed = sum(each > began for each in tally.times())
        server, workers = _seconds(postmaster) - before[0], _seconds(worker.pid) - before[1]
        check_done(job.name, total)
    return server / timed * 1e6, workers / timed * 1e6


def _seconds(pid: int) -> float:
    """With its descendants, also those that have ended."""
    first, seconds = psutil.Process(pid), 0.0
    for each in (*first.children(recursive=True), first):
        with suppress(psutil.NoSuchProcess):  # which its parent then counts
            seconds += sum(each.cpu_times()[:4])
    return seconds


def _by_the_servers_counters(rig: Rig) -> Row:
    with rig.site() as site:
        rig.sql(f"ALTER DATABASE {rig.database} SET log_statement = 'all'")
        total = rig.sized(JOBS)
        tally = Tally(total)
        queue_numbered(jobs.stamp, total)
        log = rig.postgres.folder / "log"
        start, commands = log.stat().st_size, rig.redis.client.info("stats")["total_commands_processed"]
        wal = rig.sql("SELECT pg_current_wal_lsn()::text")[0][0]
        site.worker(processes=2, threads=8, wait=False)
        tally.times()
        written = rig.sql(f"SELECT pg_current_wal_lsn() - '{wal}'")[0][0] / total
        commands = rig.redis.client.info("stats")["total_commands_processed"] - commands
        lines = [line for line in log.read_bytes()[start:].splitlines() if b"LOG:  " in line]
    commits = sum(line.endswith(b"COMMIT") for line in lines)
    statements = sum(not line.endswith((b"BEGIN", b"COMMIT", b"ROLLBACK", b": ")) for line in lines)
    costs = f"{statements / total:.2f} statements, {commits / total:.2f} commits, {written:,.0f} bytes of WAL"
    return Row("Cost of one plain run", f"{costs}, {commands / total:.2f} Redis commands", "", "", "", None)
