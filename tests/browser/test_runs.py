"""Finding runs, and acting on them, in a browser."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect
from pydantic import SecretStr

from taskflow import Permanent, clock, current_run, job
from taskflow.dashboard import overview
from taskflow.database import transaction
from taskflow.hosting.logs import log_context
from taskflow.ledger.claims import Ending
from taskflow.operations import control
from tests.support.browser import PHONE, fits, refresh
from tests.support.jobs import fail, quick
from tests.support.ledger import all_runs, change, claim, end, one_attempt, run, work_off

#: The words that lie on more than one line.
BROKEN_WORDS = """() => [...document.querySelectorAll("nav a, th, dt, time, button, h1, h2")].flatMap((element) => {
  const texts = [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
  return texts.flatMap((node) => [...node.data.matchAll(/\\w+/g)].filter((word) => {
    const range = new Range();
    range.setStart(node, word.index);
    range.setEnd(node, word.index + word[0].length);
    return range.getClientRects().length > 1;
  }).map(String));
})"""


@pytest.fixture
def page_job():
    @job("import:page", tries=1)
    def import_page(page: int, key: SecretStr | None = None, password: str = ""):
        raise Permanent(f"No such page as {page}. " + "x" * 150 if page % 2 else "The shop is closed.")

    return import_page


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).click()


def listed(page):
    return [int(each) for each in page.locator("td:first-child a").all_inner_texts()]


def test_forget_all_says_its_count_and_filter_and_changes_only_the_counted_runs(database, admin_page, page_job):
    page, late = admin_page, page_job.dispatch(0)
    for run_id in (page_job.dispatch(1), page_job.dispatch(3), other := fail.dispatch()):
        end(claim(run_id), Ending.PERMANENT, "Broken")
    page.goto("/ops/runs?state=failed")
    page.get_by_label("Job or entry").fill("import:page")
    press(page, "Filter")
    page.go_back()
    expect(page.get_by_label("Job or entry")).to_have_value("")
    press(page, "Forget all")
    expect(page.get_by_role("heading")).to_have_text("Forget 3 failed runs?")
    expect(page.locator("dd")).to_have_text(["failed", "any", "any"])
    page.get_by_role("link", name="Go back").click()

    page.get_by_label("Job or entry").fill(" Import:Page")
    press(page, "Forget all")
    expect(page.locator("dd")).to_have_text(["failed", "import:page", "any"])
    end(claim(late), Ending.PERMANENT, "Broken")
    press(page, "Forget 2 runs")
    expect(page.get_by_role("status")).to_have_text("Forgot 2 runs.")
    assert [each.id for each in all_runs()] == [late, other]


def test_old_failures_lead_from_the_overview_to_their_groups_and_one_is_retried(database, admin_page, page_job):
    page, ids = admin_page, page_job.using().dispatch_many({"page": number} for number in range(21))
    work_off()
    for run_id in ids:
        change(run_id, finished_at=clock.now() - timedelta(minutes=16))
    page.goto("/ops")
    expect(page.locator("main")).to_contain_text("21 failed runs wait to be retried or forgotten.")
    page.get_by_role("link", name="See the causes").click()
    expect(page.locator("tbody .count")).to_have_text(["11 runs", "10 runs"])
    page.get_by_role("row").filter(has_text="No such page").get_by_role("link", name="Retry").click()
    press(page, "Retry 10 runs")
    expect(page.locator("tbody .count")).to_have_text(["11 runs"])
    assert [each.id for each in all_runs(state="queued")] == ids[1::2]


def test_nothing_needs_attention_only_with_a_worker_and_no_failed_run(admin_page, monkeypatch, parts):
    page = admin_page
    monkeypatch.setattr(overview, "current_findings", list)
    page.goto("/ops")
    expect(page.locator("main .notice")).to_contain_text(["No worker is alive"])
    expect(page.get_by_text("Nothing needs attention")).to_have_count(0)
    parts()
    refresh(page)
    expect(page.locator("main .notice")).to_have_text(["Nothing needs attention."])
    end(claim(fail.dispatch()), Ending.PERMANENT, "Broken")
    refresh(page)
    expect(page.locator("main .notice")).to_contain_text(["1 failed run waits"])
    expect(page.get_by_text("Nothing needs attention")).to_have_count(0)


def test_search_finds_a_run_and_shows_its_arguments_but_no_secret(admin_page, page_job):
    page = admin_page
    page_job.dispatch(12)
    with log_context(request_id="req-1"):
        wanted = page_job.using(unique="p13", tags=["shop:4"]).dispatch(13, SecretStr("typed-secret"), "named-secret")
    change(wanted, cause="misfit")
    change(1, created_at=clock.parse_instant("2020-01-01"))
    for label, text in {
        "Tag": "shop:4",
        "Cause": "MISFIT",
        "Request id": "req-1 ",
        "Unique key": "p13",
        "Created since": "2 Jan 2020",
    }.items():
        page.goto("/ops/runs")
        page.get_by_text("More filters").click()
        refresh(page)
        page.get_by_label(label).fill(text)
        press(page, "Filter")
        assert listed(page) == [wanted], label
    expect(page.locator("tbody")).to_contain_text('page=13, key="***", password="***"')
    page.get_by_role("link", name=str(wanted), exact=True).click()
    expect(page.get_by_label("Arguments")).to_contain_text('"page": 13')
    assert "-secret" not in page.content()


def test_clock_times_on_the_page_bound_a_search_whose_runs_are_then_cancelled(database, admin_page):
    page, ids = admin_page, quick.using().dispatch_many([{}] * 4)
    for hour, run_id in enumerate(ids):
        change(run_id, **dict.fromkeys(("created_at", "run_at"), clock.parse_instant(f"2026-03-14 0{hour}:30")))
    page.goto("/ops/runs?state=queued")
    last, _, second, _ = page.locator("td .clock").all_inner_texts()
    assert last == "2026-03-14 03:30:00 UTC"
    page.get_by_text("More filters").click()
    page.get_by_label("Created since").fill(second)
    page.get_by_label("Created before").fill(last)
    press(page, "Cancel all")
    press(page, "Cancel 2 runs")
    assert listed(page) == []
    assert [each.id for each in all_runs(state="cancelled")] == ids[1:3]


def test_mistyped_time_and_queue_are_told_beside_their_fields(admin_page):
    page = admin_page
    page.goto("/ops/runs?state=failed&since=2026-01-01")
    page.get_by_role("textbox", name="Queue").fill("defualt")
    page.get_by_label("Created since").fill("yesterdy")
    press(page, "Filter")
    for label, typed, words in [
        ("Queue", "defualt", "Did you mean default?"),
        ("Created since", "yesterdy", "not a time"),
    ]:
        field = page.get_by_role("textbox", name=label)
        expect(field).to_have_value(typed)
        expect(page.locator(".field", has=field)).to_contain_text(words)
    expect(page.get_by_label("State")).to_have_value("failed")


def test_run_numbers_in_sentences_are_links_unless_the_run_is_gone(admin_page):
    page, run_id = admin_page, fail.dispatch("<b>run 7</b> & run 1.5")
    work_off()
    page.goto("/ops")
    page.locator(".notice", has_text="Runs have failed").get_by_role("link", name=f"run {run_id}").click()
    expect(page.locator("main .notice")).to_have_text("ValueError: <b>run 7</b> & run 1.5")
    expect(page.locator(".notice a")).to_have_text(["run 7"])
    press(page, "Forget")
    expect(page.get_by_role("status")).to_have_text(f"Forgot run {run_id}.")
    expect(page.get_by_role("status").get_by_role("link")).to_have_count(0)


def test_delayed_run_is_started_now(admin_page):
    page, run_id = admin_page, quick.using(delay=3600).dispatch()
    page.goto(f"/ops/runs/{run_id}")
    press(page, "Start now")
    expect(page.get_by_role("status").get_by_role("link")).to_have_attribute("href", f"/ops/runs/{run_id}")
    expect(page.get_by_role("button", name="Start now")).to_have_count(0)
    assert run(run_id).run_at <= clock.now()


def test_run_that_is_cancelled_again_later_took_only_as_long_as_it_worked(admin_page, monkeypatch):
    page, run_id = admin_page, quick.dispatch()
    claim(run_id)
    for seconds, action in [(180, control.cancel), (3600, control.retry), (3600, control.cancel)]:
        monkeypatch.setattr(clock, "shift", timedelta(seconds=seconds))
        with transaction() as db:
            action(db, run_id)
    monkeypatch.setattr(clock, "shift", timedelta())
    page.goto("/ops/runs")
    expect(page.locator("td.minor")).to_have_text("3 min")


def test_all_of_seventy_children_come_by_pages(admin_page):
    page = admin_page
    parent = job("fans:out")(lambda: quick.using().dispatch_many([{}] * 70)).dispatch()
    one_attempt(parent)
    page.goto(f"/ops/runs/{parent}")
    first = listed(page)
    with page.expect_navigation():
        page.get_by_role("link", name="Next page").click()
    assert (len(first), first + listed(page)) == (50, list(range(71, 1, -1)))
    expect(page.get_by_role("link", name="Next page")).to_have_count(0)


def test_pages_fit_a_phone_with_large_text_and_break_no_word(admin_page, page_job):
    page, run_id = admin_page, page_job.using(unique="u" * 200).dispatch(1)
    work_off()
    long_name = job("imports:catalogue")(lambda: None).using(delay=3600).dispatch()
    browser = page.context.new_cdp_session(page)
    for size, text in [(PHONE, 32), ({"width": 820, "height": 700}, 16)]:
        page.set_viewport_size(size)
        browser.send("Page.setFontSizes", {"fontSizes": {"standard": text}})
        for path in (
            "",
            "/runs?state=failed&since=2020-01-01",
            f"/runs/{run_id}",
            f"/runs/{long_name}",
            "/runs?since=soon",
            "/schedule",
            "/schedule/entry?name=exports:detect-stuck",
            "/exports",
            "/mail",
            "/failures",
            "/limits",
            "/jobs",
            "/runs/retry?state=failed",
        ):
            page.goto(f"/ops{path}")
            assert page.evaluate("parseFloat(getComputedStyle(document.body).fontSize)") == text * 15 / 16
            assert (fits(page), page.evaluate(BROKEN_WORDS)) == (True, []), (path, size)


def test_undone_workflow_shows_its_undos_and_is_retried_from_a_step_once_that_is_confirmed(admin_page):
    page, called = admin_page, []
    refund = job("refund")(lambda: None)

    @job("pay", tries=1)
    def pay():
        current_run().step("<i>charge", called.append, "charge")
        current_run().undo("refund", refund.part())
        current_run().step("ship", lambda: 1 / (len(called) - 1))

    run_id = pay.dispatch()
    for _ in range(2):
        work_off()
    page.goto(f"/ops/runs/{run_id}")
    expect(page.get_by_label("Steps")).to_contain_text(f"refund takes it back, in run {run_id + 1} done")
    expect(page.get_by_label("Steps")).to_contain_text("It has raised 1 time. ZeroDivisionError: division by zero")

    for name, answer in (("ship", "no longer stand"), ("<i>charge", "3. Step")):
        page.get_by_label("Step to retry from").fill(name)
        page.get_by_role("button", name="Show what runs again").click()
        expect(page.get_by_role("main")).to_contain_text(answer)
    assert run(run_id).state == "failed"
    page.get_by_role("button", name="Run 3 steps again").click()
    expect(page.locator("body")).to_contain_text(f"Retried run {run_id} from '<i>charge'.")
    work_off()
    assert (run(run_id).state, called) == ("done", ["charge"] * 2)
