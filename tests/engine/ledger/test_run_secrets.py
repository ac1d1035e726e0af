"""A secret is masked wherever it turns up in its tree of runs."""

import json
import logging

import pytest
from pydantic import SecretBytes, SecretStr
from sqlalchemy import insert, select, text

from taskflow import Postpone, Skip, clock, current_run, job, send_signal
from taskflow.base.errors import Refused
from taskflow.database import reading, transaction
from taskflow.history import secrets_of
from taskflow.hosting.keys import seal, unseal
from taskflow.ledger import relatives, run_secrets
from taskflow.ledger.tables import attempts, runs
from taskflow.ledger.workflow_tables import steps
from tests.support.ledger import all_runs, change, one_attempt, run
from tests.support.people import client, person
from tests.support.site import configure
from tests.support.waiting import wait_for


@pytest.fixture
def leaks(taskflow):
    """Which of some texts an operator can read anywhere."""
    browser = client(person("Root", admin=True))

    def leaks(*texts):
        ids = [each.id for each in all_runs()]
        shown = [taskflow("runs:list"), *(taskflow("runs:show", each, "--json") for each in ids)]
        shown += [browser.get(f"/ops/{path}").text for path in ("runs", "failures", *(f"runs/{each}" for each in ids))]
        shown += [str(browser.get(f"/api/v1/runs/{each}").json.get("reason")) for each in ids]
        return [text for text in texts if text in "".join(shown)]

    return leaks


def test_secrets_are_masked_up_down_and_across_a_tree(database, leaks, parts):
    @job("log-in")
    def log_in() -> dict[str, str]:
        return {"token": "from-a-sibling"}

    @job("charge", tries=1)
    def charge(pin: int, plain: list[str]) -> None:
        raise ValueError(f"Refused {pin} {plain}")

    @job("mail")
    def mail(text: str) -> None:
        print(text)

    @job("flow", tries=1)
    def flow(phrase: SecretStr, data: SecretBytes, source: str) -> None:
        given = [phrase.get_secret_value(), data.get_secret_value().decode(), "in-a-url"]
        [session] = current_run().gather("log in", [log_in.part()])
        current_run().gather("charge", [charge.part(48151623, [*given, session["token"]])])

    @flow.on_failure
    def tell(error):
        mail.dispatch(str(error))

    root = flow.dispatch(SecretStr("back\\slash"), SecretBytes(b"some-bytes"), "amqp://ana:in-a-url@broker")
    worker = parts(threads=1)
    while any(each.finished_at is None for each in all_runs()):
        worker.execute(*worker.take().values())
    assert run(root).reason.endswith("ValueError: Refused *** ['***', '***', '***', '***']")
    assert leaks("48151623", "slash", "some-bytes", "in-a-url", "from-a-sibling", "Refused") == ["Refused"]


def test_secrets_of_steps_and_signals_are_masked(database, leaks):
    @job("flow", tries=1)
    def flow() -> None:
        this = current_run()
        session = this.step("log in", lambda: {"user": "ana-lopez", "api_key": "from-a-step"})
        token = this.step("token", lambda: "named-by-its-step")
        raise ValueError(session["user"], session["api_key"], token, this.wait_for("otp", timeout=9), *answer())

    def answer():
        return current_run().wait_for("answer", timeout=9).values()

    send_signal(run_id := flow.dispatch(), "otp", 481516)
    send_signal(run_id, "answer", {"password": "from-a-signal"})
    send_signal(run_id, "odd", {"$notes": 1})
    one_attempt(run_id)
    assert leaks("from-a-step", "named-by-its-step", "481516", "from-a-signal", "ana-lopez") == ["ana-lopez"]


@pytest.mark.parametrize("ending", [Skip, lambda why: Postpone(why, seconds=60)])
def test_reason_is_masked_before_it_is_stored_or_logged(ending, parts, caplog):
    @job("work")
    def work(user: str, phrase: SecretStr) -> None:
        raise ending(f"{user} gave {phrase.get_secret_value()}")

    caplog.set_level(logging.INFO)
    work.dispatch("ana", SecretStr("open-sesame"))
    worker = parts(threads=1)
    worker.execute(*worker.take().values())
    worker.settle()
    wait_for(lambda: "ana gave" in caplog.text)  # another thread writes the log
    with reading() as db:
        stored = [db.scalars(select(each.c.reason)).all() for each in (runs, attempts)]
    for written in (str(stored), str([vars(each) for each in caplog.records])):
        assert "ana gave ***" in written
        assert "sesame" not in written


@pytest.mark.parametrize("kind", [ValueError, Refused])
def test_commands_mask_the_exception_of_a_job_and_of_its_hook(taskflow, kind):
    def work(token: str) -> None:
        raise kind(f"No such {token}")

    job("work", tries=1)(work).on_retry(lambda db, token: work(token))
    configure(QUEUE_CONNECTION="sync")
    assert "No such ***" in taskflow("enqueue", "work", "open-sesame", "--wait", code=1)
    assert "No such ***" in taskflow("queue:retry", all_runs()[0].id, code=1)


@pytest.fixture
def wide(database, monkeypatch):
    """Makes a workflow with so many parts and steps, each with a secret. Returns its id and its parts'."""
    monkeypatch.setattr(relatives, "MAX_RUNS", 40)
    monkeypatch.setattr(run_secrets, "MAX_ROWS", 20)
    part = job("part")(lambda token: None)
    flow = job("flow")(
        lambda count: current_run().gather("all", [part.part(f"word-{each:03}") for each in range(count)])
    )

    def wide(count):
        one_attempt(root := flow.dispatch(count))
        recorded = {"run_id": root, "kind": "step", "after": 0, "started_at": clock.now()}
        values = {f"step {each}": json.dumps({"value": {"token": f"step-{each:03}"}}) for each in range(count)}
        with transaction() as db:
            db.execute(insert(steps), [recorded | {"name": name, "value": seal(each)} for name, each in values.items()])
        return root, [each.id for each in all_runs(parent_id=root)]

    return wide


def test_larger_tree_costs_no_more_to_show(wide, monkeypatch):
    def opened_for(root):
        opened = []
        monkeypatch.setattr(run_secrets, "unseal", lambda sealed: opened.append(sealed) or unseal(sealed))
        with reading() as db:
            secrets_of(db, root)
        return len(opened)

    assert 0 < opened_for(wide(60)[0]) == opened_for(wide(300)[0])


def test_postgresql_reads_few_rows_of_a_tree_that_fills_the_ledger(postgres):
    root = job("flow")(lambda: None).dispatch()
    with transaction() as db:
        columns = "taskflow_runs (job, queue, parent_id, created_at, run_at)"
        db.execute(text(f"INSERT INTO {columns} SELECT 'a', 'b', {root}, now(), now() FROM generate_series(1, 5000)"))
        db.execute(text("ANALYZE taskflow_runs"))
    read = text("SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'taskflow_runs'")
    with reading() as db:
        before = db.scalar(read)
        secrets_of(db, root)
        assert db.scalar(read) - before < 20_000


def test_large_tree_gives_the_secrets_that_are_likely_to_be_quoted(wide):
    root, parts = wide(200)
    change(parts[150], state="failed", reason="ValueError", finished_at=clock.now())
    change(root, error=seal(f"Run {parts[170]} is cancelled: for word-170"))
    with reading() as db:
        assert {"word-000", "word-150", "word-170", "step-000", "step-199"} <= {*secrets_of(db, root)}
        assert {"word-190", "step-199"} <= {*secrets_of(db, parts[190])}


def test_secret_of_another_tree_is_not_masked():
    work = job("work", tries=1)(lambda token: int("second-word"))
    ids = [work.dispatch("first-word"), work.dispatch("second-word")]
    for run_id in ids:
        one_attempt(run_id)
    assert ["second-word" in each.reason for each in all_runs()] == [True, False]
