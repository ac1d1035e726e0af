"""Real workers: limits, output, cancelling, pausing and stopping."""

import json
import signal
import sys
import time
from datetime import timedelta
from itertools import accumulate
from pathlib import Path

import pytest
from sqlalchemy import text

from shared.migrations import migrate
from taskflow.database import engine
from taskflow.hosting.keys import unseal
from taskflow.ledger.tables import runs
from tests.support import jobs
from tests.support.jobs import notes, release
from tests.support.ledger import all_runs, attempts, change, claim, count_runs, output, reaches, run
from tests.support.people import bearer, person
from tests.support.site import configure
from tests.support.waiting import is_gone, wait_for


def test_limits_hold_across_workers_and_waiting_costs_nothing(deployed):
    deployed.worker(processes=2, threads=3)
    ana = [jobs.limited.dispatch("ana") for _ in range(12)]
    wait_for(lambda: len(notes("ana")) == 2)
    release("ben")
    reaches(jobs.limited.dispatch("ben"), "done")
    rated = jobs.rated.using().dispatch_many([{}] * 10)
    starts = sorted(reaches(each, "done").started_at for each in rated)
    assert run(ana[-1]).reason.startswith("Waits for its job's limit")
    release("ana")

    assert {reaches(each, "done").attempt for each in ana + rated} == {1}
    assert max(accumulate(1 if line == "in" else -1 for line in notes("ana"))) == 2
    assert min(fourth - first for first, fourth in zip(starts, starts[3:], strict=False)) >= timedelta(seconds=1)


def test_output_of_parallel_jobs_never_mixes(site):
    ids = {word: jobs.chatter.dispatch(word) for word in "abcd"}
    site.worker()
    for word, run_id in ids.items():
        reaches(run_id, "done")
        assert output(run_id) == f"{word}\n" * 200


def test_running_job_shows_its_progress_and_a_cancel_reaches_it(deployed, taskflow):
    deployed.worker(threads=1)
    run_id = jobs.held.dispatch()
    wait_for(lambda: (run(run_id).progress, output(run_id)) == (1, "holding in attempt 1\n"))
    taskflow("queue:cancel", run_id)
    wait_for(lambda: notes("held-left"))
    reaches(jobs.quick.dispatch(), "done")
    assert (run(run_id).state, [each.ending for each in attempts(run_id)]) == ("cancelled", ["cancelled"])


def test_no_prefetched_run_starts_once_a_pause_has_answered(deployed, taskflow):
    jobs.brief.using().dispatch_many([{}] * 4000)
    deployed.worker(threads=2)
    wait_for(lambda: count_runs(runs.c.prefetched))
    taskflow("queue:pause", "default")
    answered = time.monotonic()
    wait_for(lambda: not count_runs(runs.c.state == "running"))
    assert max(map(float, notes("brief"))) < answered
    assert len(notes("brief")) == count_runs(runs.c.state == "done") < 4000


def test_long_exports_leave_a_thread_for_other_work(site):
    jobs.slow_export.using().dispatch_many([{}] * 5)
    site.worker(threads=3)
    wait_for(lambda: len(notes("export")) == 2)
    reaches(jobs.quick.using(queue="mail").dispatch(), "done")
    assert len(notes("export")) == 2


def test_pause_and_maintenance_keep_runs_waiting(deployed, taskflow):
    deployed.worker()
    taskflow("queue:pause", "slow")
    paused = jobs.quick.using(queue="slow").dispatch()
    reaches(jobs.quick.dispatch(), "done")
    taskflow("down")
    waiting = jobs.quick.dispatch()
    reaches(int(taskflow("schedule:trigger", "history:prune")), "done")
    assert [run(each).attempt for each in (paused, waiting)] == [0, 0]

    taskflow("up")
    reaches(waiting, "done")
    assert run(paused).state == "queued"
    taskflow("queue:resume", "slow")
    reaches(paused, "done")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("target", ["parent", "group"])
def test_signal_lets_running_jobs_finish_and_starts_no_more(site, number, target):
    worker = site.worker()
    running = jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    worker.signal_group(number) if target == "group" else worker.send_signal(number)
    wait_for(lambda: "Shutting down" in worker.log)
    later = jobs.quick.dispatch()
    release("held")

    assert worker.wait(60) == 0
    assert [(run(each).state, run(each).attempt) for each in (running, later)] == [("done", 1), ("queued", 0)]
    assert "Killing" not in worker.log


def test_sigterm_amid_a_claim_costs_a_run_with_one_try_nothing(deployed, postgres):
    worker, name = deployed.worker(), engine().url.database
    postgres.sql(
        "CREATE FUNCTION nap() RETURNS trigger AS 'BEGIN PERFORM pg_sleep(4); RETURN NEW; END' LANGUAGE plpgsql", name
    )
    claims = "BEFORE UPDATE ON taskflow_runs FOR EACH ROW WHEN (NEW.token > OLD.token)"
    postgres.sql(f"CREATE TRIGGER slow {claims} EXECUTE FUNCTION nap()", name)
    run_id = jobs.once.dispatch()
    wait_for(lambda: count_runs(text("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')")))
    worker.terminate()
    assert worker.wait(60) == 0
    assert (run(run_id).state, run(run_id).attempt, notes("once")) in (("queued", 0, []), ("done", 1, [str(run_id)]))


def test_job_that_outlasts_the_grace_goes_back_without_losing_a_try(either_site):
    worker = either_site.worker("--worker-shutdown-timeout", 200)
    run_id = jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    worker.terminate()
    assert worker.wait(60) == 0
    assert (run(run_id).state, run(run_id).failures, len(notes("held-left"))) == ("queued", 0, 1)


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_worker_whose_parent_is_killed_drains_and_exits(site, start_method):
    """The fork server is Python 3.14's default."""
    launch = f"import multiprocessing as m, dramatiq.cli as c; m.set_start_method('{start_method}'); c.main()"
    worker = site.ready(site.start(sys.executable, "-c", launch, "workers.main", "-p", 1))
    pid, run_id = site.pid_of(worker), jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    worker.kill()
    wait_for(lambda: "Shutting down" in worker.log)
    later = jobs.quick.dispatch()
    release("held")
    wait_for(lambda: is_gone(pid) and not site.leases_of(worker))
    assert [(run(each).state, run(each).attempt) for each in (run_id, later)] == [("done", 1), ("queued", 0)]


def test_claim_whose_answer_was_lost_is_handed_back(site):
    worker = site.worker()
    run_id = jobs.quick.using(delay=3600).dispatch()
    claim(run_id, site.leases_of(worker)[0])
    assert reaches(run_id, "queued").failures == 0


def test_stop_when_empty_waits_for_retries_but_not_for_delays(deployed):
    ids = [jobs.flaky.dispatch(), jobs.quick.using(delay=3600).dispatch(), jobs.quick.using(queue="other").dispatch()]
    assert deployed.run("taskflow", "queue:work", "--queue", "default", "--stop-when-empty", "-p", 2).returncode == 0
    assert [run(each).state for each in ids] == ["done", "queued", "queued"]


def test_json_logs_connect_a_request_to_its_run_and_hold_no_secret(site):
    api, worker, ana = site.web("--workers", 1, LOG_FORMAT="json"), site.worker(LOG_FORMAT="json"), bearer(person())
    request_id = api.post("/api/v1/exports", headers=ana).headers["X-Request-ID"]
    api.get("/download?token=hunter2")
    reaches(jobs.fail.dispatch("hunter2"), "failed")
    wait_for(lambda: request_id in worker.log and "ValueError" in worker.log)

    web_log = site.processes[0].log
    assert request_id in [json.loads(line).get("request_id") for line in web_log.splitlines()]
    line = next(json.loads(line) for line in worker.log.splitlines() if request_id in line)
    assert (line["run_id"], line["job"]) == (1, "exports:build")
    assert not any(secret in web_log + worker.log for secret in ("hunter2", ana["Authorization"][7:]))


@pytest.mark.parametrize("processes", [1, 4])
def test_dramatiq_enqueues_exactly_one_run_and_consumes_nothing(site, processes):
    result = site.run("dramatiq", "workers.enqueue:job", "tasks:remind", "hours=4", "-p", processes)
    [queued] = all_runs()
    assert (result.returncode, result.stdout, queued.state) == (0, f"{queued.id}\n", "queued")
    assert unseal(claim(queued.id).arguments) == '{"hours":4.0}'
    assert "CRITICAL" not in result.stderr


@pytest.mark.parametrize("words", [["tasks:remnid"], ["tasks:remind", "hours=soon"], ["tasks:remind", "days=1"]])
def test_dramatiq_enqueue_exits_2_on_bad_usage(site, words):
    result = site.run("dramatiq", "workers.enqueue:job", *words)
    assert (result.returncode, result.stdout, all_runs()) == (2, "", [])
    assert result.stderr.startswith("Error: ")


@pytest.mark.parametrize(
    "command", [("dramatiq", "workers.main", "-p1"), ("periodiq", "beat.main"), ("taskflow", "serve")]
)
def test_bad_setting_stops_each_process_at_start(site, command):
    result = site.run(*command, LEASE_SECONDS="soon")
    assert (result.returncode, "LEASE_SECONDS" in result.stderr, "Traceback" in result.stderr) == (2, True, False)


def test_made_job_works_with_no_registration(site):
    assert site.run("taskflow", "make:job", "reports:build").returncode == 0
    run_id = int(site.run("taskflow", "enqueue", "reports:build", "--message", "Hi").stdout)
    site.worker()
    reaches(run_id, "done")
    assert output(run_id) == "Hi\n"


def test_concurrent_migrations_are_safe(site, database, request):
    server = request.getfixturevalue("postgres") if database == "postgres" else None
    url = server.url(server.new_database()) if server else "sqlite:///new/empty.db"
    racing = [site.start("taskflow", "migrate", DATABASE_URL=url) for _ in range(4)]
    assert [each.wait(120) for each in racing] == [0] * 4
    assert sum("Applied" in each.log for each in racing) == 1


def test_worker_with_a_stuck_thread_is_replaced_at_once_and_ends_with_its_last_job(site):
    configure(LEASE_SECONDS=2)
    worker = site.worker(threads=4)
    [first], pid = site.leases_of(worker), site.pid_of(worker)
    long = jobs.held.dispatch()
    reaches(jobs.blocked.dispatch(), "failed")
    site.ready(worker, 2)
    assert reaches(jobs.quick.dispatch(), "done").worker != first
    release("held")
    wait_for(lambda: is_gone(pid))
    assert (run(long).state, run(long).attempt) == ("done", 1)


def test_run_that_cannot_start_holds_no_place_at_its_gate(site, taskflow):
    release("ana")
    stranded = [jobs.limited.using(queue="unserved").dispatch("ana") for _ in range(3)]
    for admitted in stranded[:2]:
        change(admitted, awaits_limit=False)  # as if by a worker that has gone since
    site.worker("--queues", "default")
    reaches(jobs.limited.dispatch("ana"), "done")
    assert {run(each).attempt for each in stranded} == {0}


def test_limit_holds_for_runs_that_were_queued_before_it_existed(site):
    older = [jobs.limited.dispatch("ana") for _ in range(6)]
    for run_id in older:
        change(run_id, gate=None, awaits_limit=False)
    release("ana")
    site.worker()
    assert {reaches(each).state for each in older} == {"done"}
    assert max(accumulate(1 if line == "in" else -1 for line in notes("ana"))) <= 2


def test_worker_that_starts_before_the_migration_waits_for_it(site):
    configure(DATABASE_URL="sqlite:///new.db")
    worker = site.start("taskflow", "queue:work", "-p", 1)
    wait_for(lambda: "Run `taskflow migrate`" in worker.log)
    migrate()
    reaches(jobs.quick.dispatch(), "done")
    assert "Traceback" not in worker.log


def test_slow_or_deadly_run_among_short_ones_keeps_none_of_them_waiting_nor_fails_one(site):
    before, [slow], after = (
        jobs.mostly_short.using().dispatch_many(each) for each in ([{}] * 200, [{"unless": "slow"}], [{}] * 200)
    )
    site.worker(threads=1)
    wait_for(lambda: notes("slow"))
    site.worker(threads=2)
    wait_for(lambda: len(all_runs(state="done")) == len(before + after))
    wait_for(lambda: run(slow).attempt, what="its start is recorded")
    assert ({each.attempt for each in all_runs()}, run(slow).state) == ({1}, "running")

    ids = jobs.mostly_short.using().dispatch_many([{}] * 100 + [{"unless": "killing"}] + [{}] * 100)
    assert [reaches(each).state for each in ids] == ["done"] * 100 + ["failed"] + ["done"] * 100


def test_runs_claimed_ahead_go_back_while_a_job_holds_the_gil(postgres, site):
    jobs.mostly_short.using().dispatch_many([{}] * 200 + [{"unless": "gil"}])
    after = jobs.mostly_short.using().dispatch_many([{}] * 200)
    site.worker(threads=1)
    wait_for(lambda: notes("gil"))
    wait_for(lambda: {(each.state, each.attempt) for each in all_runs() if each.id in after} == {("queued", 0)})


def test_worker_that_dies_as_it_boots_leaves_no_lock_for_the_launcher_to_wait_on(site):
    Path("dying.py").write_text(
        "import multiprocessing.synchronize, os\n"
        "multiprocessing.synchronize.Condition.notify_all = lambda _: os._exit(9)  # inside Event.set, under its lock\n"
    )
    worker = site.worker(TASKFLOW_MODULES="dying")
    wait_for(lambda: "is booting up" in worker.log)
    worker.terminate()
    assert worker.wait(60) == 0
