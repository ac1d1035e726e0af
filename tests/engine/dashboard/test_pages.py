import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from api.ops import mail
from taskflow import broker, current_run, job, result_of
from taskflow.dashboard import run_actions, runs
from taskflow.database import transaction
from taskflow.ledger.claims import Ending
from taskflow.operations.step_control import rename_step
from taskflow.schedule import operations
from tests.support.jobs import fail, quick
from tests.support.ledger import all_runs, claim, end, run, work_off
from tests.support.order_flow import awaiting_approval, step_ids
from tests.support.people import PASSWORD, client, csrf, person
from tests.support.servers import sqlite_only
from tests.support.site import ROOT
from workers.jobs.password_reset import mail_reset_link


def log_in(browser, path="/ops/login"):
    return browser.post(path, data={"csrf": csrf(browser.get(path)), "email": "ana@example.com", "password": PASSWORD})


@pytest.fixture
def press(database):
    """Submit a form as a logged-in admin, and get the message that follows."""
    person(admin=True)
    browser = client()
    log_in(browser)

    def submit(path, **fields):
        fields |= {"csrf": csrf(browser.get("/ops"))}
        page = browser.post(path, data=fields, follow_redirects=True)
        if asks := re.search(r'name="confirmed" value="([^"]+)"', page.text):
            page = browser.post(path, data=fields | {"confirmed": asks[1]}, follow_redirects=True)
        return re.sub(r"<[^>]+>", "", re.search(r'(?:role="status"|class="problem"[^>]*)>(.*?)</p>', page.text)[1])

    submit.browser = browser
    return submit


def button(browser, page, verb):
    """Returns what sends the page's first such form, as it stands now."""
    action, form = re.search(rf'(?s)action="([^"]+/{verb})"(.*?)</form>', browser.get(page).text).groups()
    fields = dict(re.findall(r'name="(\w+)" value="([^"]*)"', form))
    return lambda: browser.post(action, data=fields, follow_redirects=True).text


def test_runs_are_retried_cancelled_and_forgotten_singly_or_by_filter(press):
    ids = [fail.using(queue=queue).dispatch() for queue in "aab"]
    work_off()
    assert press("/ops/runs/retry", state="failed", queue="a") == "Retried 2 runs."
    assert "is queued" in press(f"/ops/runs/{ids[0]}/retry")
    assert press(f"/ops/runs/{ids[0]}/cancel") == "Cancelled run 1."
    assert press("/ops/runs/cancel", state="queued") == "Cancelled 1 run."
    assert press("/ops/runs/forget") == "To forget runs, choose the state failed or cancelled."
    assert press("/ops/runs/forget", state="cancelled", tag="x") == "No run matches, so nothing was changed."
    assert "no longer valid" in press("/ops/runs/forget", state="cancelled", confirmed="[1]")
    assert press("/ops/runs/forget", state="cancelled") == "Forgot 2 runs."
    assert [(each.id, each.state) for each in all_runs()] == [(ids[2], "failed")]


@pytest.mark.parametrize(
    ("path", "second"),
    [
        ("/ops/runs/1", "has been retried already"),
        ("/ops/runs", "has been retried already"),
        ("/ops/runs/retry?state=failed", "Retried 0 runs. 1 had changed already"),
    ],
)
def test_retry_that_is_sent_twice_acts_once_though_the_run_has_failed_again(press, path, second):
    end(claim(run_id := fail.dispatch()), Ending.PERMANENT, "Broken")
    send = button(press.browser, path, "retry")
    send()
    end(claim(run_id), Ending.PERMANENT, "Broken")
    assert second in send()
    assert all_runs()[0].state == "failed"
    button(press.browser, path, "retry")()
    assert all_runs()[0].state == "queued"


@sqlite_only
def test_pages_say_what_a_run_does_not_fit_and_when_an_entry_expires(press):
    run_id = job("ship")(lambda gift: None).dispatch(True)
    del broker.actors["ship"]
    operations.add("it", job("ship")(lambda: None), "@hourly", expires=90)
    work_off()
    assert "takes no argument named gift" in press.browser.get(f"/ops/runs/{run_id}").text
    assert "has not started 1m30s after its slot" in press.browser.get("/ops/schedule").text


def test_trigger_that_is_sent_twice_acts_once(press):
    for count, path in enumerate(("/ops/schedule", "/ops/schedule/entry?name=history:prune"), 1):
        send = button(press.browser, path, "trigger")
        send()
        assert "has just been triggered" in send()
        assert len(all_runs()) == count


@sqlite_only
def test_full_last_page_of_mail_leads_to_no_empty_one(press, monkeypatch):
    monkeypatch.setattr(mail, "PAGE", 1)
    for has_more in (False, True):
        mail_reset_link.dispatch("ana@example.com")
        work_off()
        assert ("Next page" in press.browser.get("/ops/mail").text) == has_more


@sqlite_only
def test_large_action_says_what_it_leaves(press, monkeypatch):
    fail.using().dispatch_many([{}] * 3)
    monkeypatch.setattr(run_actions, "MAX_COUNTED", 2)
    assert "the newest of the 3 that match" in press.browser.get("/ops/runs/cancel?state=queued").text
    assert press("/ops/runs/cancel", state="queued") == "Cancelled 2 runs."
    monkeypatch.setattr(run_actions, "BULK_SECONDS", -1)
    assert "Time ran out with 1 to go" in press("/ops/runs/cancel", state="queued")
    assert [each.state for each in all_runs()] == ["queued", "cancelled", "cancelled"]


def test_workflows_page_leads_to_its_failed_parts_and_takes_a_signal(press):
    run_id = awaiting_approval(first_step="<i>load")
    path, gather = f"/ops/runs/{run_id}", step_ids(run_id)["pack"]
    page = press.browser.get(path).text
    assert ("<i>" in page, "style=" in page, 'name="name" value="approved"' in page) == (False, False, True)
    assert f'href="/ops/runs?step_id={gather}&amp;state=failed">1 failed<' in page

    other = fail.dispatch()
    work_off()
    [part] = all_runs(step_id=gather, state="failed")
    listed = press.browser.get(f"/ops/runs?step_id={gather}&state=failed").text
    assert [f'href="/ops/runs/{each}"' in listed for each in (run_id, part.id, other)] == [True, True, False]
    assert f'href="{path}">Run {run_id}<' in press.browser.get(f"/ops/runs/{part.id}").text
    assert press("/ops/runs/retry", state="failed", step_id="x") == "A step&#39;s id is a whole number."
    assert press("/ops/runs/retry", state="failed", step_id=gather) == "Retried 1 run."

    assert "must be JSON" in press(f"{path}/signal", name="approved", value="yes")
    assert "printable" in press(f"{path}/signal")
    assert press(f"{path}/signal", name="approved", value='"<i>"').startswith("Sent")
    assert "does not count" in press(f"{path}/signal", name="approved")
    work_off()
    assert result_of(run_id) == {"approved": "<i>"}
    assert "&#34;approved&#34;: &#34;&lt;i&gt;&#34;" in press.browser.get(path).text


def test_suspected_rename_is_settled_on_the_runs_page(press):
    run_id = awaiting_approval(first_step="new")
    with transaction() as db:
        rename_step(db, run_id, "new", "old")
    work_off()
    path = f"/ops/runs/{run_id}"
    page = press.browser.get(path).text
    assert ('name="old" value="old"' in page, 'name="new" value="new"' in page) == (True, True)

    assert "has no step" in press(f"{path}/forget-step", name="other")
    assert press(f"{path}/rename-step", old="old", new="new").startswith("Renamed")
    assert press(f"{path}/forget-step", name="cool-off").startswith("Forgot")
    work_off()
    assert run(run_id).reason.startswith("Waits for the signal")
    assert "Rename step" not in press.browser.get(path).text


@sqlite_only
def test_suspended_runs_are_counted_and_cancelled_singly_or_by_filter(press):
    waits = job("waits")(lambda: current_run().wait_for("go"))
    first, _, _ = waits.using().dispatch_many([{}] * 3)
    work_off()
    assert 'state=suspended">3<' in press.browser.get("/ops").text
    assert f"/ops/runs/{first}/cancel" in press.browser.get(f"/ops/runs/{first}").text
    assert "Cancel all" in press.browser.get("/ops/runs?state=suspended").text
    assert press(f"/ops/runs/{first}/cancel") == "Cancelled run 1."
    assert press("/ops/runs/cancel", state="suspended") == "Cancelled 2 runs."
    assert "The run ended during this wait" in press.browser.get(f"/ops/runs/{first}").text


def test_steps_and_attempts_come_a_page_at_a_time(press, monkeypatch):
    monkeypatch.setattr(runs, "STEPS", 2)
    monkeypatch.setattr(runs, "ATTEMPTS", 2)

    @job("long")
    def long():
        for number in range(1, 6):
            current_run().step(f"step-{number}", lambda: 1 / (current_run().attempt - number))  # noqa: B023

    def pages(pattern, link):
        path = ["", "/ops/runs/1"]
        while path:
            page = press.browser.get(path[1]).text
            yield "".join(re.findall(pattern, page))
            path = re.search(f'href="([^"]+)">Earlier {link}', page)

    long.dispatch()
    work_off()
    assert list(pages(r"<b>step-(\d)", "steps")) == ["45", "23", "1"]
    assert list(pages(r"<h2>Attempt (\d)", "attempts")) == ["65", "43", "21"]
    assert press.browser.get(f"/ops/runs/1?attempts_before={2**62}&steps_before=1").status_code == 200


@sqlite_only
def test_entry_is_triggered_and_backfilled_and_a_queue_paused(press):
    assert press("/ops/schedule/trigger", name="tasks:remind") == "Queued run 1."
    span = {"name": "tasks:remind", "from": "2026-01-01T00:00", "to": "2026-01-03T23:00"}
    assert press("/ops/schedule/backfill", **span) == "Queued 3 slots that had no run."
    assert "not a time" in press("/ops/schedule/backfill", **span | {"to": "soon"})
    press("/ops/queues/pause", queue="default")
    assert "The queue default is paused, with 4 waiting" in press.browser.get("/ops").text


def test_form_from_elsewhere_is_refused_and_odd_addresses_get_a_4xx(press):
    for token in ("", "forged", "é"):
        assert press.browser.post("/ops/schedule/pause", data={"csrf": token}).status_code == 403
    assert not any(entry.paused for entry in operations.list_entries())
    for path in ("/ops/runs?state=x", "/ops/runs?job=%00", "/ops/runs/99", "/ops/schedule/entry?name=x", "/ops/mail/9"):
        assert press.browser.get(path).status_code in (400, 404), path
    assert press.browser.get(f"/ops/runs?before={10**30}").status_code == 200


def test_login_never_leads_to_another_site_and_ends_with_the_admins_rights(taskflow):
    person(admin=True)
    person("Root", admin=True)
    browser = client()
    assert log_in(browser, "/ops/login?next=//example.com").location == "/ops"
    taskflow("users:update", "ana@example.com", "--no-admin")
    assert browser.get("/ops").status_code == 403


def test_metrics_token_reads_the_metrics_and_nothing_else(taskflow):
    person(admin=True)
    fail.dispatch()
    work_off()
    quick.using().dispatch_many([{}] * 3)
    token = {"Authorization": "Bearer " + taskflow("tokens:create", "ana@example.com", "--scope", "metrics").strip()}
    api = client()
    assert [api.get(path, headers=token).status_code for path in ("/api/v1/me", "/ops")] == [401, 302]

    families = list(text_string_to_metric_families(api.get("/metrics", headers=token).text))
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert values["taskflow_queue_runs", "default", "waiting"] == 3
    assert values["taskflow_runs_ended_5m", "failed"] == 1
    assert {key[1] for key, value in values.items() if key[0] == "taskflow_finding" and value} == {
        "beat",
        "workers",
        "failures",
    }
    named_in_rules = set(re.findall(r"taskflow_\w+", (ROOT / "engine/docs/prometheus-rules.yml").read_text()))
    assert named_in_rules
    assert named_in_rules <= {family.name for family in families}
