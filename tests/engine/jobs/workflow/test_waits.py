from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest

from taskflow import clock, current_run, job, result_of, send_signal
from taskflow.base.errors import BadInput, NotFound
from taskflow.database import transaction
from taskflow.hosting.keys import generate_key
from tests.support.ledger import run
from tests.support.site import configure


@pytest.fixture
def approval():
    @job("approval", tries=1, concurrency=1)
    def approval():
        answer = current_run().wait_for("approved", timeout=3600)
        current_run().sleep("cool-off", timedelta(days=30))
        return answer

    return approval


def finish(worker, run_id):
    worker.work()
    assert "Sleeps in 'cool-off'" in run(run_id).reason
    worker.end_the_wait(run_id)
    worker.work()
    return result_of(run_id, timeout=0)


def test_suspended_run_holds_no_thread_message_try_or_place_and_says_what_it_waits_for(
    postgres, redis, worker, approval
):
    ids = [approval.using(expires=600).dispatch() for _ in range(3)]
    assert worker.work() == ids

    for waiting in map(run, ids):
        assert (waiting.state, waiting.failures, waiting.expires_at) == ("suspended", 0, None)
        assert waiting.reason == f"Waits for the signal 'approved' until {clock.iso(waiting.run_at)}."
    assert [key for key in redis.client.scan_iter() if redis.client.type(key) == b"zset"] == []


def test_signal_counts_once_whether_it_comes_early_or_in_time(database, worker, approval):
    early, timely = approval.dispatch(), approval.dispatch()
    assert (send_signal(early, " Approved", "first"), send_signal(early, "approved", "second")) == (True, False)
    worker.work()
    assert send_signal(timely, "other")
    worker.work()
    assert (send_signal(timely, "approved", 0), send_signal(timely, "approved", 1)) == (True, False)

    assert (finish(worker, early), finish(worker, timely)) == ("first", 0)
    assert not send_signal(early, "after-the-end")


def test_signal_that_comes_as_the_run_suspends_wakes_it(database, worker):
    @job("flow")
    def flow():
        try:
            return current_run().wait_for("go")
        finally:
            send_signal(current_run().id, "go")

    run_id = flow.dispatch()
    assert (worker.work(), result_of(run_id, timeout=0)) == ([run_id] * 2, True)


def test_late_signal_changes_no_replay(database, worker, approval):
    run_id = approval.dispatch()
    worker.work()
    worker.end_the_wait(run_id)
    assert not send_signal(run_id, "approved"), "although no worker has seen the timeout yet"
    worker.work()
    assert not send_signal(run_id, "approved")
    assert finish(worker, run_id) is None


def test_signal_joins_the_callers_transaction(database, worker, approval):
    run_id = approval.dispatch()
    worker.work()
    with suppress(KeyError), transaction():
        send_signal(run_id, "approved", "rolled back")
        raise KeyError
    assert worker.work() == []
    with transaction() as db:
        send_signal(run_id, "approved", "kept", db=db)
    assert finish(worker, run_id) == "kept"


def test_bad_signal_is_refused(approval):
    run_id = approval.dispatch()
    for arguments in (("",), ("go", object()), ("go", "x" * 1_000_000)):
        with pytest.raises(BadInput):
            send_signal(run_id, *arguments)
    with pytest.raises(NotFound):
        send_signal(2**70, "go")


def test_doctor_finds_a_suspended_run_whose_key_is_gone(worker, approval, taskflow):
    run_id = approval.dispatch()
    worker.work()
    configure(APP_KEY=generate_key())
    assert f"such as run {run_id}: no key decrypts" in taskflow("doctor", code=1)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "cannot be null"),
        (10**5000, "too many digits"),
        ([10**5000], "too many digits"),
        ({"sum": Decimal(5)}, "Decimal"),
        ([{1: 2}], "keys are text"),
    ],
    ids=type,
)
def test_signal_that_would_arrive_as_something_else_is_refused(approval, value, cause):
    with pytest.raises(BadInput, match=cause):
        send_signal(approval.dispatch(), "approved", value)


def test_signal_to_a_run_that_has_ended_is_not_kept_for_its_retry(worker, approval, operate):
    operate("cancel", run_id := approval.dispatch())
    assert not send_signal(run_id, "approved")
    operate("retry", run_id)
    worker.work()
    assert "Waits for the signal" in run(run_id).reason


def test_answer_to_a_signal_of_another_name_says_what_the_run_waits_for(worker, approval, taskflow):
    run_id = approval.dispatch()
    worker.work()
    assert "waits for 'approved', so 'aproved' is kept" in taskflow("runs:signal", run_id, "aproved")
    assert "cannot be null" in taskflow("runs:signal", run_id, "approved", "null", code=2)
    assert "too many digits" in taskflow("runs:signal", run_id, "approved", "9" * 5000, code=2)


def test_first_of_several_signals_counts_and_each_is_given_once(database, worker):
    @job("flow")
    def flow():
        return [current_run().wait_for_any(f"round-{n}", ["Approved", "changes", "rejected"], 60) for n in range(3)]

    run_id = flow.dispatch()
    worker.work()
    assert (send_signal(run_id, "changes", "shorter"), send_signal(run_id, "approved")) == (True, True)
    worker.work()
    assert "Waits for the signal 'rejected' until" in run(run_id).reason
    worker.end_the_wait(run_id)
    worker.work()
    assert result_of(run_id, timeout=0) == [("changes", "shorter"), ("approved", True), None]
