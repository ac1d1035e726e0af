"""What a job can do to its own process: leak a lock, hold the GIL, ignore an interruption, or end it."""

import os
import signal
from itertools import accumulate
from pathlib import Path

import psutil
import pytest

from tests.support import jobs
from tests.support.jobs import notes, release
from tests.support.ledger import all_runs, attempts, dispatch_with, reaches, run
from tests.support.site import configure
from tests.support.waiting import is_gone, wait_for

pytestmark = [pytest.mark.long, pytest.mark.slow]


def test_interrupting_jobs_that_log_leaves_the_others_running(site, taskflow):
    worker = site.worker()
    first = site.leases_of(worker)
    neighbour = jobs.logging_loop.dispatch("neighbour")
    for number in range(3):
        cancelled = jobs.logging_loop.dispatch(f"cancelled-{number}")
        wait_for(lambda: notes(f"cancelled-{number}"))  # noqa: B023
        taskflow("queue:cancel", cancelled)
        reaches(dispatch_with(jobs.logging_loop, {"name": "late"}, timeout=0.3), "failed")
    release("neighbour")
    assert (reaches(neighbour).state, site.leases_of(worker)) == ("done", first)
    worker.terminate()
    assert worker.wait(60) == 0


def test_worker_whose_log_is_wedged_works_on_and_is_replaced(site):
    worker = site.worker()
    pid = site.pid_of(worker)
    reaches(jobs.wedge_the_log.dispatch(), "done")
    reaches(jobs.quick.dispatch(), "done")
    wait_for(lambda: is_gone(pid))
    reaches(jobs.quick.dispatch(), "done")


def test_worker_whose_log_is_wedged_obeys_sigterm(site):
    configure(LEASE_SECONDS=600)
    worker = site.worker()
    reaches(jobs.wedge_the_log.dispatch(), "done")
    worker.terminate()
    assert (worker.wait(60), site.leases_of(worker)) == (0, [])


def test_worker_whose_gil_is_held_obeys_sigterm_and_hands_the_run_back(site):
    worker = site.worker("--worker-shutdown-timeout", 100)
    run_id = jobs.gil.using(tries=2).dispatch(600)
    wait_for(lambda: notes("gil"))
    worker.terminate()
    assert worker.wait(60) == 0
    site.worker("--queues", "other")
    assert reaches(run_id, "queued").failures == 0


def test_jobs_that_keep_the_gil_busy_lose_no_lease(deployed):
    configure(LEASE_SECONDS=3)
    deployed.worker("--queues", "other")
    ids = jobs.parse.using().dispatch_many([{}] * 8)
    deployed.worker("--queues", "default", threads=8)
    wait_for(lambda: len(notes("parse")) == 8)
    reaches(jobs.quick.using(queue="other", delay=9).dispatch(), "done")
    release("parse")
    assert {(reaches(each).state, run(each).attempt) for each in ids} == {("done", 1)}


@pytest.mark.parametrize(
    ("either_site", "by_hand"), [("deployed", False), ("embedded", True)], indirect=["either_site"]
)
def test_one_call_that_holds_the_gil_for_three_leases_loses_none(either_site, by_hand):
    configure(LEASE_SECONDS=3)
    either_site.worker("--queues", "other")
    if by_hand:
        either_site.start("taskflow", "test:gil", 9)
    else:
        jobs.gil.dispatch(9)
        either_site.worker("--queues", "default", wait=False)
    [held] = wait_for(all_runs)
    assert (reaches(held.id).state, run(held.id).attempt) == ("done", 1)


@pytest.mark.parametrize(
    ("either_site", "end"), [("deployed", "timeout"), ("embedded", "cancel")], indirect=["either_site"]
)
def test_job_that_never_lets_go_of_the_gil_is_ended_and_its_neighbour_pays_nothing(either_site, taskflow, end):
    worker = either_site.worker()
    neighbour, once = jobs.held.dispatch(), dispatch_with(jobs.logging_loop, {"name": "once"}, tries=1)
    wait_for(lambda: notes("held") and notes("once"))
    hog = dispatch_with(jobs.gil, {"seconds": 600}, timeout=2 if end == "timeout" else 3600)
    [pid] = wait_for(lambda: notes("gil"))
    if end == "cancel":
        taskflow("queue:cancel", hog)

    wait_for(lambda: is_gone(int(pid)))
    release("held")
    assert (reaches(neighbour).state, run(neighbour).failures) == ("done", 0)
    assert (reaches(once).state, run(once).attempt) == ("failed", 1), "one try is at most one start"
    assert reaches(hog).reason.startswith("The attempt timed out after 2 s" if end == "timeout" else "Cancelled")
    [said] = wait_for(lambda: [line for line in worker.log.splitlines() if "replaces it" in line])
    assert (end in said, "memory" in said) == (True, False)


def test_limit_and_retry_wait_for_a_thread_that_sleeps_past_its_timeout(either_site):
    either_site.worker(processes=2)
    for run_id in jobs.sleeper.using().dispatch_many([{}] * 2):
        assert (reaches(run_id).state, run(run_id).attempt) == ("failed", 2)
    assert max(accumulate(1 if line == "in" else -1 for line in notes("sleeper"))) == 1


def test_retry_starts_once_the_process_of_a_stuck_thread_is_gone(site):
    pid = site.pid_of(site.worker())
    run_id = dispatch_with(jobs.blocked, tries=2, backoff=[0])
    wait_for(lambda: (run(run_id).reason or "").startswith("Waits until the thread of its last attempt has stopped"))
    wait_for(lambda: run(run_id).attempt == 2)
    wait_for(lambda: is_gone(pid), seconds=1)


def test_job_that_ends_its_process_takes_only_its_first_neighbours_with_it(either_site):
    poison = jobs.exiting.dispatch()
    others = jobs.once.using().dispatch_many([{}] * 40)
    worker = either_site.worker(threads=8, wait=False)

    assert (reaches(poison).state, run(poison).attempt) == ("failed", 3)
    assert "exited with code 3" in run(poison).reason
    failed = [each for each in map(reaches, others) if each.state == "failed"]
    assert {each.worker for each in failed} == {attempts(poison)[0].worker}
    assert len(failed) <= 7
    assert len(notes("once")) == len(set(notes("once"))), "and none ran twice"
    assert worker.poll() is None


def test_process_that_is_frozen_alone_is_replaced(site):
    pid = site.pid_of(site.worker())
    run_id = jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    os.kill(pid, signal.SIGSTOP)
    release("held")
    assert (reaches(run_id).state, run(run_id).attempt) == ("done", 2)
    assert ("frozen" in attempts(run_id)[0].reason, is_gone(pid)) == (True, True)


def test_keeper_that_is_killed_comes_back_while_a_job_holds_the_gil(site):
    supervisor = psutil.Process(site.pid_of(site.worker())).parent()

    def keepers():
        return [each for each in supervisor.children() if each.name() == "taskflow-keeper"]

    [first] = keepers()
    run_id = dispatch_with(jobs.gil, {"seconds": 600}, timeout=4)
    wait_for(lambda: notes("gil"))
    first.kill()
    assert "timed out" in reaches(run_id).reason


def test_worker_whose_supervisor_is_killed_finishes_its_job_and_exits(site):
    pid = site.pid_of(site.worker())
    run_id = jobs.held.dispatch()
    wait_for(lambda: notes("held"))
    psutil.Process(pid).parent().kill()
    release("held")
    wait_for(lambda: is_gone(pid))
    assert (run(run_id).state, run(run_id).attempt) == ("done", 1)


def test_children_of_a_job_behave_as_in_a_plain_script_beside_one_that_logs(site):
    site.worker()
    jobs.logging_loop.dispatch("neighbour")
    wait_for(lambda: notes("neighbour"))
    ended = reaches(jobs.pool.dispatch())
    assert (ended.state, ended.reason) == ("done", None)


@pytest.mark.parametrize("end", ["it is replaced", "it is killed"])
def test_program_that_a_job_started_ends_with_the_jobs_process(site, end):
    pid = site.pid_of(site.worker())
    dispatch_with(jobs.program, timeout=1 if end == "it is replaced" else 600)
    [child] = wait_for(lambda: notes("program"))
    if end == "it is killed":
        reaches(jobs.quick.using(delay=4).dispatch(), "done")  # by now the keeper has seen the child
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: is_gone(int(child)))


def test_worker_that_keeps_dying_as_it_loads_says_so_and_exits(site):
    Path("deadly.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    result = site.run("dramatiq", "workers.main", "-p", 1, TASKFLOW_MODULES="deadly")
    assert (result.returncode, "signal 9" in result.stderr) == (1, True)


def test_runs_that_lost_a_worker_on_their_last_try_each_get_a_process(site):
    pid = site.pid_of(site.worker())
    for _ in range(2):
        dispatch_with(jobs.held, tries=2)
    wait_for(lambda: len(notes("held")) == 2)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: len(set(notes("held"))) == 3)


def test_stuck_threads_never_cut_a_long_job_short(site):
    configure(LEASE_SECONDS=2)
    worker, long = site.worker(), []
    for number in (1, 2, 3):
        long.append(jobs.held.dispatch())
        wait_for(lambda: len(notes("held")) == number)  # noqa: B023
        reaches(jobs.blocked.dispatch(), "failed")
        wait_for(lambda: number == 3 or len(site.leases_of(worker)) == number + 1)  # noqa: B023
    assert reaches(jobs.quick.using(delay=4).dispatch(), "done").worker == run(long[-1]).worker
    release("held")
    assert [(reaches(each).state, run(each).attempt) for each in long] == [("done", 1)] * 3
