"""Workflows on real workers."""

import signal

import pytest

from taskflow import result_of
from taskflow.hosting import settings
from tests.support import workflow_jobs as flows
from tests.support.jobs import create_effects, effects, notes, release
from tests.support.ledger import all_runs, run
from tests.support.site import configure
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def modules(site):
    configure(TASKFLOW_MODULES="tests.support.workflow_jobs")


def test_parent_wakes_once_when_its_last_parts_finish_together_on_different_workers(either_site):
    either_site.worker("--queues", "left", wait=False)
    either_site.worker("--queues", "right", wait=False)
    either_site.worker("--queues", "default", threads=1, wait=False)
    ids = flows.pair.using().dispatch_many([{}] * 100)

    assert {len(set(result_of(each, timeout=60))) for each in ids} == {2}
    assert {each.attempt for each in all_runs(job="flow:pair")} <= {1, 2}


@pytest.mark.parametrize(
    ("point", "fault"),
    [
        ("after the step", signal.SIGSTOP),
        ("inside the commit", signal.SIGSTOP),
        ("inside the commit", signal.SIGKILL),
        ("after the commit", signal.SIGSTOP),
        ("after the fan-out", signal.SIGSTOP),
        ("after the gather", signal.SIGKILL),
    ],
)
def test_lost_worker_repeats_no_step_commit_or_part(deployed, point, fault):
    create_effects()
    configure(LEASE_SECONDS=2)
    first = deployed.worker(STOP_AT=point, wait=False)
    run_id = flows.whole.dispatch()
    wait_for(lambda: notes("stopped"))
    first.signal_group(fault)
    deployed.worker(wait=False)

    assert result_of(run_id, timeout=60) == 30
    if fault == signal.SIGSTOP:
        release("stopped")
        first.signal_group(signal.SIGCONT)
        wait_for(lambda: "its result was dropped" in first.log)
    assert (notes("calls"), len(effects()), len(all_runs(job="flow:square"))) == (["1"], 1, 5)
    assert run(run_id).state == "done"


def test_worker_that_stops_when_empty_takes_a_workflow_to_its_end(site):
    create_effects()
    run_id = flows.whole.dispatch()
    assert site.run("taskflow", "queue:work", "--stop-when-empty", "--threads", 1).returncode == 0
    assert result_of(run_id, timeout=0) == 30


def test_workflows_that_catch_everything_never_catch_a_cut_connection(deployed, proxy):
    create_effects()
    deployed.worker(threads=8, DATABASE_URL=proxy.url(settings().database_url))
    ids = flows.catching.using().dispatch_many({"number": each} for each in range(60))
    for reached in range(1, len(ids), 6):
        wait_for(lambda: len(effects()) >= reached)  # noqa: B023
        proxy.cut()

    assert {result_of(each, timeout=60) for each in ids} == {"paid"}
    assert ([run_id for run_id, _ in effects()], len(all_runs(job="flow:square"))) == (ids, len(ids))
