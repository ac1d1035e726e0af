"""Order, shared limits and batches, with real workers."""

from importlib import import_module

from tests.support.jobs import create_effects, effects, notes, release
from tests.support.ledger import all_runs
from tests.support.site import configure
from tests.support.waiting import wait_for

JOBS = "tests.support.policy_jobs"


def test_order_a_shared_limit_and_a_batch_hold_through_a_kill(deployed):
    jobs = import_module(JOBS)  # only here, so that no other test has its limit
    configure(TASKFLOW_MODULES=JOBS, LEASE_SECONDS=3)
    create_effects()
    jobs.apply.using().dispatch_many({"account": 1, "number": each} for each in (1, 2, 3))
    jobs.index.using().dispatch_many({"items": each} for each in (4, 5, 6))
    first = deployed.worker()
    wait_for(lambda: len(notes("crm")) == 2)
    jobs.apply.dispatch(2, 7)
    jobs.index.using(queue="other").dispatch(8)  # whose batch never fills
    second = deployed.ready(deployed.start("taskflow", "queue:work", "--stop-when-empty", "-p", 1))
    assert sorted(notes("crm")) == ["[1]", "[4, 5, 6]"]

    first.signal_group()
    first.wait(60)
    release("crm")

    assert second.wait(60) == 0
    assert [(each.state, each.failures) for each in all_runs()] == [("done", it) for it in (1, 0, 0, 1, 1, 1, 0, 0)]
    assert [item for item, _ in effects()] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert [each for each in notes("crm") if each in ("[1]", "[2]", "[3]")] == ["[1]", "[1]", "[2]", "[3]"]
