"""Jobs that crash, leak, move and wait, on each of a worker's three runners."""

import signal
from itertools import accumulate
from pathlib import Path

import psutil
import pytest
from sqlalchemy import text

from shared.storage import storage
from taskflow import RunFailed, result_of
from taskflow.database import reading
from taskflow.ledger.tables import runs
from tests.support import jobs, runner_jobs
from tests.support.jobs import create_effects, effects, notes, release
from tests.support.ledger import all_runs, count_runs, output, reaches, run
from tests.support.runner_jobs import MODULES, apart
from tests.support.site import configure
from tests.support.waiting import is_gone, wait_for

pytestmark = pytest.mark.long


def pid_of(run_id):
    return wait_for(lambda: {int(it): int(pid) for it, pid in map(str.split, notes("apart"))}.get(run_id))


def test_isolated_attempt_ends_alone_however_it_ends(deployed, taskflow):
    create_effects()
    worker = deployed.worker(threads=8, TASKFLOW_MODULES=MODULES)
    pid, neighbour = deployed.pid_of(worker), jobs.held.dispatch()
    hung, asleep = apart.using(timeout=1).dispatch("hang"), apart.dispatch("sleep")
    flow, finished, crashed = (
        runner_jobs.apart_flow.dispatch(),
        *map(runner_jobs.apart_completing.dispatch, (False, True)),
    )
    ways = (
        "move",
        "return",
        "raise",
        "segfault",
        "eat",
        "feed a program",
        "crash beside a program",
        "leave work behind",
    )
    ids = {way: apart.dispatch(way) for way in ways}
    wait_for(lambda: (output(asleep), run(asleep).progress) == ("about to sleep\n", 1))
    taskflow("queue:cancel", asleep)

    ended = {way: reaches(each) for way, each in ids.items()}
    assert result_of(ids["return"]) == (pid_of(ids["return"]), str(Path.cwd()))
    assert (ended["move"].state, ended["raise"].reason) == ("done", "StopIteration")
    assert (ended["segfault"].cause, "own process was ended by signal 11" in ended["segfault"].reason) == ("lost", True)
    assert output(ids["segfault"]).startswith("about to segfault\nFatal Python error: Segmentation fault")
    for way in ("eat", "feed a program"):
        assert (ended[way].cause, "passed its max_memory of 300 MB" in ended[way].reason) == ("memory", True)
    assert (reaches(hung).cause, output(hung)) == ("timeout", "about to hang\n")
    for each in (pid_of(hung), pid_of(asleep), int(notes("program")[0])):
        wait_for(lambda: is_gone(each))  # noqa: B023
    assert notes("cleaned-up") == [str(asleep)]
    wait_for(lambda: notes("left") == ["thread", "atexit"] and notes("quick"))

    assert (result_of(flow, timeout=60), notes("steps")) == (["timed out"], ["a", "b", "c"])
    assert result_of(finished, timeout=60) == "after the commit"
    with pytest.raises(RunFailed, match=r"completed, but returned no result.*signal 11"):
        result_of(crashed, timeout=60)
    assert effects() == [(finished, 1), (crashed, 1)]
    release("held")
    assert (reaches(neighbour).state, run(neighbour).attempt, deployed.pid_of(worker)) == ("done", 1, pid)


def test_isolated_attempts_end_with_their_worker_or_its_fork_server_and_outlast_a_stop(site):
    worker = site.worker(TASKFLOW_MODULES=MODULES)
    run_id = apart.using(tries=3).dispatch("hold")
    for number, kill in enumerate(
        (lambda child: child.parent().parent().kill(), lambda child: child.parent().kill()), 1
    ):
        wait_for(lambda: len(notes("apart")) == number)  # noqa: B023
        kill(psutil.Process(child := pid_of(run_id)))
        wait_for(lambda: is_gone(child))
    wait_for(lambda: len(notes("apart")) == 3)
    worker.signal_group(signal.SIGTERM)
    wait_for(lambda: "Shutting down" in worker.log.rpartition("ready for action")[2])
    release("apart")
    assert (worker.wait(60), run(run_id).state, run(run_id).attempt, run(run_id).failures) == (0, "done", 3, 0)


ENTRIES = """
from taskflow.schedule import schedule
from tests.support.runner_jobs import apart

for way in ("sleep", "segfault"):
    schedule.job(apart, way=way).name(way).yearly().timeout(1).send_output_to(f"{way}.log")
"""


def test_isolated_attempt_keeps_its_own_time_and_leaves_nothing_waiting_for_it(deployed):
    Path("entries.py").write_text(ENTRIES)
    deployed.worker(TASKFLOW_MODULES="entries")
    locking = apart.using(timeout=1).dispatch("lock")
    for name in ("sleep", "segfault"):
        deployed.run("taskflow", "schedule:trigger", name, TASKFLOW_MODULES="entries")
    wait_for(lambda: len(all_runs(job="schedule:after", state="done")) == 2, seconds=45)
    assert [storage().read(f"{name}.log").split()[2] for name in ("sleep", "segfault")] == [b"sleep", b"segfault"]
    assert reaches(locking).cause == "timeout"
    with reading() as db:
        wait_for(lambda: db.scalar(text("SELECT pg_try_advisory_xact_lock(1)")))

    in_time = apart.using(timeout=6).dispatch("hold")
    pid_of(in_time)
    jobs.gil.dispatch(7)
    wait_for(lambda: notes("gil"))
    release("apart")
    assert reaches(in_time).state == "done"


SLOW_APP = """
import os, threading, time
from queue import SimpleQueue
from taskflow import current_run, job

asked, answers = SimpleQueue(), SimpleQueue()
threading.Thread(target=lambda: answers.put(asked.get()), daemon=True).start()
if os.path.exists("crashed"):
    time.sleep(2.5)

@job("crashes-once", timeout=2)
def crashes_once() -> str:
    if current_run().attempt == 1:
        open("crashed", "w").close()
        os._exit(1)
    asked.put("from the app's own thread")
    return answers.get()
"""


def test_run_that_crashed_its_worker_starts_again_in_an_app_that_is_slow_and_cannot_be_forked(site):
    Path("slow.py").write_text(SLOW_APP)
    run_id = int(site.run("taskflow", "enqueue", "crashes-once", TASKFLOW_MODULES="slow").stdout.split()[-1].strip("."))
    site.worker(wait=False, TASKFLOW_MODULES="slow")
    assert (result_of(run_id, timeout=60), run(run_id).attempt) == ("from the app's own thread", 2)


def test_process_that_has_grown_is_replaced_and_one_that_has_moved_comes_back(site):
    worker = site.worker(TASKFLOW_MODULES=MODULES, WORKER_MAX_MEMORY=" 400 mb")
    first = site.pid_of(worker)
    mover = runner_jobs.move.dispatch(held=True)
    wait_for(Path("moved").exists)
    assert result_of(runner_jobs.where.dispatch(), timeout=60) == str(Path.cwd())
    release("move")
    assert result_of(mover, timeout=60) == "elsewhere"
    assert result_of(runner_jobs.where.dispatch(), timeout=60) == str(Path.cwd())

    neighbour = jobs.held.dispatch()
    pids = [result_of(runner_jobs.leak.dispatch(megabytes), timeout=60) for megabytes in (10, 400, 10)]
    assert (pids[:2], pids[2] != first, "past its WORKER_MAX_MEMORY of 400 MB" in worker.log) == (
        [first] * 2,
        True,
        True,
    )
    release("held")
    assert (reaches(neighbour).state, run(neighbour).attempt) == ("done", 1)
    assert reaches(runner_jobs.no_memory.dispatch()).cause == "memory"
    wait_for(lambda: is_gone(first) and is_gone(pids[2]))


def test_runs_beside_one_that_kills_their_whole_container_keep_their_tries(deployed):
    configure(LEASE_SECONDS=2)
    beside = jobs.neighbour.using().dispatch_many([{}] * 2)
    hungry = runner_jobs.hungry.dispatch()
    worker = None
    while count_runs(runs.c.finished_at.is_(None)):
        if not worker or worker.poll() is not None:
            worker = deployed.worker(wait=False, TASKFLOW_MODULES=MODULES)
        wait_for(lambda: worker.poll() is not None or not count_runs(runs.c.finished_at.is_(None)))  # noqa: B023
    assert [(run(each).state, run(each).failures) for each in beside] == [("done", 1)] * 2
    assert (run(hungry).state, run(hungry).cause) == ("failed", "lost")


def test_async_runs_take_no_thread(deployed, taskflow):
    worker = deployed.worker("--worker-shutdown-timeout", 3000, TASKFLOW_MODULES=MODULES, WORKER_ASYNC_RUNS=300)
    process = psutil.Process(deployed.pid_of(worker))
    in_turn = runner_jobs.wait_in_turn.using().dispatch_many([{}] * 6)
    late = runner_jobs.wait.using(timeout=0.5).dispatch("late")
    assert [reaches(each).state for each in (*in_turn, late)] == ["done"] * 6 + ["failed"]
    assert max(accumulate(1 if line == "in" else -1 for line in notes("turns"))) == 2
    ending = runner_jobs.wait.dispatch("ending")
    ids = runner_jobs.wait.using().dispatch_many([{}] * 320)
    wait_for(lambda: len(notes("wait")) == 299)
    assert process.num_threads() < 50
    reaches(jobs.quick.dispatch(), "done")
    taskflow("queue:cancel", ids[0])
    wait_for(lambda: len(notes("wait")) == 300)
    assert notes("cancelled") == [str(each) for each in (late, late, ids[0])]

    worker.terminate()
    wait_for(lambda: "Shutting down" in worker.log)
    release("ending")
    assert (worker.wait(60), run(ending).state, len(notes("wait"))) == (0, "done", 300)
    assert {(each.state, each.failures) for each in all_runs(job="test:wait")[3:]} == {("queued", 0)}
