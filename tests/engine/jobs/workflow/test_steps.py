import asyncio
import gc
from contextlib import suppress
from datetime import date

import pytest
from sqlalchemy import select
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from shared.storage import storage
from taskflow import Skip, current_run, job, result_of, send_signal
from taskflow.database import engine, reading, transaction
from taskflow.hosting import current_host
from taskflow.jobs.workflow import journal, replay
from taskflow.ledger.tables import runs, tags
from taskflow.operations.step_history import steps_of
from taskflow.schedule import schedule
from taskflow.schedule.operations import trigger
from taskflow.worker.inline import run_in_caller
from tests.support.jobs import create_effects, effects, write_effect
from tests.support.ledger import change, run
from tests.support.site import configure
from tests.support.waiting import wait_for


def due_on() -> date:
    return date(2027, 1, 2)


def test_each_step_is_called_once_and_renews_the_tries():
    create_effects()
    called, seen = [], []

    @job("flow", tries=2)
    def flow():
        now = current_run()
        seen.append((now.step("typed", due_on), now.step("untyped", lambda: (1, 2))))
        now.commit("write", write_effect)
        for number in range(4):
            now.step(f"call-{number}", called.append, number)
            if now.attempt == number + 1:
                raise OSError

    run_in_caller(run_id := flow.dispatch())

    assert (run(run_id).state, called, effects()) == ("done", [0, 1, 2, 3], [(run_id, 1)])
    assert seen == [(date(2027, 1, 2), (1, 2))] * 5


def test_attempt_that_was_replaced_calls_no_step_and_commits_nothing(database):
    create_effects()
    called = []

    def write_and_be_replaced(db):
        write_effect(db)
        change(current_run().id, token=9)

    @job("flow")
    def flow(committing: bool):
        if committing:
            current_run().commit("write", write_and_be_replaced)
        change(current_run().id, token=9)
        current_run().step("call", called.append, 1)

    run_in_caller(flow.dispatch(True), flow.dispatch(False))
    assert (called, effects()) == ([], [])


@pytest.mark.parametrize("statement", ["confirm_owner", "record_call"])
def test_outage_between_steps_costs_no_try(monkeypatch, statement):
    real, faults = getattr(journal, statement), [OperationalError("", {}, None)]

    def fail_once(*arguments, **columns):
        if faults:
            raise faults.pop()
        return real(*arguments, **columns)

    @job("flow", tries=1)
    def flow():
        with suppress(ValueError):
            current_run().step("parse", int, "x")
        return current_run().step("count", len, "abc")

    monkeypatch.setattr(journal, statement, fail_once)
    run_in_caller(run_id := flow.dispatch())
    assert (result_of(run_id, timeout=0), faults) == (3, [])


def test_step_whose_value_cannot_be_stored_is_not_called_again_until_the_run_is_retried_from_it(operate):
    values = [object(), 5]
    run_id = job("flow")(lambda: current_run().step("charge", lambda: values.pop(0))).dispatch()
    for _ in range(2):
        run_in_caller(run_id)
        assert ("'charge' has run, but its value cannot be stored" in run(run_id).reason, values) == (True, [5])
        operate("retry", run_id)
    operate("cancel", run_id)
    operate("retry_from", run_id, "charge")
    run_in_caller(run_id)
    assert result_of(run_id) == 5


def test_cursor_carries_on_where_it_was_and_commits_with_the_writes(database):
    create_effects()

    @job("walk", tries=2)
    def walk():
        cursor = current_run().cursor("rows", 0)
        for row in range(cursor.value, 6):
            with transaction() as db:
                write_effect(db)
                cursor.move(row + 1)
                if row == 2 * current_run().attempt:
                    raise OSError
        return cursor.value

    run_in_caller(run_id := walk.dispatch())
    assert (result_of(run_id), sorted(attempt for _, attempt in effects())) == (6, [1, 1, 2, 2, 3, 3])


def test_cursor_that_stands_still_renews_no_tries():
    @job("walk", tries=2)
    def walk():
        current_run().cursor("rows", 0).move(1)
        raise OSError

    run_in_caller(run_id := walk.dispatch())
    assert (run(run_id).state, run(run_id).attempt) == ("failed", 2)


def in_a_transaction(now):
    with transaction():
        now.sleep("nap", 1)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda now: [now.step("same", int) for _ in "ab"], "used twice"),
        (lambda now: now.step("outer", now.sleep, "nap", 1), "begins before the step 'outer' is over"),
        (in_a_transaction, "inside a transaction"),
        (lambda now: now.step("call", 5), "needs a function"),
        (lambda now: now.step(print, 5), "needs a name first"),
        (lambda now: now.gather("all", [1]), "what job.part(…) gives"),
        (lambda now: now.sleep("nap", "1h"), "number of seconds"),
        (lambda now: [now.step(str(each), int) for each in range(4)], "may have 3 steps"),
    ],
)
def test_misuse_fails_with_its_cause(misuse, cause, monkeypatch):
    monkeypatch.setattr(replay, "MAX_STEPS", 3)
    run_in_caller(run_id := job("flow", tries=1)(lambda: misuse(current_run())).dispatch())
    assert (run(run_id).state, cause in run(run_id).reason) == ("failed", True), run(run_id).reason


def test_job_that_swallows_its_suspension_still_waits_and_takes_no_further_step():
    called = []

    @job("flow")
    def flow():
        for wait_or_step in (
            lambda: current_run().sleep("nap", 60),
            lambda: current_run().step("next", called.append, 1),
        ):
            with suppress(BaseException):
                wait_or_step()
        with suppress(BaseException), current_run().completing():
            pass
        return "early"

    run_in_caller(run_id := flow.dispatch())
    assert (run(run_id).state, called) == ("suspended", [])


@pytest.mark.parametrize("driver", ["database", "redis", "sync"])
@pytest.mark.parametrize("style", ["plain", "async"])
def test_every_kind_of_step_works_with_every_driver(database, driver, style, worker, request):
    request.getfixturevalue("redis") if driver == "redis" else configure(QUEUE_CONNECTION=driver)
    create_effects()
    called = []

    @job("double")
    async def double(number: int) -> int:
        return 2 * number

    async def load() -> list[int]:
        called.append("load")
        return [1, 2, 3]

    def plain():
        now = current_run()
        numbers = now.step("load", load)
        now.commit("write", write_effect)
        doubled = now.gather("double", [double.part(each) for each in numbers])
        now.sleep("nap", 0.05)
        return [now.wait_for("approved", timeout=60), now.call("again", double.part(sum(doubled)))]

    async def awaiting():
        now = current_run()
        numbers, _ = await asyncio.gather(now.step("load", load), now.commit("write", write_effect))
        doubled = await now.gather("double", [double.part(each) for each in numbers])
        async with asyncio.TaskGroup() as group:
            group.create_task(now.sleep("nap", 0.05))
        return [await now.wait_for("approved", timeout=60), await now.call("again", double.part(sum(doubled)))]

    run_id = job("flow", tries=1)(plain if style == "plain" else awaiting).dispatch()
    wait_for(lambda: worker.work() is None or "approved" in (run(run_id).reason or ""), seconds=20)
    assert send_signal(run_id, "approved", {"by": 3})
    worker.work()

    assert (result_of(run_id, timeout=0), called, effects()) == ([{"by": 3}, 24], ["load"], [(run_id, 1)])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_step_that_is_never_awaited_fails_the_run():
    @job("flow")
    async def flow():
        current_run().step("charge", print)

    run_in_caller(run_id := flow.dispatch())
    assert "'charge' was never awaited" in run(run_id).reason
    gc.collect()  # or else Python warns of it in a later test


def test_plain_workflow_that_async_code_executes_is_not_awaited():
    flow = job("flow")(lambda: current_run().step("seven", lambda: 7))
    configure(QUEUE_CONNECTION="sync")

    async def view():
        return flow.dispatch()

    assert result_of(asyncio.run(view())) == 7


class Declined(OSError):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


def test_failure_that_the_workflow_went_on_from_is_raised_again_and_not_tried_again(worker):
    cards, caught = [Declined(51), Declined(52)], []

    def charge():
        if cards:
            raise cards.pop(0)
        caught.append("charged")

    @job("flow")
    def flow():
        while True:
            try:
                current_run().step("charge-1", charge)
            except Declined as error:
                caught.append((error.code, str(error)))
                if error.code == 52:
                    current_run().step("charge-2", charge)
                    break
        current_run().sleep("nap", 600)

    run_id = flow.dispatch()
    worker.work()
    worker.end_the_wait(run_id)
    worker.work()
    both = [(51, "declined with 51"), (52, "declined with 52")]
    assert (run(run_id).state, caught) == ("done", [*both, "charged", *both])


def test_step_beside_one_that_fails_is_recorded_and_the_retry_is_no_rename():
    sent, failed = [], asyncio.Event()

    async def send(channel):
        if channel == "mail" and not failed.is_set():
            failed.set()
            raise OSError
        await failed.wait()
        await asyncio.sleep(0.05)
        sent.append(channel)

    @job("flow")
    async def flow():
        await asyncio.gather(*[current_run().step(each, send, each) for each in ("mail", "sms")])

    run_in_caller(run_id := flow.dispatch())
    assert (run(run_id).state, sent) == ("done", ["sms", "mail"])


def test_cursor_that_is_changed_in_place_is_saved():
    pages = []

    @job("walk")
    def walk():
        cursor = current_run().cursor("pages", {"page": 0})
        while (place := cursor.value)["page"] < 4:
            if (place["page"], current_run().attempt) == (2, 1):
                raise OSError
            pages.append(place["page"])
            place["page"] += 1
            cursor.move(place)

    run_in_caller(walk.dispatch())
    assert pages == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["step", "commit"])
def test_step_that_leaves_changes_in_the_apps_session_is_not_recorded(postgres, monkeypatch, kind):
    create_effects()
    with Session(engine()) as session:
        monkeypatch.setattr(current_host(), "session", lambda: session)
        flow = job("flow")(lambda: getattr(current_run(), kind)("write", lambda *_: write_effect(session)))
        run_in_caller(run_id := flow.dispatch())
    assert "the app's session had changes that were not committed" in run(run_id).reason
    with reading() as db:
        assert steps_of(db, run_id, limit=1) == []


def test_entrys_hook_and_file_get_the_output_of_every_pass(no_entries, ledger):
    got = []

    @job("flow")
    def flow():
        current_run().step("first", print, "before")
        current_run().sleep("nap", 5)
        print("after")

    schedule.open()
    schedule.job(flow).yearly().send_output_to("flow.log").on_success(lambda output: got.append(output))
    trigger("flow")
    ledger.advance(seconds=6)
    assert got == [storage().read("flow.log").decode()] == ["before\nafter\n"]


def test_secret_that_a_step_or_a_signal_gives_is_stored_in_no_tag_key_or_reason():
    child = job("child")(lambda: None)

    @job("flow")
    def flow():
        token = current_run().step("log in", lambda: {"access_token": "hunter22"})["access_token"]
        child.using(tags=[f"t:{token}"], unique=f"k-{token}").dispatch()
        raise Skip(f"{current_run().wait_for('code')['pin']} is wrong")

    send_signal(run_id := flow.dispatch(), "code", {"pin": "48151623"})
    run_in_caller(run_id)
    with reading() as db:
        stored = str([db.execute(select(table)).all() for table in (runs, tags)])
    assert [each in stored for each in ("hunter22", "48151623", "*** is wrong", "t:secret")] == [
        False,
        False,
        True,
        True,
    ]
