"""Locks, silent connections and servers that refuse work: other work goes on, or an alert says why not."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import pytest
from sqlalchemy import text

from shared.migrations import migrate
from shared.settings import settings
from taskflow import clock
from taskflow.database import engine
from taskflow.monitoring.findings import current_findings
from tests.support import jobs
from tests.support.jobs import notes, release
from tests.support.ledger import all_runs, reaches, run
from tests.support.people import bearer, client, person
from tests.support.proxy import Proxy
from tests.support.servers import Postgres
from tests.support.site import configure
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long


@contextmanager
def locked(statement):
    with engine().connect() as holder:
        holder.execute(text(statement))
        yield


def alert(webhook, key, status="firing"):
    posts = (each for each in webhook if isinstance(each, dict))
    return next((each for each in posts if (each["key"], each["status"]) == (key, status)), None)


def finding(key):
    return next((each for each in current_findings() if each.key == key), None)


def test_worker_frozen_with_a_gates_lock_stops_no_other_and_is_rescued_within_20_seconds(deployed, proxy, postgres):
    configure(LEASE_SECONDS=None)
    frozen = deployed.worker(DATABASE_URL=proxy.url(settings().database_url))
    running = jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    release("ana")
    proxy.silence_at(b"UPDATE taskflow_runs SET awaits_limit")  # an admission, which has the lock by then
    limited = jobs.limited.dispatch("ana")
    wait_for(lambda: proxy.silenced)
    frozen.signal_group(signal.SIGSTOP)
    since = clock.now()
    assert postgres.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == [(1,)]

    deployed.worker()
    reaches(jobs.quick.dispatch(), "done")
    wait_for(lambda: len(notes("held")) == 2)
    assert run(running).started_at - since < timedelta(seconds=20)
    reaches(limited, "done")


@pytest.mark.parametrize("silent", ["the consumer's", "all"])
def test_work_goes_on_within_30_seconds_when_connections_go_silent(deployed, proxy, silent):
    configure(LEASE_SECONDS=None)
    deployed.worker("--queues", "other")
    deployed.worker("--queues", "default", DATABASE_URL=proxy.url(settings().database_url))
    long = jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    proxy.silence() if silent == "all" else proxy.silence_at(b"ANY (ARRAY(SELECT")
    ids = [jobs.quick.using(queue=queue).dispatch() for queue in ("default", "default")]

    for each in ids:
        assert reaches(each, "done").finished_at - run(each).created_at < timedelta(seconds=30)
    assert proxy.silenced
    release("held")
    assert (reaches(long).state, run(long).attempt) == ("done", 1)


def test_locked_row_holds_up_only_its_own_outcome_and_is_named(deployed):
    deployed.worker(threads=2)
    run_id = jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    with locked(f"SELECT 1 FROM taskflow_runs WHERE id = {run_id} FOR UPDATE"):
        release("held")
        wait_for(lambda: notes("held-left"))
        for each in jobs.quick.using().dispatch_many([{}] * 20):
            reaches(each, "done", seconds=30)
        assert f"cannot store how run {run_id} ended: " in wait_for(lambda: finding("upkeep")).cause
    assert (reaches(run_id).state, run(run_id).attempt) == ("done", 1)
    wait_for(lambda: not finding("upkeep"))


def test_address_that_leads_to_a_standby_gives_503_and_then_recovers(site):
    primary = Postgres()
    with ExitStack() as stack:
        stack.callback(primary.close)
        configure(DATABASE_URL=primary.url(primary.new_database()))
        migrate()
        ana = bearer(person())
        standby = Postgres(standby_of=primary)
        stack.callback(standby.close)
        proxy = Proxy(primary.port)
        stack.callback(proxy.close)
        address = proxy.url(settings().database_url)
        api = site.web("--workers", 1, DATABASE_URL=address)
        worker = site.worker(DATABASE_URL=address)
        assert api.post("/api/v1/exports", headers=ana).status_code == 202

        proxy.target = standby.port
        proxy.cut()
        assert [api.post("/api/v1/exports", headers=ana).status_code, api.get("/readyz").status_code] == [503, 503]
        wait_for(lambda: "read-only" in worker.log or "Cannot claim" in worker.log)
        proxy.target = primary.port

        assert [api.post("/api/v1/exports", headers=ana).status_code, api.get("/readyz").status_code] == [202, 200]
        reaches(all_runs()[-1].id, "done")


def test_upkeep_keeps_its_connections_when_jobs_take_all_the_others(deployed, postgres):
    configure(LEASE_SECONDS=2)
    name = engine().url.database
    postgres.sql(f"CREATE ROLE {name} LOGIN CONNECTION LIMIT 12 IN ROLE pg_read_all_data, pg_write_all_data")
    deployed.worker("--queues", "other")
    ids = [jobs.greedy.dispatch(), jobs.held.dispatch()]
    deployed.worker("--queues", "default", DATABASE_URL=settings().database_url.replace("postgres@", f"{name}@"))
    wait_for(lambda: notes("greedy"))

    reaches(jobs.quick.using(delay=6).dispatch(), "done")
    release("greedy")
    release("held")
    assert [(reaches(each).state, run(each).attempt) for each in ids] == [("done", 1)] * 2


@pytest.fixture
def small_disk(postgres):
    """A folder on a disk of 40 MB."""
    folder = postgres.folder / engine().url.database
    folder.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "none", folder], capture_output=True)
    if mounted.returncode:
        pytest.skip("mounting a small disk takes root")
    shutil.chown(folder, "postgres")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_full_disk_raises_an_alert_with_the_servers_words(webhook, small_disk, postgres, site, kind):
    configure(LEASE_SECONDS=2, HEARTBEAT_URL=None)
    if kind == "postgres":
        name = engine().url.database
        configure()
        postgres.sql(f"CREATE TABLESPACE {name} LOCATION '{small_disk}'")
        postgres.sql(f"ALTER DATABASE {name} SET TABLESPACE {name}")
    else:
        configure(DATABASE_URL=f"sqlite:///{small_disk}/taskflow.db")
        migrate()
    site.beat()
    site.worker()
    with suppress(OSError):
        (small_disk / "ballast").write_bytes(bytes(50_000_000))

    words = "No space left on device" if kind == "postgres" else "disk is full"
    assert words in wait_for(lambda: alert(webhook, "database"))["cause"]
    doctor = site.run("taskflow", "doctor")
    assert (doctor.returncode, words in doctor.stdout) == (1, True), doctor.stdout
    (small_disk / "ballast").unlink()
    wait_for(lambda: alert(webhook, "database", "recovered"))
    reaches(jobs.quick.dispatch(), "done")


@pytest.mark.parametrize(
    ("command", "words"),
    [("CONFIG SET maxmemory 1", "maxmemory"), ("CONFIG SET min-replicas-to-write 1", "Not enough good replicas")],
)
def test_redis_that_refuses_writes_raises_an_alert_and_stops_no_work(webhook, deployed, redis, command, words):
    configure(LEASE_SECONDS=2)
    deployed.worker()
    redis.client.execute_command(*command.split())
    reaches(jobs.quick.dispatch(), "done")
    assert words in wait_for(lambda: alert(webhook, "redis"))["cause"]
    assert words in deployed.run("taskflow", "doctor").stdout


def test_only_worker_that_is_killed_in_mid_job_is_reported(webhook, site):
    configure(LEASE_SECONDS=2, HEARTBEAT_URL=None)
    site.beat()
    worker = site.worker()
    run_id = jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    worker.signal_group(signal.SIGKILL)

    assert f"Run {run_id} was running on {run(run_id).worker}" in wait_for(lambda: alert(webhook, "lost"))["cause"]
    assert "was lost" in run(run_id).reason
    assert "A worker was lost" in client(person(admin=True)).get("/ops").text


@pytest.mark.parametrize("lock", ["its row", "its gate"])
def test_stall_of_any_cause_is_a_finding_and_fails_the_health_check(webhook, deployed, taskflow, lock):
    configure(LEASE_SECONDS=2)
    release("ana")
    run_id = jobs.quick.dispatch() if lock == "its row" else jobs.limited.dispatch("ana")
    gate = "SELECT pg_advisory_xact_lock(hashtextextended('gate test:limited', 0))"
    with locked("SELECT 1 FROM taskflow_runs FOR UPDATE" if lock == "its row" else gate):
        deployed.worker()
        assert f"run {run_id}" in wait_for(lambda: alert(webhook, "stalled"))["cause"]
        assert "has stalled" in taskflow("health", "worker", code=1)
        assert "free thread" not in run(run_id).reason
    reaches(run_id, "done")
    taskflow("health", "worker")


def test_beat_whose_clock_is_a_day_ahead_runs_no_slot_early_and_is_named(deployed):
    configure(TASKFLOW_MODULES="tests.support.entries")
    launch = "import time, time_machine, periodiq\nwith time_machine.travel(time.time() + 86400): periodiq.entrypoint()"
    wrong = deployed.ready(deployed.start(sys.executable, "-c", launch, "beat.main"))
    assert f"{os.uname().nodename} is 86," in wait_for(lambda: finding("clock")).cause
    wait_for(lambda: len(all_runs(schedule="tick")) >= 2)
    wrong.kill()
    deployed.beat()

    enough = len(all_runs(schedule="tick")) + 2
    wait_for(lambda: len(all_runs(schedule="tick")) >= enough)
    ticks = all_runs(schedule="tick")
    assert [each.slot for each in ticks] == [ticks[0].slot + timedelta(seconds=n) for n in range(len(ticks))]
    assert all(each.slot <= each.created_at for each in all_runs())
