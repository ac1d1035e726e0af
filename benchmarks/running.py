"""The runners beside Dramatiq's threads: a process for each attempt, and the event loop."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks import runner_jobs
from benchmarks.draining import queue_numbered
from benchmarks.rig import Rig, cpu_share, fastest, timed, worker_child
from benchmarks.rows import Row, compare_rates
from benchmarks.tally import Tally, check_done
from taskflow.ledger.tables import QUEUED, state_is
from tests.support.ledger import count_runs

ISOLATED = 2_000
#: Celery's rate does not depend on the amount.
FEWER = 300
IN_FLIGHT = 5_000
MAX_THREADS = 80


def isolated(rig: Rig) -> Iterator[Row]:
    children = fastest("Celery's concurrency", partial(_celery, rig), 2, 8, 16)
    rates = rig.medians(taskflow=partial(_taskflow, rig), celery=partial(_celery, rig, children))
    work = f"{rig.sized(ISOLATED):,} no-op jobs, each in a process of its own"
    yield compare_rates(work, rates["taskflow"], "Celery's prefork pool, one task a child", rates["celery"], 1)


def in_flight(rig: Rig) -> Iterator[Row]:
    total = rig.sized(IN_FLIGHT)
    with rig.site(TASKFLOW_MODULES=runner_jobs.__name__, WORKER_ASYNC_RUNS=total) as site:
        tally, worker = Tally(total), site.worker("--worker-shutdown-timeout", 0, threads=8)
        process = worker_child(worker.pid)
        time.sleep(3)
        idle = _connections(rig)
        queue_numbered(runner_jobs.wait, total)
        ramp = total / tally.rate()
        share, threads, size = cpu_share([process], 5), process.num_threads(), process.memory_info().rss / 1e6
        connections = _connections(rig)
        worker.terminate()
        stop = timed(partial(worker.wait, 60))
        assert count_runs(state_is(QUEUED)) == total, "a run was not handed back"
    held = f"{threads} threads, {connections} connections, {size:.0f} MB, {share:.0f}% of a core"
    work, beside = f"{total:,} sleeping async runs in one process", f"Idle: {idle} connections"
    met = threads < MAX_THREADS and connections <= idle + 1  # it takes one more at times, for alerts
    yield Row(work, held, beside, "", f"Under {MAX_THREADS} threads", met)
    yield Row("Starting them all; handing all back at a stop", f"{ramp:.1f} s; {stop:.1f} s", "", "", "", None)


def _connections(rig: Rig) -> int:
    theirs = "SELECT 1 FROM taskflow_leases WHERE starts_with(application_name, connection_name)"
    return int(rig.sql(f"SELECT count(*) FROM pg_stat_activity WHERE EXISTS ({theirs})")[0][0])


def _taskflow(rig: Rig) -> float:
    total = rig.sized(ISOLATED)
    with rig.site(TASKFLOW_MODULES=runner_jobs.__name__) as site:
        tally = Tally(total)
        queue_numbered(runner_jobs.isolated, total)
        site.worker(processes=2, threads=8, wait=False)
        rate = tally.rate()
        check_done(runner_jobs.isolated.name, total)
        return rate


def _celery(rig: Rig, children: int) -> float:
    total = rig.sized(FEWER)
    with rig.site() as site:
        from benchmarks.peers import on_celery

        tally = Tally(total)
        for number in range(total):
            on_celery.stamp.delay(number)
        quiet = ("--without-gossip", "--without-mingle", "--without-heartbeat")
        flags = ("--pool=prefork", f"--concurrency={children}", "--max-tasks-per-child=1", "--prefetch-multiplier=64")
        site.start("celery", "-A", on_celery.__name__, "worker", *flags, *quiet)
        return tally.rate()
