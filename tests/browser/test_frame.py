"""What every page of the dashboard shares: its forms, its errors and its refreshing."""

from playwright.sync_api import expect

from taskflow.dashboard import runs
from taskflow.database import transaction
from taskflow.ledger.signals import deliver_signal
from taskflow.operations.control import forget
from tests.support.browser import refresh
from tests.support.jobs import fail
from tests.support.ledger import all_runs, work_off
from tests.support.order_flow import awaiting_approval
from tests.support.people import person


def test_mistake_is_told_beside_its_field_and_the_form_keeps_its_values(admin_page):
    page = admin_page
    page.goto(f"/ops/runs/{awaiting_approval()}")
    name, value = page.get_by_label("Signal", exact=True), page.get_by_label("Value, as JSON")
    name.fill("<b>other")
    value.fill('{"by": 3')
    page.get_by_role("button", name="Send signal").click()

    expect(page.locator(".field", has=value)).to_contain_text("must be JSON")
    refresh(page)
    assert (name.input_value(), value.input_value()) == ("<b>other", '{"by": 3')
    page.reload()
    assert (name.input_value(), page.locator(".problem").count()) == ("approved", 0)

    value.fill(too_long_for_a_cookie := "x" * 5000)
    page.get_by_role("button", name="Send signal").click()
    expect(page.locator("#problem")).to_contain_text("must be JSON")
    page.go_back()
    expect(value).to_have_value(too_long_for_a_cookie)


def test_page_goes_on_updating_around_the_cursor_and_what_was_typed(admin_page):
    page, run_id = admin_page, awaiting_approval()
    page.goto(f"/ops/runs/{run_id}")
    value = page.get_by_label("Value, as JSON")
    value.focus()
    deliver_signal(run_id, "other", True)
    refresh(page)
    expect(page.get_by_label("Signals")).to_contain_text("other sent")
    page.keyboard.type("tr")

    deliver_signal(run_id, "approved", True)
    work_off()
    refresh(page)
    expect(page.get_by_role("heading", level=1)).to_contain_text("done")
    expect(page.get_by_label("Result")).to_contain_text("approved")
    page.keyboard.type("ue")
    expect(value).to_have_value("true")


def test_refreshed_list_is_as_a_reloaded_one_and_a_focused_button_keeps_its_run(admin_page):
    page, ids = admin_page, fail.using().dispatch_many([{}] * 3)
    work_off()
    page.goto("/ops/runs?state=failed")
    page.get_by_role("button", name="Retry", exact=True).nth(1).focus()
    with transaction() as db:
        forget(db, ids[0])
    fail.using().dispatch_many([{}] * 2)
    work_off()
    refresh(page)
    assert page.locator("td:first-child").all_inner_texts() == ["5", "4", "3", "2"]
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(f"Retried run {ids[1]}.")


def test_every_error_is_a_page_of_the_dashboard_with_a_way_out(admin_page, monkeypatch):
    page = admin_page
    monkeypatch.setattr(runs, "list_runs", None)
    for path, status, words in [
        ("/ops/runs/99", 404, "There is no run 99"),
        ("/ops/runs/x", 404, "nothing at this address"),
        ("/ops/mail/9", 404, "mail"),
        ("/ops/runs/1/retry", 405, "is no page"),
        ("/ops/runs", 500, "Something went wrong"),
    ]:
        assert page.goto(path).status == status
        expect(page.locator("#problem")).to_contain_text(words)
        expect(page.get_by_role("navigation")).to_contain_text("Schedule")
    page.get_by_role("link", name="Go to the overview").click()
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()

    page.context.clear_cookies()
    page.goto("/ops/runs/x")
    expect(page.get_by_role("heading", name="Log in")).to_be_visible()


def test_double_click_retries_one_run(admin_page):
    page = admin_page
    fail.using().dispatch_many([{}] * 3)
    work_off()
    page.goto("/ops/runs?state=failed")
    page.get_by_role("button", name="Retry", exact=True).first.dblclick()
    expect(page.get_by_role("status")).to_have_text("Retried run 3.")

    # With a notice on the page already, the next run's button comes to lie exactly under the pointer.
    page.get_by_role("button", name="Retry", exact=True).first.hover()
    with page.expect_navigation():
        page.mouse.down()
        page.mouse.up()
    page.wait_for_load_state()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.evaluate("sending") is False
    assert [each.state for each in all_runs()] == ["failed", "queued", "queued"]


def test_open_page_gives_the_real_cause_of_being_out_of_date(admin_page, taskflow):
    page, run_id = admin_page, fail.dispatch()
    work_off()
    page.goto(f"/ops/runs/{run_id}")
    with transaction() as db:
        forget(db, run_id)
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text(f"There is no run {run_id}. It may have been pruned or forgotten")

    person(admin=True)
    taskflow("users:update", "root@example.com", "--no-admin")
    refresh(page)
    expect(page.get_by_role("alert")).to_have_text("This page is out of date. root@example.com is no longer an admin.")

    page.context.set_offline(True)
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("TaskFlow does not answer")
