"""The table of faults in engine/docs/guarantees.md, on real processes."""

import signal
import sys
import time
from datetime import timedelta

import psutil
import pytest

from taskflow import clock
from taskflow.ledger.messages.publisher import publisher
from taskflow.ledger.messages.redis_queues import Message, redis_queues
from taskflow.ledger.tables import runs
from tests.support import jobs
from tests.support.jobs import notes, release
from tests.support.ledger import all_runs, attempts, count_runs, reaches, run
from tests.support.people import bearer, client, person, task
from tests.support.site import configure
from tests.support.waiting import wait_for
from workers.jobs.remind import remind

pytestmark = pytest.mark.long


def test_killed_workers_jobs_start_again_elsewhere_within_20_seconds(deployed):
    configure(LEASE_SECONDS=None)
    doomed = deployed.worker()
    ids = [jobs.held.dispatch() for _ in range(3)]
    wait_for(lambda: len(notes("held")) == 3)
    deployed.worker()
    doomed.signal_group(signal.SIGKILL)
    killed = clock.now()

    wait_for(lambda: len(notes("held")) == 6)
    assert max(run(run_id).started_at for run_id in ids) - killed < timedelta(seconds=20)
    release("held")
    assert reaches(ids[0]).state == "done"
    assert "was lost" in attempts(ids[0])[0].reason


@pytest.mark.parametrize("inside_its_transaction", [False, True])
def test_frozen_workers_late_result_changes_nothing(deployed, inside_its_transaction):
    jobs.create_effects()
    frozen = deployed.worker()
    run_id = jobs.effect.dispatch("effect", inside=inside_its_transaction)
    wait_for(lambda: notes("effect"))
    frozen.signal_group(signal.SIGSTOP)
    deployed.worker()
    wait_for(lambda: len(notes("effect")) == 2)

    release("effect-1")
    frozen.signal_group(signal.SIGCONT)
    wait_for(lambda: "result was dropped" in frozen.log)
    assert (run(run_id).state, run(run_id).attempt) == ("running", 2)
    release("effect-2")
    reaches(run_id, "done")
    assert jobs.effects() == [(run_id, 2)]
    deployed.ready(frozen)


@pytest.mark.parametrize("fault", ["flushed", "restarted empty", "restored from an old snapshot"])
def test_every_run_completes_when_redis_loses_its_data(deployed, redis, fault):
    finished = [jobs.quick.dispatch() for _ in range(5)]
    publisher().flush(10)
    if "snapshot" in fault:
        redis.client.save()
    deployed.worker(threads=1)
    reaches(finished[-1], "done")
    retrying = jobs.flaky.dispatch()
    wait_for(lambda: run(retrying).failures == 1)
    jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    queued = jobs.quick.using().dispatch_many([{}] * 500)
    delayed = jobs.quick.using(delay=2).dispatch()
    wait_for(lambda: redis_queues().size("default") >= 500)

    if fault == "flushed":
        redis.client.flushall()
    else:
        redis.stop()
        redis.start()
    release("held")

    wait_for(lambda: count_runs(runs.c.state != "done") == 0, seconds=30)
    assert sorted(map(int, notes("quick"))) == [*finished, *queued, delayed]


@pytest.mark.parametrize("fault", ["down", "unresponsive"])
def test_work_goes_on_without_redis_and_returns_to_it(deployed, redis, fault):
    api, worker, ana = deployed.web("--workers", 1), deployed.worker(), bearer(person())
    api.get("/api/v1/me", headers=ana)
    redis.stop() if fault == "down" else redis.freeze()

    replies = [api.post("/api/v1/exports", headers=ana) for _ in range(9)]
    assert {reply.status_code for reply in replies} == {202}
    assert sorted(reply.elapsed for reply in replies)[-3] < timedelta(seconds=1), "1 s is the socket's timeout"
    wait_for(lambda: api.get("/api/v1/exports/9", headers=ana).json()["status"] == "done")

    redis.start() if fault == "down" else redis.thaw()
    reaches(jobs.quick.dispatch(), "done")
    wait_for(lambda: reaches(jobs.quick.dispatch()) and "Redis is back" in worker.log)


def test_postgres_restart_longer_than_a_lease_starts_no_healthy_job_twice(deployed, postgres):
    api, ana = deployed.web("--workers", 1), bearer(person())
    deployed.worker(processes=2)
    running, finishing = jobs.held.dispatch("running"), jobs.held.dispatch("finishing")
    wait_for(lambda: notes("running") and notes("finishing"))

    postgres.stop()
    over = time.monotonic() + 6
    release("finishing")
    while time.monotonic() < over:
        refused = api.post("/api/v1/exports", headers=ana)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
        assert (api.get("/readyz").status_code, api.get("/healthz").status_code) == (503, 200)
        time.sleep(0.5)
    postgres.start()

    assert api.post("/api/v1/exports", headers=ana).status_code == 202
    reaches(jobs.quick.using(delay=5).dispatch(), "done")  # by now, sweepers judge again
    release("running")
    assert [(reaches(each).state, run(each).attempt) for each in (running, finishing)] == [("done", 1)] * 2


def test_caller_that_rolls_back_leaves_no_run_and_one_that_dies_after_commit_does(deployed):
    script = """
import os, sys
from taskflow.database import after_commit, transaction
from tests.support.jobs import quick
with transaction() as db:
    after_commit(db, lambda: os.kill(os.getpid(), 9))  # this comes before the publish
    quick.dispatch()
    assert sys.argv[1] == "commit"
"""
    assert deployed.run(sys.executable, "-c", script, "roll back").returncode == 1
    assert all_runs() == []
    assert deployed.run(sys.executable, "-c", script, "commit").returncode == -9
    assert redis_queues().size("default") == 0
    deployed.worker()
    assert reaches(all_runs()[0].id).state == "done"


def test_backlog_of_100000_is_one_message_each(deployed, redis):
    deployed.worker(threads=1)
    deployed.worker(threads=1)
    jobs.held.using().dispatch_many([{}] * 100_000)
    publisher().flush(60)
    wait_for(lambda: len(notes("held")) == 2)

    def sweeps():
        return redis.client.info("commandstats")["cmdstat_zadd"]["calls"]

    enough = sweeps() + 10
    wait_for(lambda: sweeps() > enough)
    assert redis.client.dbsize() == 1
    assert 99_998 <= redis_queues().size("default") <= 100_000


def test_100000_stale_messages_hold_up_no_new_run(deployed):
    long_ago = clock.now() - timedelta(hours=1)
    redis_queues().publish(Message(run_id, "default", long_ago) for run_id in range(1000, 101_000))
    fresh = jobs.quick.dispatch()
    deployed.worker(threads=1)
    reaches(fresh, "done", seconds=30)


def test_run_of_an_unknown_job_waits_for_a_worker_that_knows_it(either_site):
    either_site.worker(TASKFLOW_MODULES=None)
    new = jobs.quick.dispatch()
    reaches(remind.dispatch(), "done")
    assert (run(new).attempt, run(new).reason) == (0, "Waits for a worker that knows the job test:note.")
    either_site.worker()
    assert (reaches(new).state, run(new).attempt) == ("done", 1)


def test_job_blocked_in_a_system_call_times_out_and_the_worker_replaces_itself(either_site):
    worker = either_site.worker(threads=1)
    first = either_site.leases_of(worker)
    ended = reaches(jobs.blocked.dispatch())
    assert (ended.state, ended.reason) == ("failed", "The attempt timed out after 1 s.")
    assert reaches(jobs.quick.dispatch(), "done").worker not in first
    assert worker.poll() is None


def test_queue_that_no_job_declares_is_served_unless_queues_are_named(either_site):
    either_site.worker("--queues", "default")
    stray = jobs.quick.using(queue="odd-jobs").dispatch()
    reaches(jobs.quick.dispatch(), "done")
    assert run(stray).state == "queued"
    either_site.worker()
    reaches(stray, "done")
    reaches(jobs.quick.using(queue="newer").dispatch(), "done")


def test_doubled_messages_give_one_file_and_one_mail(deployed, smtp, tmp_path):
    ana = person()
    task(ana, to=ana, hours=1)
    api = client(ana)
    deployed.worker(processes=2)

    def publish_all_again():
        ledger = all_runs()
        redis_queues().publish(
            [Message(each.id, each.queue, each.run_at) for each in ledger], notify={e.queue for e in ledger}
        )
        return len(ledger) == 3 and all(each.state == "done" for each in ledger)

    api.post("/api/v1/exports")
    remind.dispatch()
    wait_for(publish_all_again)
    wait_for(lambda: redis_queues().client.dbsize() == 0)
    assert [each.attempt for each in all_runs() if each.job != "tasks:remind"] == [1, 1]
    assert (len(list(tmp_path.glob("storage/app/exports/*"))), len(smtp.mails())) == (1, 1)


def test_job_that_kills_its_worker_fails_alone(deployed):
    """Its neighbours have only two tries, and lose the first beside it."""
    configure(LEASE_SECONDS=3)
    neighbours = [jobs.neighbour.dispatch() for _ in range(3)]
    poison = jobs.poison.dispatch()
    deployed.worker(wait=False)

    wait_for(lambda: notes("mourned") and all(run(each).finished_at for each in neighbours), seconds=120)
    assert (run(poison).state, run(poison).attempt) == ("failed", 3)
    assert ["was lost" in line for line in notes("mourned")] == [True]
    assert [(run(each).state, run(each).failures) for each in neighbours] == [("done", 1)] * 3


def test_failed_jobs_leave_no_memory_behind(site):
    child = psutil.Process(site.pid_of(site.worker(threads=1)))
    reaches(jobs.heavy.using().dispatch_many([{}] * 10)[-1], "failed")
    after_ten = child.memory_info().rss
    reaches(jobs.heavy.using().dispatch_many([{}] * 50)[-1], "failed")
    assert child.memory_info().rss - after_ten < 100_000_000
