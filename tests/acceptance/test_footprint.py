"""What real workers take of the database's connections, and of the machine."""

import re
from pathlib import Path

import psutil
import pytest

from shared.settings import settings
from taskflow.database import engine
from tests.support import jobs, querying_jobs
from tests.support.ledger import reaches, run
from tests.support.site import configure
from tests.support.waiting import is_gone, wait_for

pytestmark = pytest.mark.long
WAITING = "Work is waiting for a database connection"


def test_idle_workers_hold_three_connections_each_and_a_full_server_costs_no_try(deployed, postgres):
    configure(LEASE_SECONDS=3, TASKFLOW_MODULES=f"{jobs.__name__},{querying_jobs.__name__}")
    name = engine().url.database
    postgres.sql(f"CREATE ROLE {name} LOGIN CONNECTION LIMIT 40 IN ROLE pg_read_all_data, pg_write_all_data")
    worker = deployed.worker(processes=2, DATABASE_URL=settings().database_url.replace("postgres@", f"{name}@"))
    wait_for(lambda: postgres.sql(f"SELECT count(*) FROM pg_stat_activity WHERE usename = '{name}'") == [(6,)])

    postgres.sql(f"ALTER ROLE {name} CONNECTION LIMIT 6")
    ids = [each.dispatch() for each in (querying_jobs.querying, querying_jobs.querying_apart)]
    assert reaches(jobs.quick.dispatch()).state == "done"
    said = "SELECT 1 FROM taskflow_leases WHERE details::text ~ 'wait for a database connection.*too many'"
    wait_for(lambda: postgres.sql(said, name) and worker.log.count(WAITING) >= 2)
    assert [run(each).state for each in ids] == ["running"] * 2

    postgres.sql(f"ALTER ROLE {name} CONNECTION LIMIT 40")
    assert [reaches(each).state for each in ids] == ["done"] * 2


def test_processes_share_one_supervisor_and_none_of_ours_outlives_the_launcher(site):
    Path("exporter.py").write_text("from signal import pause")  # as Prometheus's, it has the launcher's descriptors
    worker = site.worker("--fork-function", "exporter:pause", processes=2)
    exporter = int(wait_for(lambda: re.search(r"PID (\d+)\].*Fork process", worker.log))[1])
    first, second = (psutil.Process(int(each.split(":")[1])) for each in site.leases_of(worker))
    supervisor, family = first.parent(), psutil.Process(worker.pid).children(recursive=True)
    assert second.parent() == supervisor

    first.kill()
    wait_for(lambda: f"The worker {first.pid} was lost" in worker.log)
    site.ready(worker, 2)
    assert second.is_running()
    worker.kill()
    wait_for(lambda: all(is_gone(each.pid) for each in family if each.pid != exporter))
