import pytest
from sqlalchemy.orm import Session

from taskflow import BadInput, Refused, current_run, job
from taskflow.database import engine, transaction
from taskflow.database.schema import db_now
from taskflow.hosting import settings
from taskflow.hosting.keys import generate_key
from taskflow.ledger.claims import Ending, Wait
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.retention import prune_history
from taskflow.ledger.tables import runs
from taskflow.monitoring.findings import other_findings
from taskflow.operations import control
from taskflow.worker.inline import run_by_hand
from tests.support.ledger import admit, all_runs, change, claim, count_runs, end, run
from tests.support.parts import Parts
from tests.support.site import configure


@pytest.fixture
def apply():
    return job("apply", order_key="account", backoff=0)(lambda account, amount=0: None)


def operate(action, run_id):
    with transaction() as db:
        action(db, run_id)


def held_keys():
    return [each.cause for each in other_findings() if each.key == "order"]


def test_keys_runs_go_one_at_a_time_and_a_retry_keeps_its_turn(database, apply):
    first, second, other = apply.dispatch(1), apply.dispatch(1), apply.dispatch(2)
    assert admit(apply) == [first, other]
    end(claim(first), Ending.FAILED, "Broken")
    assert admit(apply) == [first]
    attempt = claim(first)
    assert admit(apply) == []
    end(attempt)
    assert admit(apply) == [second]


@pytest.mark.parametrize("how", [{"delay": 60}, {"ending": Ending.SUSPENDED, "wait": Wait(gathering=1)}])
def test_run_that_waits_holds_those_behind_it_and_they_say_so(database, apply, how):
    Lease(WORKER, {"queues": None, "jobs": ["apply"]}).renew()
    first, second = apply.dispatch(1), apply.dispatch(1)
    admit(apply)
    end(claim(first), **{"ending": Ending.HANDED_BACK, "reason": "Later"} | how)
    assert admit(apply) == []
    assert run(second).reason.startswith(f"Waits behind run {first}, which has its order key and is ")


@pytest.mark.parametrize("action", [control.retry, control.forget])
def test_failed_run_holds_its_key_with_an_alert_until_an_operator_acts(database, apply, action):
    first = apply.dispatch(1)
    admit(apply)
    end(claim(first), Ending.PERMANENT, "Broken")
    assert held_keys() == []
    second = apply.dispatch(1)
    change(first, finished_at=db_now(-99 * 86400))
    prune_history(days=1, failed_days=1)
    assert (admit(apply), f"In run {first}: Broken" in held_keys()[0]) == ([], True)
    operate(action, first)
    assert (admit(apply), held_keys()) == ([first if action is control.retry else second], [])


def test_cancelled_run_holds_its_key_until_its_thread_stops_and_its_retry_passes_no_started_one(database, apply):
    (lease := Lease(WORKER)).renew()
    first, second, third = (apply.dispatch(1) for _ in range(3))
    admit(apply)
    claim(first, lease.id)
    with transaction() as db:
        control.cancel_tree(db, first, "No")
    assert admit(apply) == []
    lease.release()
    assert admit(apply) == [second]
    operate(control.retry, first)
    end(claim(second), Ending.FAILED, "Broken")
    assert admit(apply) == [second]
    end(claim(second))
    assert (admit(apply), run(third).state) == ([first], "queued")


def test_run_whose_transaction_commits_late_does_not_come_between_anothers_attempts(postgres, apply):
    with Session(engine()) as slow:
        late = apply.using(db=slow).dispatch(1)
        early = apply.using(at_once=True).dispatch(1)
        assert admit(apply) == [early]
        slow.commit()
    assert (late < early, admit(apply)) == (True, [])
    end(claim(early), Ending.FAILED, "Broken")
    assert admit(apply) == [early]


def test_order_holds_through_a_rotation_of_the_key(database, apply):
    first = apply.dispatch(1)
    configure(APP_KEY=generate_key(), APP_PREVIOUS_KEYS=settings().app_key)
    second = apply.dispatch(1)
    assert admit(apply) == [first]
    end(claim(first))
    assert admit(apply) == [second]


def test_runs_from_before_the_job_had_an_order_key_join_its_line(database, apply):
    ids = [apply.dispatch(1) for _ in range(3)]
    for each in ids[:2]:
        change(each, order_key=None)
    parts = Parts()
    assert [list(parts.take()) for _ in range(3)] in ([[], ids[:1], []], [ids[:1], [], []])


def test_what_contradicts_order_is_refused(apply):
    for chosen in ({"priority": 1}, {"debounce": "a"}):
        with pytest.raises(BadInput, match="would pass earlier runs"):
            apply.using(**chosen)
    with pytest.raises(BadInput, match="cannot be a batch"):
        job("both", order_key="items", batch=2)(lambda items: None)


@pytest.mark.processes
class TestInTheCaller:
    def test_command_does_not_pass_a_waiting_run(self, apply):
        first = apply.dispatch(1)
        with pytest.raises(Refused, match=f"Run {first} has this order key"):
            run_by_hand(apply, {"account": 1}, lambda _: None)
        assert run(run_by_hand(apply, {"account": 2}, lambda _: None)).state == "done"

    def test_ledger_of_a_test_keeps_order(self, ledger):
        effects = []

        @job("apply", order_key="account")
        def apply(account: int, number: int):
            assert (number, current_run().attempt) != (1, 1)
            effects.append(number)

        apply.using().dispatch_many({"account": 1, "number": each} for each in (1, 2, 3))
        ledger.advance(seconds=5, allow_failures=True)
        assert effects == [1, 2, 3]

    @pytest.mark.parametrize(
        ("keys", "states"),
        [([(1, 1)], ["failed"]), ([(1, 2)], ["done", "done"]), ([(1, 2), (2, 1)], ["suspended", "failed", "queued"])],
    )
    def test_part_that_would_wait_for_its_own_workflow_is_refused(self, ledger, keys, states):
        @job("move", order_key="account")
        def move(account: int, to: int | None = None):
            if to:
                current_run().call("other side", move.part(to))

        for each in keys:
            move.dispatch(*each)
        ledger.work(allow_failures=True)
        assert [each.state for each in all_runs()] == states
        assert all("would wait for ever" in each.reason for each in all_runs(state="failed"))


@pytest.mark.parametrize(("options", "is_passed_on"), [({}, True), ({"concurrency": 5}, False)])
def test_end_of_a_run_lets_in_the_next_of_its_key_unless_a_limit_has_a_say(database, options, is_passed_on):
    apply = job("apply", order_key="account", **options)(lambda account: None)
    worker, (_, second, third) = Parts(), [apply.dispatch(7) for _ in range(3)]
    worker.execute(*worker.take().values())
    worker.store()
    assert [count_runs(runs.c.id == each, ~runs.c.awaits_limit) for each in (second, third)] == [is_passed_on, 0]
    assert list(worker.take()) == [second]
