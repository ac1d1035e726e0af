"""Workflows whose steps do nothing but return a number, beside DBOS."""

import sys
from collections.abc import Iterator
from functools import cache, partial

from benchmarks import jobs
from benchmarks.rig import Rig, fastest
from benchmarks.rows import Row, compare_rates
from benchmarks.tally import Tally, check_done
from taskflow.ledger.messages.publisher import publisher
from tests.support.waiting import wait_for

STEPS = 2_000
WORKFLOWS = 1_000
_DBOS = (sys.executable, "-m", "benchmarks.peers.on_dbos")


def steps(rig: Rig) -> Iterator[Row]:
    count = rig.sized(STEPS)
    rates = rig.medians(taskflow=lambda: _taskflow(rig, 1, count), dbos=lambda: dbos_rate(rig, 1, count, "call"))
    yield compare_rates(f"{count:,} steps in one workflow", rates["taskflow"], "DBOS", rates["dbos"], 3)


def workflows(rig: Rig) -> Iterator[Row]:
    total = rig.sized(WORKFLOWS)
    dbos = partial(dbos_rate, rig, total, 10)
    way = cache(lambda: fastest("DBOS's queue and direct calls, in steps", dbos, "serve", "call"))
    rates = rig.medians(taskflow=lambda: _taskflow(rig, total, 10) / 10, dbos=lambda: dbos(way()) / 10)
    yield compare_rates(f"{total:,} ten-step workflows", rates["taskflow"], "DBOS at its best", rates["dbos"], 2, 3)


def _taskflow(rig: Rig, total: int, count: int) -> float:
    """Steps a second, for `total` workflows of `count` steps."""
    with rig.site() as site:
        tally = Tally(total * count)
        jobs.steps.using().dispatch_many({"first": number * count, "count": count} for number in range(total))
        publisher().flush(30)
        site.worker(processes=2, threads=8, wait=False)
        rate = tally.rate()
        check_done(jobs.steps.name, total)
        assert rig.sql("SELECT count(*) FROM taskflow_steps") == [(total * count,)], "a step was not recorded"
        return rate


def dbos_rate(rig: Rig, total: int, count: int, command: str) -> float:
    """Two processes either `serve` a queue, or `call` half of the workflows each."""
    with rig.site(_dbos_database(rig, total if command == "serve" else 0, count)) as site:
        tally = Tally(total * count)
        for half in range(min(total, 2)):
            site.start(*_DBOS, _url(rig), command, half * count, total * count, 2 * count, count)
        rate = tally.rate()
        done = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"
        wait_for(lambda: rig.sql(done) == [(total,)], what="DBOS has recorded every workflow")
        assert rig.sql("SELECT count(*) FROM dbos.operation_outputs") == [(total * count,)], "a step was not recorded"
        return rate


@cache
def _dbos_database(rig: Rig, queued: int, count: int) -> str:
    """The name of a template database, with DBOS's tables and this many workflows in its queue."""
    with rig.site(keep=True) as site:
        filled = site.run(*_DBOS, _url(rig), "fill", 0, queued * count, count, count)
        assert filled.returncode == 0, filled.stderr
    return rig.database


def _url(rig: Rig) -> str:
    return str(rig.postgres.url(rig.database)).replace("postgres://", "postgresql://")
