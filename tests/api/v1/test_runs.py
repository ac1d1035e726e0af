from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime

import pytest
from pydantic import BaseModel
from sqlalchemy import func, select

from shared.migrations import migrate
from shared.runs.tables import run_keys, run_starters
from shared.users.tokens import RUNS, create_token
from taskflow import current_run, job
from taskflow.database import reading, transaction
from taskflow.jobs.definition import public_jobs
from taskflow.operations.control import cancel, forget
from taskflow.schedule.built_in.housekeeping import prune
from tests.support.ledger import all_runs, claim, end, work_off
from tests.support.order_flow import awaiting_approval
from tests.support.people import client, holder, person
from tests.support.release import on_first_release
from workers.jobs.password_reset import mail_reset_link

URL = "/api/v1/runs"


class Line(BaseModel):
    due: date


@pytest.fixture
def api():
    return client(person("Root", admin=True))


@pytest.fixture
def bill():
    @job("bill")
    def bill(lines: list[Line], at: datetime | None = None, note: str = "") -> dict:
        return {"year": lines[0].due.year, "at": at, "note": note}


def test_program_starts_a_job_and_polls_for_its_result(api, bill):
    arguments = {"lines": [{"due": "2027-01-02"}], "at": "2027-01-02 10:00", "note": "<b>żółć</b>"}
    started = api.post(URL, json={"job": "bill", "arguments": arguments})
    assert (started.status_code, started.json["state"], "result" in started.json) == (202, "queued", False)
    assert api.get(started.location).headers["Retry-After"] == "1"
    work_off()

    done = api.get(started.location).json
    assert (done["state"], done["no_result"]) == ("done", None)
    assert done["result"] == {"year": 2027, "at": "2027-01-02T10:00:00Z", "note": "<b>żółć</b>"}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ('{"job": "nothing"}', "job"),
        ('{"job": "users:mail-reset-link", "arguments": {"email": "a@example.com"}}', "job"),
        ('{"job": "bill", "arguments": []}', "arguments"),
        ('{"job": "bill"}', "arguments.lines"),
        ('{"job": "bill", "arguments": {"lines": [{"due": "soon"}]}}', "arguments.lines.0.due"),
        ('{"job": "bill", "arguments": {"lines": [], "at": "soon"}}', "arguments.at"),
        ('{"job": "bill", "arguments": {"$notes": {}, "lines": []}}', "arguments.$notes"),
        ('{"job": "bill", "arguments": {"lines": [], "note": "\\u0000"}}', "arguments.note"),
        ('{"job": "bill", "arguments": {"lines": [{"\\ud800": 1}]}}', "arguments.lines"),
        ('{"job": "tasks:remind", "arguments": {"hours": 1e999}}', "arguments.hours"),
        ('{"job": "tasks:remind", "arguments": {"hours": 0}}', "arguments.hours"),
    ],
)
def test_misfit_is_a_422_that_names_it(api, bill, body, field):
    reply = api.post(URL, data=body)
    assert (reply.status_code, list(reply.json["fields"]), all_runs()) == (422, [field], [])


def test_null_is_a_result_and_a_run_without_one_says_why(api):
    bodies = {"none": lambda: None, "odd": lambda: object(), "fail": lambda: 1 / 0}
    ids = [job(name, tries=1)(body).dispatch() for name, body in bodies.items()]
    work_off()
    none, odd, failed = (api.get(f"{URL}/{each}").json for each in ids)

    assert (none["result"], none["no_result"]) == (None, None)
    assert (odd["state"], odd["cause"], "result" in odd) == ("done", "no result", False)
    assert (failed["no_result"], "result" in failed) == ("ZeroDivisionError: division by zero", False)


def test_stored_infinity_goes_out_as_valid_json(api):
    end(claim(run_id := job("odds")(lambda: None).dispatch()), result='{"value":[Infinity,NaN]}')
    assert api.get(f"{URL}/{run_id}").json["result"] == ["Infinity", "NaN"]


def test_run_is_not_done_for_a_poller_until_its_function_has_returned(api):
    seen = []

    @job("work")
    def work() -> int:
        with current_run().completing():
            pass
        seen.append(api.get(f"{URL}/{current_run().id}").json)
        return 7

    run_id = work.dispatch()
    work_off()
    assert (seen[0]["state"], seen[0]["cause"], "result" in seen[0]) == ("running", "returning", False)
    assert api.get(f"{URL}/{run_id}").json["result"] == 7

    end(claim(lost := work.dispatch()), awaits_result=True)
    found = api.get(f"{URL}/{lost}").json
    assert (found["state"], found["cause"], "result" in found) == ("done", "no result", False)


@pytest.mark.parametrize(("body", "value"), [("", True), ("false", False), ('[{"by": 3}]', [{"by": 3}])])
def test_signal_carries_any_json_value_and_counts_once(database, api, body, value):
    path = f"{URL}/{awaiting_approval()}"
    assert api.get(path).json["state"] == "suspended"
    assert [api.post(f"{path}/signals/Approved", data=body).json["counted"] for _ in range(2)] == [True, False]
    work_off()
    assert api.get(path).json["result"] == {"approved": value}


def test_bad_signal_is_refused(api):
    path = f"{URL}/{awaiting_approval()}/signals"
    bad = [("a", "{"), ("a", "NaN"), ("a", '"\\u0000"'), ("a", "[" * 21 + "]" * 21), ("%00", ""), ("a" * 256, "")]
    assert [api.post(f"{path}/{name}", data=body).status_code for name, body in bad] == [400, 422, 422, 422, 422, 422]
    assert [api.post(f"{path}/a", data=body).status_code for body in ("null", "9" * 40, "9" * 5000)] == [422] * 3
    assert api.post(f"{path}/paid/7").json == {"counted": True, "waits_for": ["approved"]}


def test_internal_jobs_run_is_like_one_that_does_not_exist(api):
    hidden = mail_reset_link.dispatch("root@example.com")
    replies = [api.get(f"{URL}/{each}") for each in (hidden, 99)] + [api.post(f"{URL}/{hidden}/signals/go")]
    assert {(each.status_code, each.text) for each in replies} == {(404, replies[0].text)}


def test_repeated_key_gets_the_same_run_for_as_long_as_that_exists(database, api):
    def start(caller=api, hours=4):
        body = {"job": "tasks:remind", "arguments": {"hours": hours}}
        return caller.post(URL, json=body, headers={"Idempotency-Key": "k"}).json

    def delete(run_id):
        with transaction() as db:
            cancel(db, run_id)
            forget(db, run_id)

    with ThreadPoolExecutor(4) as pool:
        [first] = set(pool.map(lambda _: start()["id"], range(8)))
    assert list(start(hours=5)["fields"]) == ["Idempotency-Key"]
    assert start(client(person("Ben", admin=True)))["id"] != first
    delete(first)
    second = start(hours=5)["id"]
    assert second != first
    delete(second)
    prune()
    with reading() as db:
        assert db.scalar(select(func.count()).select_from(run_keys)) == 1


def test_runs_token_opens_these_routes_alone_and_only_for_an_active_admin(database, api, taskflow):
    job("open", http=True)(lambda: None)
    person(admin=True)
    person("Ben")
    assert "must be an active admin" in taskflow("tokens:create", "ben@example.com", "--scope", "runs", code=1)
    program = holder(taskflow("tokens:create", "ana@example.com", "--scope", "runs"))
    path = program.post(URL, json={"job": "open"}).location
    assert (program.get(path).status_code, program.post(f"{path}/signals/go").status_code) == (200, 200)
    others = ("/api/v1/me", "/api/v1/users", "/api/v1/exports", "/metrics", "/ops/runs", "/ops/mail")
    assert [program.get(each).status_code for each in others] == [401, 401, 401, 401, 302, 302]
    assert holder(taskflow("tokens:create", "ana@example.com", "--scope", "metrics")).get(path).status_code == 401

    taskflow("users:update", "ana@example.com", "--no-admin")
    assert program.get(path).status_code == 403
    taskflow("users:update", "ana@example.com", "--admin", "--inactive")
    assert program.get(path).status_code == 401


@pytest.fixture
def programs(api, taskflow):
    """Two tokens of the admin whose login `api` is."""
    job("open", http=True)(lambda: "done")
    return [holder(taskflow("tokens:create", "root@example.com", "--scope", "runs")) for _ in range(2)]


def test_runs_token_starts_only_jobs_that_allow_it(api, programs):
    prune_all = {"job": "exports:prune", "arguments": {"days": 0}}
    closed = [prune_all, {"job": "exports:prun"}, *({"job": name} for name in public_jobs() if name != "open")]
    [(status, text)] = {(each.status_code, each.text) for each in (programs[0].post(URL, json=it) for it in closed)}
    assert (status, "http=True: open." in text, all_runs()) == (422, True, [])
    assert programs[0].post(URL, json={"job": " Open"}).status_code == 202
    assert api.post(URL, json=prune_all).status_code == 202


def test_runs_token_reads_and_signals_only_what_it_started(database, api, programs):
    mine, other = programs
    own, others, logins = (each.post(URL, json={"job": "open"}).json["id"] for each in (mine, other, api))
    waiting = awaiting_approval()
    hidden = [f"{URL}/{each}" for each in (others, logins, waiting, 99)]
    replies = [reply for path in hidden for reply in (mine.get(path), mine.post(f"{path}/signals/approved"))]
    assert {(each.status_code, each.text) for each in replies} == {(404, replies[0].text)}
    work_off()
    assert api.get(f"{URL}/{waiting}").json["state"] == "suspended"
    assert [each.get(f"{URL}/{own}").json["result"] for each in (mine, api)] == ["done", "done"]

    gone = mine.post(URL, json={"job": "open"}).json["id"]
    with transaction() as db:
        cancel(db, gone)
        forget(db, gone)
    prune()
    with reading() as db:
        assert set(db.scalars(select(run_starters.c.run_id))) == {own, others}


def test_key_gives_no_token_the_run_of_another_nor_a_second_run(programs):
    first, again, other = (
        programs[each].post(URL, json={"job": "open"}, headers={"Idempotency-Key": "k"}).json for each in (0, 0, 1)
    )
    assert (again["id"], list(other["fields"]), len(all_runs())) == (first["id"], ["Idempotency-Key"], 1)


def test_no_public_built_in_job_gives_a_program_a_way_to_an_account():
    """An admin's program can start these. List another only if it takes no address, password, role or command."""
    built_in = {
        name: list(each.signature.parameters)
        for name, each in public_jobs().items()
        if each.fn.__module__.startswith(("workers.", "taskflow."))
    }
    assert built_in == {
        "exports:detect-stuck": [],
        "exports:prune": ["days"],
        "history:prune": [],
        "monitor:ping": [],
        "tasks:remind": ["hours"],
        "users:welcome": ["user_id"],
    }


@pytest.mark.processes
def test_upgrade_allows_the_scope_and_gives_no_revoked_tokens_id_out_again(empty_database):
    on_first_release("""
        from shared.database import transaction
        from shared.users import accounts, tokens
        with transaction() as db:
            user = accounts.create_user(db, accounts.NewUser(name="A", email="a@example.com", password="x" * 12))
            tokens.revoke_token(db, tokens.create_token(db, user)[0].id)
    """)
    migrate()
    root = person("Root", admin=True)
    with transaction() as db:
        assert create_token(db, root, RUNS)[0].id == 2
