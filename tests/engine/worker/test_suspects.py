"""Who pays for a lost worker, and beside whom such a run starts again."""

from datetime import timedelta

import pytest
import time_machine

from taskflow import clock
from taskflow.database import transaction
from taskflow.ledger.claims import Ending
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.tables import runs
from taskflow.monitoring.findings import current_findings
from taskflow.worker import rescue as rescuing
from taskflow.worker.keeper.verdict import of_exit
from taskflow.worker.rescue import rescue
from tests.support.jobs import quick, slow_export
from tests.support.ledger import change, claim, count_runs, end, expire_leases, run


def suspect(job=quick, **columns):
    change(run_id := job.dispatch(), suspect=True, **columns)
    return run_id


def lose(*ids, verdict=None, **details):
    """With no verdict, their keeper has gone too, as when a container is killed."""
    lease = Lease(WORKER, {"threads": 2, **details})
    lease.renew()
    for each in ids:
        claim(each, lease.id)
    if verdict:
        with transaction() as db:
            db.execute(lease.ending(), {"given_cause": verdict.cause, "given_blameless": False})
    expire_leases()
    rescue()
    marks = (runs.c.suspect, runs.c.quarantined)
    return [(run(each).failures, sum(count_runs(runs.c.id == each, it) for it in marks)) for each in ids]


def test_suspect_pays_for_a_lost_container_again_only_once_it_was_the_only_one():
    run_id = quick.dispatch()
    assert [lose(run_id) for _ in range(3)] == [[(1, 1)], [(1, 2)], [(2, 2)]]


def test_run_with_a_process_of_its_own_pays_nothing_when_only_the_workers_dies():
    ids = suspect(), slow_export.dispatch(), quick.dispatch()
    assert lose(*ids, verdict=of_exit(-11), isolated_jobs=[slow_export.name]) == [(0, 1), (0, 0), (1, 1)]


@pytest.mark.parametrize(("number", "losses"), [(2, [(1, 1)]), (3, [(1, 0), (2, 0), (2, 1)])])
def test_crowd_of_async_runs_goes_back_to_the_loop_until_it_would_fail(number, losses):
    ids = quick.using().dispatch_many([{}] * number)
    assert [lose(*ids, async_jobs=[quick.name]) for _ in losses] == [[each] * number for each in losses]


def test_crowd_is_counted_for_its_whole_process_however_it_is_batched(database, monkeypatch):
    monkeypatch.setattr(rescuing, "_ABANDONED", rescuing._ABANDONED.limit(2))
    ids, lease = quick.using().dispatch_many([{}] * 5), Lease(WORKER, {"threads": 2, "async_jobs": [quick.name]})
    lease.renew()
    for run_id in ids:
        claim(run_id, lease.id)
    expire_leases()
    assert [len(rescue()) for _ in range(3)] == [2, 2, 1]
    assert count_runs(runs.c.suspect) == 0


def test_suspects_go_first_and_leave_slow_queues_their_share(database, parts):
    ordinary, exports, lost = quick.dispatch(), [suspect(slow_export) for _ in range(3)], suspect()
    worker = parts(threads=3)
    taken = worker.take()
    assert (list(taken), run(ordinary).state) == ([*exports[:2], lost], "queued")


def test_run_in_quarantine_is_the_only_suspect_on_its_host(database, parts):
    first, second, other = suspect(quarantined=True), suspect(quarantined=True), suspect()
    worker, sibling = parts(), parts()
    taken = worker.take()
    assert (list(taken), sibling.take()) == ([other], {})
    worker.execute(*taken.values())
    assert list(worker.take()) == [first]
    later, ordinary = suspect(), quick.dispatch()
    assert list(sibling.take()) == [ordinary]
    assert all("lost a worker" in run(each).reason for each in (second, later))
    change(first, worker="another-host:1:a")
    assert list(sibling.take()) == [later]


def test_suspect_gets_a_thread_in_a_drain_that_prefetches(parts):
    quick.using().dispatch_many([{}] * 200)
    worker, lost = parts(threads=1, prefetch=8), None
    for number in range(30):
        lost = suspect() if number == 10 else lost
        worker.execute(*worker.take().values())
    assert run(lost).state == "done"


def test_run_that_fails_in_the_ordinary_way_is_no_longer_suspected():
    end(claim(suspect(quarantined=True)), Ending.FAILED, "KeyError")
    assert count_runs(runs.c.suspect | runs.c.quarantined) == 0


def test_run_that_waits_long_for_a_quarantine_is_a_finding(parts):
    _, waiting, worker = suspect(quarantined=True), suspect(quarantined=True), parts()
    end(claim(waiting), Ending.LOST, "Lost", suspect=True)
    worker.take()
    for seconds, causes in ((20, []), (31, [f"wait for others that did to end: run {waiting}."])):
        with time_machine.travel(clock.now() + timedelta(seconds=seconds)):
            assert [each.cause.split("and ")[1] for each in current_findings() if each.key == "quarantine"] == causes
