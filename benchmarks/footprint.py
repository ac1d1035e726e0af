"""What worker processes take of the database's connections and of the machine, with the service's app."""

import resource
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing

import psutil
import psycopg

from benchmarks import footprint_jobs
from benchmarks.draining import queue_numbered
from benchmarks.exporting import client_of
from benchmarks.rig import Rig
from benchmarks.rows import Row
from benchmarks.tally import Tally
from shared.seeding import seed
from tests.support.servers import Postgres
from tests.support.site import Site
from tests.support.waiting import wait_for

IDLE, BUSY = 4, 20
MAX_CONNECTIONS, MAX_MEGABYTES = 3, 100
#: PostgreSQL's own default.
SERVERS_CONNECTIONS = 100
JOBS = 6_000
#: By then a worker has closed what it needed only to start.
SETTLING_SECONDS = 13
_CLIENTS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
_OF_WORKERS = f"{_CLIENTS} AND EXISTS (SELECT 1 FROM taskflow_leases WHERE application_name ^@ connection_name)"
_ENDED = "SELECT count(*) FILTER (WHERE state = 'done' AND attempt = 1), count(*) FROM taskflow_runs"


def footprint(rig: Rig) -> Iterator[Row]:
    yield from _idle(rig)
    yield from _starting(rig)
    with closing(Postgres(durable=True, max_connections=SERVERS_CONNECTIONS)) as postgres:
        yield _busy(Rig(postgres, rig.redis, 1, 1, ()), rig.sized(JOBS))


def _idle(rig: Rig) -> Iterator[Row]:
    with rig.site(TASKFLOW_MODULES=None) as site:
        worker = site.worker(processes=IDLE, threads=8)
        time.sleep(SETTLING_SECONDS)
        counts = []
        for _ in range(100):  # over two rounds of the slowest loop
            counts.append(rig.sql(_OF_WORKERS)[0][0] / IDLE)
            time.sleep(0.1)
        size = sum(each.memory_full_info().pss for each in _family(worker)) / IDLE / 1e6
    usual, work = statistics.median(counts), f"An idle worker process, of {IDLE}"
    held = f"{usual:.1f}, and at most {max(counts):.1f}"
    yield Row(f"{work}: connections, with its keeper's", held, "", "", str(MAX_CONNECTIONS), usual <= MAX_CONNECTIONS)
    work = f"{work}: proportional set size, with its share of every other process"
    yield Row(work, f"{size:.0f} MB", "", "", f"{MAX_MEGABYTES} MB", size <= MAX_MEGABYTES)


def _starting(rig: Rig) -> Iterator[Row]:
    with rig.site(TASKFLOW_MODULES=None) as site:
        seconds = rig.medians(
            one=lambda: _worker_start(site, 1), four=lambda: _worker_start(site, IDLE), command=lambda: _command(site)
        )
    took = "; ".join(f"{each:.2f} s" for each in seconds.values())
    yield Row(f"Processor time to start a worker of one process; of {IDLE}; `runs:list`", took, "", "", "", None)


def _worker_start(site: Site, processes: int) -> float:
    worker = site.worker(processes=processes, threads=8)
    seconds = sum(each.cpu_times().user + each.cpu_times().system for each in _family(worker))
    worker.terminate()
    worker.wait(60)
    return float(seconds)


def _command(site: Site) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    site.run("taskflow", "runs:list").check_returncode()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _busy(rig: Rig, total: int) -> Row:
    """The jobs have one try each, and would like a connection for each of the 160 threads."""
    with rig.site(TASKFLOW_MODULES=footprint_jobs.__name__) as site:
        seed(1, 100)
        tally, client = Tally(total), client_of(site, 1)
        site.beat()
        worker = site.worker(processes=BUSY, threads=8, wait=False)
        wait_for(lambda: len(site.leases_of(worker)) == BUSY, seconds=300, what="each holds its lease")
        with psycopg.connect(rig.postgres.url(rig.database), autocommit=True) as watcher:
            counts, statuses = [], []

            def has_ended() -> bool:
                statuses.append(client.get("/api/v1/tasks").status_code)
                counts.append(watcher.execute(_CLIENTS).fetchall()[0][0])
                return not watcher.execute(f"{_ENDED} {ours} AND finished_at IS NULL").fetchall()[0][1]

            ours = f"WHERE job = '{footprint_jobs.querying.name}'"
            queue_numbered(footprint_jobs.querying, total)
            wait_for(has_ended, seconds=600, what="every run has ended")
            done = watcher.execute(f"{_ENDED} {ours}").fetchall()[0][0]
        rate = tally.rate() if done == total else 0
    failed = total - done, sum(each != 200 for each in statuses)
    held = f"{statistics.median(counts):.0f} connections, and at most {max(counts)}; {rate:.0f} runs/s"
    result = f"{failed[0]} of {total:,} runs and {failed[1]} of {len(statuses):,} requests failed"
    work = f"{BUSY} busy worker processes, the API and a beat, with `max_connections` at {SERVERS_CONNECTIONS}"
    return Row(work, held, "", result, "None fails", not any(failed))


def _family(launcher: subprocess.Popen[bytes]) -> list[psutil.Process]:
    first = psutil.Process(launcher.pid)
    return [first, *first.children(recursive=True)]
