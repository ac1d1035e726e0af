"""The same functions on a worker, by hand and with the sync driver."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.jobs import notes
from tests.support.ledger import all_runs, output, reaches
from tests.support.site import configure
from tests.support.waiting import wait_for


@pytest.fixture
def ordinary(site):
    configure(TASKFLOW_MODULES="tests.support.ordinary_jobs", LOG_FORMAT="json", WATCHED=1)
    return site


@pytest.fixture(params=["worker", "by hand", "sync"])
def execute(request, ordinary):
    """Returns the run once it has ended. `log()` is what the process that executed it has logged."""
    worker = ordinary.worker() if request.param == "worker" else None
    logs = []

    def execute(job, *flags):
        command = [job] if request.param == "by hand" else ["enqueue", job]
        driver = {"QUEUE_CONNECTION": "sync"} if request.param == "sync" else {}
        logs.append(ordinary.run("taskflow", *command, *flags, **driver).stderr)
        assert all_runs(job=job), logs
        return reaches(all_runs(job=job)[-1].id)

    execute.log = lambda: worker.log if worker else "".join(logs)
    return execute


def test_async_job_under_a_decorator_runs_and_so_does_its_async_hook(execute, ordinary):
    done = execute("plain:async")
    assert (done.state, output(done.id)) == ("done", "fetched 1\n")

    assert execute("plain:async", "--word", "boom").reason == "ValueError: boom"
    if all_runs(state="queued"):  # by hand, a hook is left for a worker
        ordinary.worker(wait=False)
    assert wait_for(lambda: notes("told")) == ["boom: ValueError: boom"]


def test_timeout_cancels_the_task_and_lets_it_clean_up(execute):
    assert execute("plain:endless").cause == "timeout"
    wait_for(lambda: notes("endless") == ["in", "cancelled"])


def test_children_streams_and_logging_behave_as_in_a_script(execute):
    done = execute("plain:children")

    assert done.state == "done", done.reason
    lines = ["first", "from a program", "complaint", "squaring 3", "bytes é", "WARNING low stock tenant=1", "last"]
    assert output(done.id).splitlines() == lines
    [line] = wait_for(lambda: [json.loads(each) for each in execute.log().splitlines() if '"low stock"' in each])
    assert (line["tenant"], line["run_id"], notes("own-handler")) == (1, done.id, ["1"])


def test_middleware_sees_each_dispatch_and_attempt(execute):
    run_id = execute("plain:async", "--word", "w").id
    wait_for(lambda: len(notes("seen")) == 4)
    assert sorted(notes("seen")) == [
        f"after_enqueue {run_id}",
        "after_process None",
        "before_enqueue plain:async {'word': 'w'}",
        f"before_process {run_id} abc",
    ]


def test_async_jobs_of_a_worker_share_one_loop_and_a_cancel_reaches_their_task(ordinary):
    ordinary.worker()
    script = "from tests.support.ordinary_jobs import *\n"
    script += "fetch.using().dispatch_many([{}] * 8)\nprint(endless.using(timeout=600).dispatch())"
    run_id = ordinary.run(sys.executable, "-c", script).stdout.strip()
    wait_for(lambda: len(notes("loops")) == 8 and notes("endless"))
    ordinary.run("taskflow", "queue:cancel", run_id)

    wait_for(lambda: notes("endless") == ["in", "cancelled"])
    assert len(set(notes("loops"))) == 1


def test_dramatiq_group_gets_runs_and_another_broker_is_refused(ordinary):
    script = """
import socket, dramatiq
from dramatiq.brokers.stub import StubBroker
socket.socket.connect = lambda *_: exit("something tried to connect")
from tests.support.ordinary_jobs import fetch
dramatiq.group([fetch.message("a"), fetch.message("b")]).run()
other = StubBroker()
other.declare_queue("default")
dramatiq.group([fetch.message("c")], broker=other).run()
"""
    assert "only `taskflow.broker` can send" in ordinary.run(sys.executable, "-c", script).stderr
    assert [each.job for each in all_runs()] == ["plain:async"] * 2


def test_commands_that_need_no_job_work_while_a_jobs_file_is_broken(site):
    Path("broken_jobs.py").write_text("import no_such_package\n")
    broken = {"TASKFLOW_MODULES": "broken_jobs", "PYTHONPATH": site.folder}
    for command in ("migrate", "down", "queue:pause default", "runs:list", "schedule:interrupt", "up"):
        finished = site.run("taskflow", *command.split(), **broken)
        assert finished.returncode == 0, (command, finished.stderr)
    refused = site.run("taskflow", "jobs:list", **broken)
    assert (refused.returncode > 0, "no_such_package" in refused.stderr) == (True, True)


def test_forked_child_exits_as_in_a_script(execute):
    done = execute("plain:forks")
    assert done.state == "done", done.reason
    expected = {"WARNING from the child", "exit 3", "KeyError: 'in the child'", "raise 1", "return 0", "completing 1"}
    assert expected | {"reading 1"} <= set(output(done.id).splitlines())
    assert {"exit 3", "await 1"} <= set(output(execute("plain:async-forks").id).splitlines())


def test_job_may_wrap_and_close_its_standard_output(execute):
    for _ in range(2):
        assert output(execute("plain:rewraps").id).splitlines() == ["opened", "from a program", "rewrapped"]


def test_redirection_takes_no_other_runs_output(ordinary):
    ordinary.run("taskflow", "enqueue", "plain:redirects")
    ordinary.run("taskflow", "enqueue", "plain:prints")
    ordinary.worker(wait=False)
    printed = [output(reaches(all_runs(job=name)[0].id).id) for name in ("plain:redirects", "plain:prints")]
    assert printed == ["['mine']\n", "theirs\n"]
