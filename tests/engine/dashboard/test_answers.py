"""The pages, and the commands beside them, answer what an operator has come to ask."""

import asyncio
import json
import re
from html import unescape

import pytest
from flask import Flask
from pydantic import SecretStr

from taskflow import Permanent, current_run, job
from taskflow.dashboard import mount
from taskflow.ledger import failure_groups
from taskflow.ledger.claims import Ending
from taskflow.ledger.leases import WORKER, Lease
from taskflow.monitoring.watcher import Watcher
from taskflow.schedule import operations
from tests.support.dashboards import HTML
from tests.support.endings import add_runs, ending
from tests.support.jobs import quick
from tests.support.ledger import all_runs, change, claim, end, work_off
from tests.support.people import client, person
from tests.support.site import configure
from workers.jobs.remind import remind_at


@pytest.fixture
def read():
    """The words of a page."""
    admin = client(person(admin=True))
    return lambda path: " ".join(unescape(re.sub(r"<[^>]+>", " ", admin.get(f"/ops{path}").text)).split())


def fail_with(*messages):
    @job("import", tries=1)
    def load(message: str):
        raise Permanent(message)

    ids = load.using().dispatch_many({"message": each} for each in messages)
    work_off()
    return ids


def test_failures_are_grouped_by_message_whatever_its_ids_and_a_group_is_retried(database, taskflow):
    alike = [
        ["No order 7.", "No order 1,234.50.", "No order 6f9619ff-8b86-d011-b42d-00c04fc964ff.", "No order A-7b."],
        ["ana@example.com has left", "bo.b+x@mail.example.org has left", "cus_NffrFeUfNV has left"],
        ["Rows [1, 2] clash\n[parameters: ana]", "Rows [3, 4, 5] clash\n[parameters: bob]"],
        ["No customer 7."],
    ]
    ids = fail_with(*(message for group in alike for message in group))
    groups = json.loads(taskflow("queue:failed", "--grouped", "--json"))
    assert [(each["runs"], each["reason"]) for each in groups] == [(len(it), f"Permanent: {it[-1]}") for it in alike]
    assert len(json.loads(taskflow("runs:list", "--cause", " pERMANENT", "--json"))) == len(ids)
    assert "is no group of failures" in taskflow("queue:retry", "--group", "No order", code=2)
    assert taskflow("queue:retry", "--group", groups[1]["group"].upper()) == "Retried 3 runs.\n"
    assert [each.id for each in all_runs(state="queued")] == ids[4:7]


def test_groups_do_not_tell_which_runs_have_the_same_secret(database, taskflow):
    @job("connect", tries=1)
    def connect(password: str, host: str):
        raise Permanent(f"{host} refused {password}")

    given = [
        ("rosebud", "bank"),
        ("swordfish", "bank"),
        ("swordfish", "bank"),
        ("hunter2", "bank"),
        ("rosebud", "shop"),
    ]
    connect.using().dispatch_many({"password": password, "host": host} for password, host in given)
    work_off()
    groups = json.loads(taskflow("queue:failed", "--grouped", "--json"))
    told = [(each["runs"], each["reason"]) for each in groups]
    assert told == [(4, "Permanent: bank refused ***"), (1, "Permanent: shop refused ***")]
    assert taskflow("queue:retry", "--group", groups[0]["group"]) == "Retried 4 runs.\n"


def test_failures_that_are_too_many_to_read_are_counted_and_hide_no_other_cause(read, monkeypatch):
    monkeypatch.setattr(failure_groups, "MAX_READ", 2)
    add_runs(ending("older", "failed"))
    fail_with(*["Closed."] * 5)
    assert re.search("import 2 runs .* older 1 run .* 3 more runs are", read("/failures"))


def test_overview_names_the_jobs_with_most_failures_first(read):
    add_runs(*[ending("worst", "failed")] * 3, *(ending(f"job-{number}", "failed") for number in range(7)))
    assert "worst (3), job-0 (1), job-1 (1), job-2 (1), job-3 (1) and 3 more." in read("")


@pytest.mark.parametrize("kind", ["step", "commit"])
def test_step_that_failed_has_its_error_without_secrets(read, taskflow, kind):
    def charge(*given):
        raise Permanent(f"The card of {given[-1].get_secret_value()} was declined at caf\udce9.")

    @job("pay")
    def pay():
        getattr(current_run(), kind)("charge", charge, SecretStr("a-secret-holder"))

    run_id = pay.dispatch()
    work_off()
    assert "between steps" not in read(f"/runs/{run_id}")
    told = r"Permanent: The card of *** was declined at caf\udce9."
    assert told in read(f"/runs/{run_id}").partition("Steps")[2].partition("Attempt")[0]
    assert f"failed: {told}" in taskflow("runs:show", run_id)


@pytest.mark.parametrize("catches", [False, True])
def test_failure_is_laid_to_a_gather_only_if_the_workflow_has_not_gone_on(read, catches):
    part = job("part", tries=1)(lambda: 1 / 0)

    @job("pay", tries=1)
    def pay():
        current_run().gather("all", [part.part()], allow_failures=catches)
        raise KeyError("total")

    run_id = pay.dispatch()
    for _ in range(3):
        work_off()
    page = read(f"/runs/{run_id}")
    assert ("pay failed" in page, "between steps, or in one that left no record. KeyError" in page) == (True, catches)
    assert ("between steps" in page) == catches


def test_steps_that_the_jobs_timeout_cut_short_are_among_its_steps_although_none_is_recorded(read):
    @job("pay", tries=1, timeout=1)
    async def pay():
        await asyncio.gather(*(current_run().step(name, asyncio.sleep, 60) for name in ("ana's <b>", "charge")))

    run_id = pay.dispatch()
    work_off()
    steps = read(f"/runs/{run_id}").partition("Steps")[2].partition("Attempt 1")[0]
    assert re.findall(r"(ana's <b>|charge) timed out It was running", steps) == ["ana's <b>", "charge"]
    assert "between steps" not in steps


def test_overview_lists_held_runs_and_failed_undos_and_the_search_finds_them(read, taskflow):
    refund = job("refund", tries=1)(lambda: 1 / 0)
    job("pay", tries=1)(lambda: (current_run().undo("refund", refund.part()), 1 / 0)).dispatch()
    work_off()
    work_off()
    held, waiting = quick.dispatch(), quick.dispatch()
    end(claim(held), Ending.SUSPENDED, "Its steps differ.", cause="held", delay=600)
    end(claim(waiting), Ending.SUSPENDED, "Sleeps.", delay=600)
    assert re.search(f"Held runs .* {held} .* Its steps differ. Undos that failed .* 2 refund failed", read(""))
    for kind, run_id in (("HELD", held), ("undo", 2)):
        assert [each["id"] for each in json.loads(taskflow("runs:list", "--kind", kind, "--json"))] == [run_id]
    assert "A kind is one of held, undo" in read("/runs?kind=other")


def test_workers_memory_is_shown_beside_its_limit(read):
    configure(WORKER_MAX_MEMORY="90GB")
    lease = Lease(WORKER, {"queues": None, "jobs": [], "threads": 1})
    Watcher(lease)._note_details()
    lease.renew()
    megabytes = int(re.search(r"(\d+) MB of 90,000 MB", read("").replace("1,", "1"))[1])
    assert megabytes > 20
    assert float(re.search(r"taskflow_largest_worker_bytes (\d\S+)", read("/metrics"))[1]) == megabytes * 1e6


def test_entries_that_stop_with_another_show_its_pause(read, taskflow):
    name = "tasks:remind-at 08:00 UTC"
    operations.add(name, remind_at, "0 8 * * *", arguments={"time": "08:00", "timezone": "UTC"})
    assert "also stops the entries of tasks:remind-at" in taskflow("schedule:pause", "tasks:remind")
    told = "It stops with tasks:remind, which is paused."
    assert re.search(f"08:00 UTC paused .*{told}", read("/schedule?q=remind-at"))
    assert "with tasks:remind" in taskflow("schedule:list")
    assert told in taskflow("schedule:why", name, "--at", "2999-01-01")
    assert told in taskflow("schedule:continue", name)
    taskflow("schedule:continue", "tasks:remind")
    assert "paused" not in read("/schedule?q=remind-at")


def test_removed_entry_has_its_history(database, read, taskflow):
    operations.add("old one", quick, "@daily")
    change(run_id := operations.trigger("old one"), reason="Closed.", state="skipped", finished_at=all_runs()[0].run_at)
    operations.remove("old one")
    assert re.search(f"old one removed .* {run_id} Triggered skipped", read("/schedule/entry?name=old one"))
    assert "Closed." in taskflow("schedule:history", " old  one")
    assert "any more" in taskflow("schedule:why", "old one", code=2)
    assert "No entry is named 'other'" in read("/schedule/entry?name=other")


def test_slash_at_the_end_leads_to_the_page_and_a_stranger_sees_no_menu():
    app, answers = Flask(__name__), [False, False, True, True, True]
    app.secret_key = "a key"
    mount(app, may_operate=lambda: answers.pop(0))
    pages = [app.test_client().get(f"/ops/{path}", headers=HTML) for path in ("", "x", "", "runs/", "x")]
    expected = [(403, False), (403, False), (200, True), (200, True), (404, True)]
    assert [(each.status_code, "/ops/schedule" in each.text) for each in pages] == expected
