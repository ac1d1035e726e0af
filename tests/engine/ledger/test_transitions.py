"""Races, as ordered steps on a real database."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from taskflow import clock, job, result_of
from taskflow.base.errors import Refused
from taskflow.database import reading, transaction
from taskflow.history import RunFilter
from taskflow.ledger import leases, retention
from taskflow.ledger.claims import Ending, Timing
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.outcomes import finish_all
from taskflow.ledger.pauses import MAINTENANCE, clear_pause, queue_pause, set_pause
from taskflow.ledger.retention import prune_history
from taskflow.ledger.tables import attempts as attempts_table
from taskflow.operations import bulk, control
from taskflow.worker.rescue import rescue
from tests.support.ledger import all_runs, attempts, change, claim, end, expire_leases, run

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def work():
    @job("work", tries=4, backoff=[10, 60])
    def work() -> None:
        pass

    work.on_failure(lambda error: None)
    return work


def act(action, run_id):
    with transaction() as db:
        action(db, run_id)


def failed(work, **options):
    run_id = work.using(**options).dispatch()
    end(claim(run_id), Ending.PERMANENT, "Broken")
    return run_id


def test_only_one_claim_wins(work):
    run_id = work.dispatch()
    first = claim(run_id)
    assert claim(run_id) is None
    end(first)
    assert claim(run_id) is None
    assert (run(run_id).state, run(run_id).attempt) == ("done", 1)


def test_worker_that_lost_its_lease_cannot_finish(work):
    lease = Lease(WORKER)
    lease.renew()
    first = claim(work.dispatch(), lease.id)
    assert rescue() == [], "slow is not dead"
    expire_leases()
    assert rescue() == [first]
    second = claim(first.run_id)

    assert end(first) is None
    assert end(first, Ending.PERMANENT, "Late") is None
    with transaction() as db:
        assert finish_all(db, [([first], Timing(0, 0), None)]) == set()
        both = [([second], Timing(0, 0), None), ([first], Timing(0, 0), '{"value":"late"}')]
        assert finish_all(db, both) == {(first.run_id, 2)}
    assert [each.ending for each in attempts(first.run_id)] == ["lost", "done"]
    assert result_of(first.run_id) is None
    assert len(all_runs()) == 1, "and no hook was queued"


def test_backoff_follows_its_list_and_the_last_failure_queues_the_hook(work):
    run_id, waits = work.dispatch(), []
    while end(claim(run_id), Ending.FAILED, "Broken") == "queued":
        waits.append((run(run_id).run_at - attempts(run_id)[-1].finished_at).total_seconds())
    assert waits == pytest.approx([10.75, 64.5, 64.5], rel=0.1)
    assert [(each.job, each.state, each.hook_of) for each in all_runs()] == [
        ("work", "failed", None),
        ("work:on_failure", "queued", run_id),
    ]


def test_handing_back_costs_no_try_and_keeps_the_runs_place(work):
    run_id = work.dispatch()
    place = run(run_id).run_at
    for _ in range(6):
        assert end(claim(run_id), Ending.HANDED_BACK, "Shutdown") == "queued"
    assert (run(run_id).attempt, run(run_id).failures, run(run_id).run_at) == (6, 0, place)


def test_cancel_fences_the_running_attempt(work):
    running = claim(work.dispatch())
    act(control.cancel, running.run_id)
    assert end(running) is None
    assert (run(running.run_id).state, run(running.run_id).reason) == ("cancelled", "Cancelled by an operator.")
    with pytest.raises(Refused, match="is cancelled"):
        act(control.cancel, running.run_id)


def test_retry_restores_the_tries_and_withdraws_the_hook(work):
    run_id = failed(work)
    act(control.retry, run_id)
    again, hook = all_runs()
    assert (again.state, again.failures, again.attempt, hook.state) == ("queued", 0, 1, "cancelled")
    with pytest.raises(Refused, match="has been retried"):
        act(control.retry, hook.id)


def test_retrying_all_goes_past_a_refusal(work):
    blocked, free = failed(work, unique="key"), failed(work)
    work.using(unique="key").dispatch()
    success, refusal = bulk.apply_to_all(control.retry, RunFilter(state="failed"))
    assert ("unique key" in str(refusal), success) == (True, None)
    assert (run(blocked).state, run(free).state) == ("failed", "queued")


def test_forget_waits_for_the_hook_and_ids_are_never_reused(work):
    run_id = failed(work)
    with pytest.raises(Refused, match="hook"):
        act(control.forget, run_id)
    end(claim(run_id + 1), Ending.PERMANENT, "Broken")
    act(control.forget, run_id + 1)
    act(control.forget, run_id)
    assert all_runs() == []
    assert work.dispatch() > run_id + 1


def test_prune_keeps_live_runs_and_keeps_failures_longer(work, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    long_ago = clock.now() - timedelta(days=99)

    def ended(state, days):
        run_id = work.dispatch()
        end(claim(run_id), Ending.FAILED, "Once")
        change(run_id, state=state, finished_at=clock.now() - timedelta(days=days))
        return run_id

    for state, days in [("done", 8)] * 5 + [("cancelled", 8), ("skipped", 8), ("failed", 31)]:
        ended(state, days)
    kept = [ended("done", 6), ended("failed", 29), work.dispatch()]
    change(kept[-1], created_at=long_ago, run_at=long_ago)

    assert prune_history(days=7, failed_days=30) == 8
    assert [each.id for each in all_runs()] == kept
    with reading() as db:
        assert sorted(db.scalars(select(attempts_table.c.run_id))) == kept[:2]


def test_queued_run_says_what_it_waits_for(work):
    run_id = work.dispatch()
    assert run(run_id).reason == "Waits because no worker serves the queue default."
    Lease(WORKER, {"queues": None, "jobs": ["other"]}).renew()
    assert run(run_id).reason == "Waits for a worker that knows the job work."
    able = Lease(WORKER, {"queues": ["default"], "jobs": ["work"], "threads": 1})
    able.renew()
    assert run(run_id).reason == "A thread is free for it, and no worker has taken it yet."
    claim(work.dispatch(), able.id)
    assert run(run_id).reason == "Waits for a free thread."
    for switch, words in {MAINTENANCE: "maintenance", queue_pause("default"): "is paused"}.items():
        act(set_pause, switch)
        assert words in run(run_id).reason
        act(clear_pause, switch)
    end(claim(run_id), Ending.FAILED, "KeyError", error="'x'")
    assert run(run_id).reason.startswith("Waits until ")
    assert run(run_id).reason.endswith("Attempt 1: KeyError: 'x'")


def test_lease_judges_others_only_after_half_a_lease_of_its_own_renewals(monkeypatch):
    seconds = [1000.0]
    monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: seconds[0]))
    lease = Lease(WORKER)

    def judges_after(pause):
        seconds[0] += pause
        lease.renew()
        return lease.may_judge

    assert [judges_after(pause) for pause in (0, 3, 3, 3)] == [False, False, False, True]
    assert [judges_after(pause) for pause in (20, 3, 3, 3)] == [False, False, False, True], "as after an outage"


def test_broken_callback_refuses_a_retry_but_never_a_cancel(work):
    work.on_retry(lambda db: 1 / 0)
    work.on_cancel(lambda db: 1 / 0)
    run_id = work.dispatch()
    act(control.cancel, run_id)
    assert (run(run_id).state, "ZeroDivisionError" in run(run_id).reason) == ("cancelled", True)
    with pytest.raises(Refused, match="ZeroDivisionError"):
        act(control.retry, run_id)
    assert run(run_id).state == "cancelled"
