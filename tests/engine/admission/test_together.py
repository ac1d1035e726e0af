"""The policies, together with each other and with the engine's other features."""

from types import SimpleNamespace

import pytest
from sqlalchemy import delete

from taskflow import Limit, Postpone, broker, current_run, job, result_of
from taskflow.database import transaction
from taskflow.database.schema import db_now
from taskflow.ledger import outcomes, shared_limits
from taskflow.ledger.claims import Ending
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.limit_tables import starts
from taskflow.ledger.starts import mend_sums
from taskflow.ledger.tables import leases
from taskflow.operations import control
from taskflow.schedule import operations, schedule
from taskflow.worker import completer
from taskflow.worker.runners import shut_down
from taskflow.worker.scope import Scope
from taskflow.worker.until_empty import _anything_left
from tests.support.ledger import admit, all_runs, change, claim, end, run
from tests.support.site import configure

CRM, MAIL = Limit("crm", concurrency=1), Limit("mail", concurrency=1)


def work(worker, rounds=6):
    for _ in range(rounds):
        worker.execute(*worker.take().values())
    worker.store()


def states(name=None):
    return [each.state for each in all_runs(job=name)]


def pause(name):
    with transaction() as db:
        shared_limits.change(db, name, paused_at=db_now())


class TestRunUnderTwoLimits:
    def jobs(self, mail=MAIL):
        limits = {"both": [CRM, mail], "crm": [CRM], "mail": [mail]}
        found = [job(name, limits=its)(lambda: None) for name, its in limits.items()]
        Lease(WORKER, {"queues": None, "jobs": list(limits)}).renew()
        return found

    def test_it_does_not_starve_while_others_keep_each_busy(self, database):
        both, *rivals = self.jobs()
        for each in rivals:
            each.using().dispatch_many([{}] * 5)
        at_work = list(map(claim, sorted(admit(both), reverse=True)))
        change(starved := both.dispatch(), run_at=db_now(-60))
        end(at_work.pop())
        assert admit(both) == []
        end(at_work.pop())
        assert admit(both) == [starved]
        end(claim(starved))
        assert len(admit(both)) == 2

    @pytest.mark.parametrize("obstacle", ["rate", "pause", "no worker", "an earlier run"])
    def test_no_place_is_kept_while_it_waits_for_something_else(self, obstacle):
        both, crm, mail = self.jobs(Limit("mail", rate="1/day") if obstacle == "rate" else MAIL)
        mail.dispatch()
        admit(both)
        change(both.dispatch(), run_at=db_now(-60))
        change(other := crm.dispatch(), run_at=db_now(-99 if obstacle == "an earlier run" else 0))
        if obstacle == "pause":
            pause("mail")
        if obstacle == "no worker":
            with transaction() as db:
                db.execute(delete(leases))
        assert admit(both) == [other]


def test_late_start_does_not_pass_a_pause_of_its_limit(database, parts):
    run_id, worker = job("push", limits=[CRM])(lambda: None).dispatch(), parts()
    messages = worker.take()
    pause("crm")
    worker.stand_still()
    worker.execute(*messages.values())
    work(worker, 2)
    assert (list(messages), run(run_id).state, run(run_id).attempt) == ([run_id], "queued", 0)


def test_step_postpones_its_workflows_limit(parts):
    def call():
        raise Postpone("429", seconds=60, limit=CRM)

    job("flow", limits=[CRM])(lambda: current_run().step("call", call)).using().dispatch_many([{}] * 2)
    work(parts(), 3)
    assert [(each.state, each.attempt, each.failures) for each in all_runs()] == [("queued", 1, 0), ("queued", 0, 0)]


def test_starts_that_an_older_worker_has_deleted_stop_counting(database, parts):
    job("work", rate="2/day")(lambda: None).using().dispatch_many([{}] * 5)
    work(worker := parts(), 2)
    with transaction() as db:
        db.execute(delete(starts).where(starts.c.id == 1))
        mend_sums(db)
        mend_sums(db)
    work(worker, 3)
    assert states().count("done") == 3


class TestStopWhenEmpty:
    def is_empty(self):
        return not _anything_left(SimpleNamespace(scope=Scope(1, ()), lease=SimpleNamespace(details={"launcher": "a"})))

    @pytest.mark.parametrize("how", [{"ending": Ending.PERMANENT}, {"ending": Ending.HANDED_BACK, "delay": 600}])
    def test_it_leaves_the_runs_of_a_held_key(self, database, how):
        apply = job("apply", order_key="account")(lambda account: None)
        first, _ = apply.dispatch(1), apply.dispatch(1)
        assert not self.is_empty()
        end(claim(first), reason="No", **how)
        assert self.is_empty()

    def test_it_leaves_the_runs_of_a_stopped_limit(self, database):
        push = job("push", limits=[Limit("a_b", concurrency=1).by("account")])(lambda account: None)
        job("other", limits=[Limit("a-b")])(lambda: None)
        key = (claimed := claim(push.dispatch(1))).keys.partition("=")[2]
        end(claimed, Ending.HANDED_BACK, "Later")
        pause("a-b")
        for seconds, is_empty in ((5, False), (600, True)):
            with transaction() as db:
                shared_limits.postpone(db, {("a_b", key): seconds})
            assert self.is_empty() == is_empty
        push.dispatch(2)
        assert not self.is_empty()
        pause("a_b")
        assert self.is_empty()


class TestOrder:
    def test_runs_from_before_the_job_had_any_policy_are_not_passed(self, parts):
        older = job("apply")(lambda account: None).dispatch(1)
        del broker.actors["apply"]
        job("apply", order_key="account")(lambda account: None).dispatch(1)
        worker = parts()
        assert [each for _ in range(3) for each in worker.take()] == [older]

    def test_failed_part_that_its_workflow_has_survived_can_give_up_its_key(self, parts):
        apply = job("apply", order_key="account", tries=1)(lambda account, amount: 1 / amount)

        @job("flow")
        def flow():
            current_run().gather("bad", [apply.part(1, 0)], allow_failures=True)
            current_run().call("good", apply.part(1, 1))

        flow.dispatch()
        work(worker := parts())
        assert states() == ["suspended", "failed", "queued"]
        with transaction() as db:
            control.forget(db, 2)
        work(worker)
        assert states() == ["done", "failed", "done"]

    @pytest.mark.processes
    def test_sync_driver_keeps_it(self):
        configure(QUEUE_CONNECTION="sync")
        effects = []

        @job("apply", order_key="account", tries=1)
        def apply(account: int, number: int):
            if number == 1:
                apply.dispatch(account, 2)
            assert (number, current_run().attempt) != (3, 1)
            effects.append(number)

        ids = [apply.dispatch(1, each) for each in (1, 3, 4)]
        assert effects == [1, 2]
        with transaction() as db:
            control.retry(db, ids[1])
        assert effects == [1, 2, 3, 4]


class TestBatch:
    @pytest.mark.parametrize("tries", [(1, 3), (3, 1)])
    def test_run_with_one_try_never_starts_twice_and_the_others_do(self, parts, tries):
        index = job("index", batch=2)(lambda items: None)
        for each in tries:
            index.using(tries=each).dispatch(each)
        [message] = (worker := parts()).take().values()
        message.args[0].has_started = True
        shut_down(message.args[0])
        worker.store()
        assert states() == [{1: "failed", 3: "queued"}[each] for each in tries]
        assert "one try" not in run(1 + tries.index(3)).reason

    def test_ending_that_cannot_be_stored_fails_only_its_run(self, parts, monkeypatch):
        def end_attempts(db, endings, **options):
            assert "unstorable" not in [each.outcome.error for each in endings]
            return as_it_is(db, endings, **options)

        as_it_is = outcomes.end_attempts
        for module in (outcomes, completer):
            monkeypatch.setattr(module, "end_attempts", end_attempts)
        index = job("index", batch=3)(lambda items: [None, ValueError("unstorable"), None])
        index.using().dispatch_many({"items": each} for each in range(3))
        work(parts(), 3)
        assert [(each.state, each.attempt) for each in all_runs()] == [("done", 1), ("failed", 1), ("done", 1)]

    def test_parts_of_several_workflows_share_one_and_wake_them_all(self, parts):
        calls = []

        @job("double", batch=9)
        def double(items: list[int]) -> list[int]:
            calls.append(items)
            return [2 * each for each in items]

        flow = job("flow")(lambda number: current_run().call("double", double.part(number)))
        ids, worker = [flow.dispatch(each) for each in (1, 2)], parts()
        work(worker, 1)
        worker.execute(*worker.take().values())
        worker.store()
        worker.pipeline.waker._rested_at = 0
        assert sorted(each.id for each in worker.pipeline.waker.follow_up()) == ids
        work(worker, 2)
        assert (calls, list(map(result_of, ids))) == ([[1, 2]], [2, 4])

    def test_keys_and_expiry_hold_for_each_of_its_runs(self, parts):
        calls = []
        index = job("index", batch=9)(lambda items: calls.append(items))
        for number, chosen in enumerate([{"unique": "a"}] * 2 + [{"debounce": "b"}] * 2 + [{"expires": 60}, {}]):
            run_id = index.using(**chosen).dispatch(number)
            change(run_id, **{"expires_at" if "expires" in chosen else "run_at": db_now(-1)})
        work(parts(), 2)
        assert calls == [[0, 3, 5]]


@pytest.mark.parametrize("options", [{"batch": 9}, {"order_key": "items"}], ids=str)
def test_undos_and_the_runs_of_an_entry_go_one_by_one(no_entries, parts, options):
    calls = []
    each = job("each", **options)(lambda items: calls.append(items))

    @job("flow", tries=1)
    def flow():
        for number in (1, 2):
            current_run().undo(f"undo {number}", each.part(number))
        raise ValueError

    schedule.job(each, items=3).name("entry").yearly()
    flow.dispatch()
    work(worker := parts())
    for _ in range(2):
        operations.trigger("entry")
    work(worker)
    assert calls == [[number] if "batch" in options else number for number in (2, 1, 3, 3)]
