"""Finding runs from a terminal, reading them, and retrying many."""

import json
from datetime import timedelta

import pytest
from pydantic import BaseModel, SecretStr, field_serializer
from sqlalchemy import event

from shared.users.tokens import reset_token
from taskflow import Skip, clock, current_run, job
from taskflow.base.masking import masked
from taskflow.cli.main import main
from taskflow.database import engine, reading, transaction
from taskflow.history import RunFilter, list_runs
from taskflow.hosting.keys import generate_key
from taskflow.hosting.logs import log_context
from taskflow.operations import bulk, control
from taskflow.schedule import operations, schedule
from tests.support.jobs import fail, quick
from tests.support.ledger import all_runs, change, one_attempt, run, work_off
from tests.support.people import client, person
from tests.support.site import configure
from workers.jobs.password_reset import mail_reset_link


class Account(BaseModel):
    user: str
    phrase: SecretStr

    @field_serializer("phrase")
    def reveal(self, phrase):
        return phrase.get_secret_value()


def fail_all(ids, reason="ValueError"):
    with transaction():
        for run_id in ids:
            change(run_id, state="failed", reason=reason, finished_at=clock.now())
    return ids


def test_show_gives_arguments_and_result_without_their_secrets(taskflow):
    @job("import:page")
    def import_page(page: int, account: Account, api_key: str) -> dict[str, object]:
        return {"rows": 3, "said": f"{account.phrase.get_secret_value()} and {api_key}", "link": "/download?token=abc"}

    run_id = import_page.dispatch(13, Account(user="ana", phrase="open sesame"), "sk-12345")
    work_off()
    shown = json.loads(taskflow("runs:show", run_id, "--json"))
    assert shown["arguments"] == {"page": 13, "account": {"user": "ana", "phrase": "***"}, "api_key": "***"}
    assert shown["result"] == {"rows": 3, "said": "*** and ***", "link": "/download?token=***"}
    text = taskflow("runs:show", run_id)
    assert ('"page": 13' in text, "sesame" in text, "sk-12345" in text) == (True, False, False)
    configure(APP_KEY=generate_key())
    assert "a key that this process lacks" in json.loads(taskflow("runs:show", run_id, "--json"))["arguments"]


@pytest.mark.parametrize(
    "value",
    [
        {"a": [{"b": {"newPassword": "hunter2"}}]},
        {"stripeKey": "hunter2"},
        {"tokens": ["hunter2"]},
        {"credentials": {"anything": "hunter2"}},
        {"headers": {"X-Api-Key": "hunter2"}},
        {"headers": [["Authorization", "hunter2"]]},
        {"env": [{"name": "DB_PASSWORD", "value": "hunter2"}]},
        {"argv": ["backup", "--password", "hunter2"]},
        {"otp": "hunter2"},
        {"password": "hunter2", "confirm": "hunter2"},
        {"database": "postgresql://ana:hunter2@db/shop"},
        {"body": "Open https://example.com/reset-password?token=hunter2 today"},
        {"link": "https://example.com/f.csv?X-Amz-Expires=60&X-Amz-Signature=hunter2"},
        {"link": "https://example.com/reset/hunter2aB3dE5fG7hI9kL1m/"},
        {"id": "eyJhbGciOiJIUzI1NiJ9.hunter2.c2ln"},
        {"json": '{"secret": "hunter2"}'},
        {"https://ana:hunter2@example.com": 200},
    ],
)
def test_secret_is_masked_wherever_it_is_nested(value):
    assert "hunter2" not in json.dumps(masked(value))
    assert "***" in json.dumps(masked(value))


def test_what_only_resembles_a_secret_is_shown():
    plain = {"max_tokens": 500, "key": "a/b.csv", "token_id": 7, "author": "Ana", "password": None, "auth": True}
    plain |= {"url": "https://example.com/reports/quarterly-sales-2027-march?page=13", "words": ["pass", "by", "it"]}
    assert masked(plain) == plain


def test_list_searches_by_request_key_time_and_either_name(database, taskflow):
    def found(*options):
        return [each["id"] for each in json.loads(taskflow("runs:list", *options, "--json"))][::-1]

    schedule.job(quick).daily().name("Nightly")
    ids = quick.using().dispatch_many([{}] * 9)
    with log_context(request_id="req-1"):
        keyed = fail.using(unique=7).dispatch()
    of_entry = operations.trigger("Nightly")
    assert found("--request-id", " req-1") == found("--unique-key", "7") == found("--job", "TEST:Fail") == [keyed]
    assert (found("--job", "Nightly"), found("--job", quick.name)) == ([of_entry], [*ids, of_entry])

    # Neighbours whose times are not in the order of their ids.
    for run_id, minutes in zip(ids, [0, 30, 61, 59, 60, 90, 121, 119, 180], strict=True):
        change(run_id, created_at=clock.parse_instant("2020-01-01") + timedelta(minutes=minutes))
    assert found("--since", "2020-01-01 01:00", "--until", "2020-01-01T03:00+01:00") == [3, 5, 6, 8]
    assert (found("--until", "2019-01-01"), found("--since", "8000-01-01")) == ([], [])
    assert "not a time" in taskflow("runs:list", "--since", "soon", code=2)
    assert "later than" in taskflow("runs:list", "--since", "2020-01-02", "--until", "2020-01-01", code=2)


def test_search_in_sqlite_does_no_more_work_in_a_larger_ledger():
    def work_among(count):
        quick.using().dispatch_many([{}] * count)
        with log_context(request_id=f"req-{count}"):
            quick.using(debounce=count, tags=[f"tag-{count}"]).dispatch()
        fail.using(unique=count).dispatch()
        filters = [{}, {"name": fail.name}, {"tag": f"tag-{count}"}, {"request_id": f"req-{count}"}]
        filters += [{"unique_key": str(count)}, {"until": clock.parse_instant("2020-01-01")}]
        instructions = []
        with reading() as db:
            db.connection().connection.set_progress_handler(lambda: instructions.append(10), 10)
            assert [len(list_runs(db, RunFilter(**each), limit=1)) for each in filters] == [1, 1, 1, 1, 1, 0]
            db.connection().connection.set_progress_handler(None, 0)
        return sum(instructions)

    assert 1.5 * work_among(10) > work_among(1000)


def test_failures_are_grouped_and_a_group_or_a_job_is_retried(database, taskflow):
    values = fail_all(fail.using().dispatch_many([{}] * 3))
    [key] = fail_all([fail.dispatch()], "KeyError")
    others = fail_all(quick.using().dispatch_many([{}] * 2))
    for worker, run_id in enumerate(others):
        change(run_id, cause="lost", reason=f"Its worker {worker} was lost.")
    groups = json.loads(taskflow("queue:failed", "--grouped", "--json"))
    assert [(each["job"], each["cause"], each["runs"]) for each in groups] == [
        (fail.name, "ValueError", 3),
        (quick.name, "lost", 2),
        (fail.name, "KeyError", 1),
    ]
    for options, words in [
        (["--job", ""], "needs a value"),
        (["--job", "test:fial"], "Did you mean"),
        ([], "Give the"),
    ]:
        assert words in taskflow("queue:retry", *options, code=2)
    assert "give no ids" in taskflow("queue:retry", key, "--job", fail.name, code=2)
    assert taskflow("queue:retry", "--job", fail.name, "--cause", "KeyError") == "Retried 1 run.\n"
    assert taskflow("queue:retry", "--job", fail.name) == "Retried 3 runs.\n"
    assert [each.id for each in all_runs(state="queued")] == [*values, key]


def test_retrying_all_takes_as_many_statements_for_many_runs_as_for_few(database):
    @job("gathers")
    def gathers(count: int):
        current_run().gather("all", [quick.part() for _ in range(count)])

    def statements_for(count):
        parent = gathers.dispatch(count)
        one_attempt(parent)
        keyed = [quick.using(unique=f"{count}/{number}").dispatch() for number in range(count)]
        fail_all(
            [*keyed, *quick.using().dispatch_many([{}] * count), *(each.id for each in all_runs(parent_id=parent))]
        )
        seen = []
        event.listen(engine(), "before_cursor_execute", lambda *call: seen.append(call[2]))
        assert list(bulk.apply_to_all(control.retry, RunFilter(state="failed"))) == [None] * 3 * count
        return len(seen)

    assert statements_for(2) == statements_for(20)
    assert all_runs(state="failed") == []


def test_retrying_all_refuses_only_the_runs_that_cannot_be(database, taskflow):
    @job("picky")
    def picky(number: int): ...

    picky.on_retry(lambda _db, number: 1 / number)
    first, twin = (fail_all([quick.using(unique="key").dispatch()])[0] for _ in range(2))
    good, bad = fail_all([picky.dispatch(1), picky.dispatch(0)])
    said = taskflow("queue:retry", "all", code=1)
    assert ("Retried 2 runs." in said, "unique key" in said, "ZeroDivisionError" in said) == (True, True, True)
    assert [run(each).state for each in (first, twin, good, bad)] == ["queued", "failed", "queued", "failed"]


def test_start_makes_a_delayed_run_due_and_announces_it(database, taskflow):
    run_id, [failed] = quick.using(delay=3600).dispatch(), fail_all([quick.dispatch()])
    assert "Only a queued run" in taskflow("queue:start", failed, code=1)
    configure(QUEUE_CONNECTION="sync")
    assert taskflow("queue:start", run_id) == "Ended the delay of 1 run.\n"
    assert run(run_id).state == "done"
    configure(QUEUE_CONNECTION="database")
    assert "is due already" in taskflow("queue:start", quick.dispatch(), code=1)


@pytest.mark.parametrize("ending", [ValueError, Skip, None])
def test_what_a_job_prints_or_raises_is_shown_without_its_secrets(taskflow, ending):
    token, browser = reset_token(person()), client(person("Root", admin=True))

    @job("careless", tries=2, backoff=[0])
    def careless(phrase: SecretStr, api_key: str) -> None:
        print(said := f"Page 13: {phrase.get_secret_value()}, {api_key}, {token}")
        if ending:
            raise ending(said)

    run_id = careless.dispatch(SecretStr("open sesame"), "sk-12345")
    for _ in range(2 if ending is ValueError else 1):
        one_attempt(run_id)
        shown = [taskflow("runs:show", run_id), taskflow("runs:show", run_id, "--json"), taskflow("runs:list")]
        shown += [browser.get(f"/ops/{path}").text for path in (f"runs/{run_id}", "runs", "failures", "")]
        assert "Page 13: ***, ***, ***" in shown[0]
        assert [each for each in ("sesame", "sk-12345", token[:40]) if each in "".join(shown)] == []


def test_reset_link_that_the_mail_server_quotes_is_not_shown(smtp):
    ana, browser = person(), client(person("Root", admin=True))
    smtp.refusals["DATA"] = f"554 Listed URL: https://tasks.example.com/reset-password?token={reset_token(ana)}"
    one_attempt(run_id := mail_reset_link.dispatch(ana.email))
    for path in ("mail", f"runs/{run_id}"):
        page = browser.get(f"/ops/{path}").text
        assert ("reset-password?token=***" in page, "eyJ" in page) == (True, False)


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("queue:pause defualt", "default"),
        ("runs:list --queue mial", "mail"),
        ("runs:list --job tasks:remnd", "tasks:remind"),
    ],
)
def test_mistyped_name_gets_a_warning(command, hint, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(command.split())
    assert f"Did you mean {hint}?" in capsys.readouterr().err


def test_entry_is_found_in_any_letter_case(taskflow):
    run_id = operations.trigger("tasks:remind")
    assert [each["id"] for each in json.loads(taskflow("runs:list", "--schedule", "Tasks:Remind", "--json"))] == [
        run_id
    ]
