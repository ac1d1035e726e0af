"""A workflow gives what the plain function would give, or it stops and says why."""

import os
import pickle
import socket
import sys
import threading
import typing
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from functools import partial

import pydantic
import pytest
import requests
from sqlalchemy import Engine, event, text, update
from sqlalchemy.exc import IntegrityError, OperationalError

from taskflow import Permanent, Postpone, current_run, job, result_of
from taskflow.database import bounded, errors, transaction
from taskflow.hosting import settings
from taskflow.hosting.keys import seal
from taskflow.jobs import dispatch
from taskflow.jobs.values.pickling import signed, verified
from taskflow.jobs.values.returned import value_type
from taskflow.jobs.workflow import commits, journal, parts
from taskflow.jobs.workflow.exceptions import dump_exception, load_exception
from taskflow.ledger.workflow_tables import steps
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import attempts, change, one_attempt, run
from tests.support.site import configure

# What is raised.


def declining(body):
    handled = []

    def flow():
        try:
            return body(current_run())
        except Exception:
            handled.append("handled")
            return "declined"

    return job("flow", tries=1)(flow).dispatch(), handled


def test_outage_that_outlasts_the_patience_is_not_caught_and_costs_no_try(monkeypatch):
    def away(*_, **__):
        raise OperationalError("", {}, ConnectionError("gone"))

    run_id, handled = declining(lambda now: now.sleep("nap", 0) or "paid")
    with monkeypatch.context() as patch:
        patch.setattr(errors, "OUTLAST_SECONDS", 0)
        patch.setattr(journal, "record_step", away)
        one_attempt(run_id)
    assert (run(run_id).state, run(run_id).failures, "database was away" in run(run_id).reason) == ("queued", 0, True)
    one_attempt(run_id)
    assert (result_of(run_id), handled) == ("paid", [])


def test_timeout_while_the_engine_waits_for_the_database_costs_no_try(monkeypatch):
    def away(*_, **__):
        raise OperationalError("", {}, ConnectionError("gone"))

    run_id, handled = declining(lambda now: now.sleep("nap", 0))
    change(run_id, timeout=0.3)
    monkeypatch.setattr(journal, "record_step", away)
    one_attempt(run_id)
    assert (run(run_id).state, run(run_id).failures, handled) == ("queued", 0, [])


def test_postponed_step_runs_no_handler():
    answers = [Postpone("429", seconds=-1)]

    def charge():
        if answers:
            raise answers.pop()
        return "charged"

    run_id, handled = declining(lambda now: now.step("charge", charge))
    one_attempt(run_id)
    assert attempts(run_id)[0].reason == "Postponed: 429"
    one_attempt(run_id)
    assert (result_of(run_id), handled) == ("charged", [])


@pytest.mark.parametrize(
    "misuse", [lambda now: now.sleep("nap", "1h"), lambda now: now.step("a", object), lambda now: now.using(backoff=1)]
)
def test_misuse_is_not_caught_and_its_traceback_has_the_line(misuse):
    run_id, handled = declining(misuse)
    one_attempt(run_id)
    assert (run(run_id).state, handled) == ("failed", [])
    assert "return body(current_run())" in attempts(run_id)[0].traceback


def test_constraint_that_fails_as_late_as_the_commit_is_the_steps_own_failure(postgres):
    with transaction() as db:
        db.execute(text("CREATE TABLE seats (id INT UNIQUE DEFERRABLE INITIALLY DEFERRED)"))

    def flow():
        try:
            current_run().commit("book", lambda db: db.execute(text("INSERT INTO seats VALUES (1), (1)")) and None)
        except IntegrityError as error:
            return current_run().step("tell", str, error.orig.sqlstate)

    run_in_caller(run_id := job("flow")(flow).dispatch())
    assert result_of(run_id) == "23505"


# Exceptions.


class Declined(Exception):
    def __init__(self, *, amount, link=None):
        super().__init__(f"{amount} was declined")
        self.amount, self.link = amount, link


class Slotted(KeyError, OSError):
    __slots__ = ("code",)


class Card(pydantic.BaseModel):
    number: int


def http_error():
    response = requests.Response()
    response.status_code, response._content, response.url = 402, b'{"why": "funds"}', "https://pay.example/"
    response.raise_for_status()


def slotted():
    error = Slotted("key")
    error.code = 7
    raise error from ZeroDivisionError("first")


def raising(error):
    raise error


@pytest.mark.parametrize(
    ("function", "look"),
    [
        (partial(raising, Declined(amount=Decimal("5.00"))), lambda error: error.amount * 2),
        (partial(Card, number="x"), lambda error: error.errors()),
        (http_error, lambda error: (error.response.status_code, error.response.json())),
        (partial(open, "/no/such/file"), lambda error: (error.errno, error.filename)),
        (b"\xff".decode, lambda error: (error.object, error.start)),
        (slotted, lambda error: (error.code, repr(error.__cause__))),
        (
            partial(raising, ExceptionGroup("both", [OSError(1, "a"), KeyError(2)])),
            lambda error: repr(error.split(OSError)),
        ),
        (partial(raising, OSError(threading.Lock())), str),
    ],
    ids=["attribute", "pydantic", "requests", "errno", "unicode", "slots", "group", "no data"],
)
def test_caught_exception_has_the_same_class_and_values_on_every_pass(replayed, function, look):
    def seen_in(call):
        try:
            call()
        except Exception as error:
            return type(error), str(error), look(error)

    seen = []

    def flow():
        seen.append(seen_in(lambda: current_run().step("call", function)))
        current_run().step("after", int)

    assert replayed(flow).state == "done"
    assert (len(seen) > 2, seen) == (True, [seen_in(function)] * len(seen))


def test_class_that_is_made_anew_in_each_pass_is_caught_in_each(replayed):
    def flow():
        class Local(Exception):
            pass

        try:
            current_run().step("call", lambda: raising(Local()))
        except Local:
            return current_run().step("after", str, "caught")

    assert result_of(replayed(flow).id) == "caught"


@pytest.mark.parametrize("use", [lambda link: link.fileno(), bool, lambda link: isinstance(link, socket.socket)])
def test_what_could_not_be_kept_stops_the_run_when_it_is_used_and_is_named(replayed, use):
    def flow():
        try:
            current_run().step("charge", lambda: raising(Declined(amount=1, link=sys.__stdin__)))
        except Declined as error:
            with suppress(Exception):
                return use(error.link)

    ended = replayed(flow)
    assert (ended.state, "used Declined.link, a TextIOWrapper" in ended.reason) == ("failed", True)


def test_pickle_that_the_engine_did_not_sign_is_never_loaded(worker):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, ("loaded",)

    def flow():
        with suppress(ValueError):
            current_run().step("parse", int, "x")
        current_run().sleep("nap", 60)

    run_id = job("flow")(flow).dispatch()
    worker.work()
    with transaction() as db:
        forged = "A" * 43 + signed(pickle.dumps(Harmful()))[43:]
        db.execute(update(steps).filter_by(name="parse").values(raised=seal(forged)))
    worker.end_the_wait(run_id)
    worker.work()
    assert (run(run_id).cause, os.path.exists("loaded")) == ("held", False)  # noqa: PTH110


def test_stored_exception_does_not_depend_on_where_the_engine_keeps_its_code():
    stored = verified(dump_exception(Permanent("no")))
    moved = stored.replace(b"taskflow.jobs.", b"taskflow.gone.").replace(b"taskflow.base.", b"taskflow.gone.")
    assert (moved != stored, repr(load_exception(signed(moved), print))) == (True, "Permanent('no')")


# Values.


class Row(typing.TypedDict):
    price: Decimal
    note: typing.NotRequired[str]


class Reading(pydantic.BaseModel):
    level: float


@dataclass
class Parcel:
    due: date


@dataclass
class Express(Parcel):
    fee: Decimal


class Quote:
    def __call__(self) -> Decimal:
        return "5.00"


def typed(annotation, value):
    def function():
        return value

    function.__annotations__ = {"return": annotation}
    return function


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((typing.Any, each) for each in (b"\xff", b"text", Decimal("5.00"), {1: (2, 3)}, Counter("aab"))),
        (typing.Any, [Parcel(date(2027, 1, 2))]),
        (dict, {"in": timedelta(days=1)}),
        (list[Row], [{"price": Decimal("5.00")}]),
        (Reading, Reading(level=float("nan"))),
        (Parcel, Express(date(2027, 1, 2), Decimal(9))),
    ],
    ids=repr,
)
def test_value_of_a_step_or_a_part_comes_back_as_it_was(replayed, annotation, value):
    part = job("part")(function := typed(annotation, value))
    ended = replayed(lambda: repr([current_run().step("step", function), current_run().call("call", part.part())]))
    assert result_of(ended.id) == repr([value, value])


def test_job_or_callable_object_as_a_steps_function_has_its_annotation(replayed):
    quote = job("quote")(typed(Decimal, "5.00"))
    ended = replayed(lambda: [current_run().step(str(n), each) * 2 for n, each in enumerate([quote, Quote()])])
    assert result_of(ended.id) == [Decimal("10.00")] * 2


def test_annotation_that_cannot_be_kept_is_refused_before_the_effect(replayed):
    called = []

    def connect() -> socket.socket:
        called.append(1)

    assert ("JSON cannot carry" in replayed(lambda: current_run().step("a", connect)).reason, called) == (True, [])


@pytest.mark.parametrize("annotation", [dict[str, set[str]], typing.Any])
def test_stored_set_iterates_in_its_stored_order_whatever_this_process_would_choose(annotation):
    kind = value_type(annotation)
    notes, _, _ = kind.dump({"k": set("abcdefgh")}).rpartition("\n")
    for order in ("abcdefgh", "hgfedcba"):
        written = '{"value":{"k":' + str(list(order)).replace("'", '"') + "}}"
        found = kind.replay(f"{notes}\n{written}".strip())["k"]
        assert (found, "".join(found), "".join(found - {"c"} | {"z"})) == (
            {*order},
            order,
            order.replace("c", "") + "z",
        )


def test_set_among_a_workflows_arguments_iterates_in_its_stored_order():
    @job("flow")
    def flow(items: set[str]) -> str:
        return current_run().step("join", "".join, list(items))

    change(run_id := flow.dispatch(set()), arguments=seal('{"items":["h","a","g","b","f","c"]}'))
    run_in_caller(run_id)
    assert result_of(run_id) == "hagbfc"


@pytest.mark.parametrize("wait", [lambda now: now.sleep("rest", -0.5), lambda now: now.wait_for("go", timeout=-1)])
def test_wait_whose_time_has_passed_is_over_at_once(wait):
    one_attempt(run_id := job("flow")(lambda: [wait(current_run())]).dispatch())
    assert result_of(run_id, timeout=0) == [None]


# Tests and costs.


def test_replay_shows_users_a_pass_that_takes_another_branch(no_entries, ledger):
    @job("flow")
    def flow():
        if current_run().attempt == 1:
            current_run().step("heads", int)
        else:
            current_run().step("tails", str)

    flow.dispatch()
    assert [each.state for each in ledger.work()] == ["done"]
    flow.dispatch()
    with pytest.raises(AssertionError, match=r"is held.*not reached the step 'heads'"):
        ledger.work(replay=True)


def test_each_call_in_a_loop_takes_the_same_number_of_statements(worker):
    echo, sent = job("echo")(lambda item: item), Counter()

    def count(*_):
        with suppress(RuntimeError):
            sent[current_run().id, current_run().attempt] += 1

    run_id = job("flow")(lambda: sum(current_run().call(f"call-{n}", echo.part(n)) for n in range(12))).dispatch()
    event.listen(Engine, "before_cursor_execute", count)
    try:
        worker.work()
    finally:
        event.remove(Engine, "before_cursor_execute", count)
    assert result_of(run_id, timeout=0) == 66
    assert sent[run_id, 12] <= sent[run_id, 2] + 1  # which is to ask whether it still owns the run


def test_limit_on_a_gathers_results_is_on_their_own_size(worker, monkeypatch):
    monkeypatch.setattr(parts, "MAX_RESULT_BYTES", 200_000)
    part = job("part")(lambda size: "x" * size)
    flow = job("flow")(lambda size: len(current_run().gather("all", [part.part(size), part.part(size)])))
    fitting, too_large = flow.dispatch(99_990), flow.dispatch(100_100)
    worker.work()
    assert (result_of(fitting, timeout=0), "take over 200,000 bytes" in run(too_large).reason) == (2, True)


def test_permanent_from_a_step_is_the_workflows_to_catch(replayed):
    def flow():
        with suppress(Permanent):
            current_run().step("charge", raising, Permanent("no"))
        return current_run().step("after", str, "went on")

    assert result_of(replayed(flow).id) == "went on"


def test_connection_that_goes_silent_under_a_wait_is_cut_and_costs_no_try(proxy, monkeypatch):
    monkeypatch.setattr(bounded, "DEADLINE_SECONDS", 0.5)
    configure(DATABASE_URL=proxy.url(settings().database_url))
    run_id, handled = declining(lambda now: now.sleep("nap", 0) or "paid")
    proxy.silence_at(b"INSERT INTO taskflow_steps")
    one_attempt(run_id)
    assert (result_of(run_id, timeout=0), handled, proxy.silenced) == ("paid", [], 1)


class NoProblems(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("kind", ["step", "commit"])
def test_exception_that_is_false_is_raised_all_the_same(kind):
    run_id, handled = declining(lambda now: getattr(now, kind)("check", lambda *_: raising(NoProblems())))
    one_attempt(run_id)
    assert handled == ["handled"]


def test_outage_under_a_dispatch_that_is_a_step_is_not_caught(monkeypatch):
    other = job("other")(lambda: None)
    run_id, handled = declining(lambda now: now.step("notify", other.dispatch))
    monkeypatch.setattr(dispatch, "record_alone", lambda _: raising(OperationalError("", {}, None)))
    one_attempt(run_id)
    assert (run(run_id).state, run(run_id).failures, handled) == ("queued", 0, [])


def test_commit_that_always_loses_its_own_connection_pays_a_try(postgres, monkeypatch):
    monkeypatch.setattr(commits, "MAX_LOSSES", 3)
    leave = text("SELECT pg_terminate_backend(pg_backend_pid())")
    run_id, handled = declining(lambda now: now.commit("write", lambda db: db.scalar(leave)))
    one_attempt(run_id)
    assert (run(run_id).state, "lost its connection 3 times" in run(run_id).reason, handled) == ("failed", True, [])
