"""The backend for `django.tasks`, in this process."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from importlib import import_module

import pytest
from asgiref.sync import async_to_sync
from django.db.transaction import atomic
from django.test import override_settings
from django.utils import timezone
from sqlalchemy import delete

from taskflow import RunFailed, job
from taskflow.database import transaction
from taskflow.ledger.claims import Ending
from taskflow.ledger.tables import Cause, runs
from taskflow.operations import control
from tests.support.ledger import all_runs, attempts, claim, count_runs, end, one_attempt, run, work_off

pytest.importorskip("django.tasks", reason="Django 6 has it")

from django.tasks import default_task_backend, signals, task, task_backends
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend, TaskResultDoesNotExist, TaskResultMismatch

OURS = {"BACKEND": "taskflow.django.Backend"}
TASKS = {
    "default": OURS | {"QUEUES": ["default", "Mail"]},
    "patient": OURS | {"QUEUES": [], "OPTIONS": {"tries": 3, "backoff": [0], "timeout": 60}},
    "hasty": OURS | {"OPTIONS": {"timeout": 77}},
}


@pytest.fixture
def shop(make_project):
    return make_project(TASKS=TASKS)


@pytest.fixture
def tasks(shop):
    return import_module("tests.support.django_tasks")


@pytest.fixture
def heard():
    """Each signal, with what its result said then."""
    found, names = [], {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}

    def note(signal, sender, task_result, **_):
        assert sender is type(task_backends["default"])
        found.append((names[signal], task_result.status, [each.exception_class_path for each in task_result.errors]))

    for each in names:
        each.connect(note)
    yield found
    for each in names:
        each.disconnect(note)


def run_id(result):
    return int(result.id.partition("-")[0])


def finished(result):
    work_off()
    result.refresh()
    return result


def test_result_follows_its_run(database, tasks, heard):
    result = tasks.echo.enqueue((1, 2.5), b"bytes", float("inf"), task={1: None}, args="é\0")
    assert (result.status, result.attempts, result.started_at, len(result.id) < 64) == ("READY", 0, None, True)
    assert tasks.echo.get_result(result.id).args == result.args == [[1, 2.5], "bytes", float("inf")]

    assert finished(result).return_value == [result.args, {"task": {"1": None}, "args": "é\0"}]
    its = run(run_id(result))
    assert (its.job, its.tries) == ("task:tests.support.django_tasks.echo", 1)
    assert (result.errors, result.worker_ids) == ([], [its.worker])
    assert (result.enqueued_at, result.finished_at) == (its.created_at, its.finished_at)
    assert result.started_at == result.last_attempted_at == its.started_at
    assert heard == [("enqueued", "READY", []), ("started", "RUNNING", []), ("finished", "SUCCESSFUL", [])]


def test_enqueue_is_in_the_transaction_and_is_seen_there(database, tasks):
    with atomic():
        with suppress(KeyError), atomic():
            dropped = tasks.echo.enqueue(1)
            dropped.refresh()
            raise KeyError
        kept = async_to_sync(tasks.echo.aenqueue)(2)
        assert (async_to_sync(tasks.echo.aget_result)(kept.id).args, count_runs()) == ([2], 0)

    assert [each.id for each in all_runs()] == [run_id(kept)]
    with pytest.raises(TaskResultDoesNotExist):
        dropped.refresh()


def test_priority_queue_and_time_reach_the_run_and_come_back(tasks):
    chosen = tasks.echo.using(priority=-100, queue_name="Mail", run_after=timezone.now() + timedelta(hours=1))
    result = chosen.enqueue()

    its = run(run_id(result))
    assert (its.priority, its.queue, its.run_at) == (-100, "mail", chosen.run_after)
    with override_settings(TASKS={"default": OURS}):  # which no longer has its queue
        assert tasks.echo.get_result(result.id).task == chosen


def test_without_time_zones_times_are_local(tasks):
    with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
        result = tasks.echo.using(run_after=datetime(2100, 1, 1, 9)).enqueue()  # noqa: DTZ001
        result.refresh()

    its = run(run_id(result))
    assert its.run_at == datetime(2100, 1, 1, tzinfo=UTC)
    assert result.enqueued_at == its.created_at.astimezone(UTC).replace(tzinfo=None) + timedelta(hours=9)


def test_failure_has_its_class_and_traceback_and_operators_see_no_password(tasks, heard):
    result = finished(tasks.log_in.enqueue("ana", "hunter2hunter2"))

    [error] = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, tasks.Declined)
    assert "in log_in" in error.traceback
    assert error.traceback.endswith("Declined: ana has not got hunter2hunter2\n")
    assert heard[-1] == ("finished", "FAILED", [error.exception_class_path])
    assert "hunter2" not in f"{run(run_id(result))} {attempts(run_id(result))}"


def test_alias_gives_tries_and_the_context_counts_them(database, tasks, heard):
    result = tasks.flaky.using(backend="patient", queue_name="any", priority=7).enqueue(2)
    one_attempt(run_id(result))
    result.refresh()
    assert (result.status, result.attempts, result.finished_at, result.backend) == ("READY", 1, None, "patient")
    first = result.started_at

    assert finished(result).return_value == [result.id, "RUNNING", 2, 7]
    assert [each.exception_class_path for each in result.errors] == [f"{tasks.__name__}.Declined.Twice"] * 2
    assert (result.attempts, result.started_at, result.last_attempted_at > first) == (3, first, True)
    assert [name for name, *_ in heard] == ["enqueued", "started", "started", "started", "finished"]


def test_async_task_uses_the_orm(shop, tasks, heard):
    shop.Order.objects.create()
    good, bad = tasks.count_orders.enqueue(), tasks.count_orders.enqueue(fail=True)
    work_off()
    async_to_sync(good.arefresh)()

    assert (good.return_value, finished(bad).errors[0].exception_class) == ([1, 1], KeyError)
    assert [each[1:] for each in heard if each[0] == "finished"] == [
        ("SUCCESSFUL", []),
        ("FAILED", ["builtins.KeyError"]),
    ]


@pytest.mark.parametrize(("how", "raised"), [("return an object", TypeError), ("exit", SystemExit)])
def test_what_django_counts_as_a_failure_is_one(tasks, how, raised):
    result = finished(tasks.misbehave.enqueue(how))
    assert (result.status, result.errors[0].exception_class) == ("FAILED", raised)


def test_timeout_is_a_timeout_error(tasks, heard):
    results = [tasks.misbehave.using(backend="hasty").enqueue("hang"), tasks.hang.using(backend="hasty").enqueue()]

    assert [finished(each).errors[0].exception_class for each in results] == [TimeoutError] * 2
    assert all("timed out after 77 s" in each.errors[0].traceback for each in results)
    assert [each[1:] for each in heard if each[0] == "finished"] == [("FAILED", ["builtins.TimeoutError"])] * 2


def test_cancelled_lost_and_retried_runs(tasks):
    cancelled, lost = tasks.echo.enqueue(), tasks.echo.enqueue()
    with transaction() as db:
        control.cancel(db, run_id(cancelled))
    claimed = claim(run_id(lost))
    lost.refresh()
    assert (lost.status, lost.worker_ids) == ("RUNNING", ["a worker"])
    end(claimed, Ending.LOST, "Its worker was lost.", cause=Cause.LOST)

    for result, tried, why in ((cancelled, 0, "ancelled"), (lost, 1, "Its worker was lost.")):
        [error] = finished(result).errors
        assert (result.status, result.attempts, error.exception_class) == ("FAILED", tried, RunFailed)
        assert why in error.traceback
    with transaction() as db:
        control.retry(db, run_id(lost))
    assert (finished(lost).status, lost.attempts, len(lost.errors)) == ("SUCCESSFUL", 2, 1)


def test_receiver_that_raises_does_not_fail_the_task(tasks):
    def fail(**_):
        raise ConnectionError

    signals.task_finished.connect(fail)
    try:
        assert finished(tasks.größe.enqueue()).return_value == 1
    finally:
        signals.task_finished.disconnect(fail)


def test_any_other_id_does_not_exist(database, tasks):
    result, of_a_job = tasks.echo.enqueue(), job("task:of.mine")(lambda: None).dispatch()
    number, suffix = result.id.split("-")
    near = [number, f"{number}-0", f"{result.id}\n", f"0{result.id}", f"{of_a_job}-{suffix}", f"{'9' * 30}-{suffix}"]

    for wrong in (*near, "", "é\0", None, int(number), [result.id]):
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(wrong)
    with pytest.raises(TaskResultMismatch):
        tasks.flaky.get_result(result.id)
    with transaction() as db:
        db.execute(delete(runs))
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_only_a_task_is_ever_called(tasks, monkeypatch):
    result = tasks.echo.enqueue()
    monkeypatch.setattr(tasks, "echo", tasks.plain)
    work_off()

    assert run(run_id(result)).reason.endswith("InvalidTask: tests.support.django_tasks.echo is not a task.")
    with pytest.raises(TaskResultDoesNotExist, match="a task that this code lacks"):
        result.refresh()


def test_what_no_worker_could_do_is_refused_at_once(shop, tasks):
    with pytest.raises(InvalidTask, match=r"could not import this task as tests\.support\.django_tasks\.plain"):
        task(tasks.plain).enqueue()
    with pytest.raises(InvalidTask, match="not valid for backend"):
        tasks.echo.using(queue_name="other")
    with pytest.raises(InvalidTask, match="not a queue name"):
        tasks.echo.using(backend="patient", queue_name="two words")
    with pytest.raises(TypeError, match="For a model, pass its key"):
        tasks.echo.enqueue([shop.Order.objects.create()])
    assert count_runs() == 0


def test_checks_name_each_wrong_setting(tasks):
    assert default_task_backend.check() == []
    wrong = OURS | {"QUEUES": ["default", "two words"], "OPTIONS": {"retries": 3}}
    with override_settings(TASKS={"default": wrong}):
        with pytest.raises(InvalidTaskBackend, match="there is no option retries"):
            tasks.echo.enqueue()
        with override_settings(INSTALLED_APPS=[]):
            assert [each.id for each in default_task_backend.check()] == [f"taskflow.E10{n}" for n in (1, 2, 3)]
