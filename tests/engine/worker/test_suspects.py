from datetime import timedelta

import time_machine

from taskflow import clock
from taskflow.ledger.claims import Ending
from taskflow.monitoring.findings import current_findings
from tests.support.jobs import quick
from tests.support.ledger import change, claim, end, run


def suspect(tries):
    run_id = quick.dispatch()
    change(run_id, tries=tries)
    end(claim(run_id), Ending.LOST, "Lost")
    return run_id


def test_run_that_lost_a_worker_starts_only_in_a_quarantine(database, parts):
    lost, ordinary = suspect(3), quick.dispatch()
    worker, quarantine = parts(), parts(quarantine=True)
    assert "apart from other work" in run(lost).reason
    assert list(quarantine.take()) == [lost]
    assert (list(worker.take()), worker.asked_for_quarantine) == ([ordinary], False)
    suspect(3)
    assert (worker.take(), worker.asked_for_quarantine) == ({}, True)


def test_single_thread_needs_no_quarantine(parts):
    lost, worker = suspect(3), parts(threads=1)
    assert (list(worker.take()), worker.asked_for_quarantine) == ([lost], False)


def test_last_try_has_the_quarantine_to_itself(database, parts):
    last, other_last, spare, quarantine = suspect(2), suspect(2), [suspect(3), suspect(3)], parts(quarantine=True)
    together = quarantine.take()
    assert (list(together), quarantine.take()) == (spare, {})
    quarantine.execute(*together.values())
    alone = quarantine.take()
    suspect(3)
    assert (list(alone), quarantine.take(), run(other_last).state) == ([last], {}, "queued")


def test_run_that_fails_in_the_ordinary_way_is_no_longer_suspected(parts):
    run_id = suspect(5)
    change(run_id, backoff=[0])
    end(claim(run_id), Ending.FAILED, "KeyError")
    assert list(parts().take()) == [run_id]


def test_run_that_waits_long_for_a_quarantine_is_a_finding(parts):
    _, waiting, quarantine = suspect(2), suspect(2), parts(quarantine=True)
    quarantine.take()
    for seconds, causes in ((20, []), (31, [f"wait for others that did to end: run {waiting}."])):
        with time_machine.travel(clock.now() + timedelta(seconds=seconds)):
            assert [each.cause.split("and ")[1] for each in current_findings() if each.key == "quarantine"] == causes
