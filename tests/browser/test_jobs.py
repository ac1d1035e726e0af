"""The list of jobs, and each job's charts."""

import pytest
from playwright.sync_api import expect

from taskflow import current_run, job
from taskflow.ledger.retention import prune_history
from tests.support.browser import PHONE, fits
from tests.support.endings import add_runs, ending
from tests.support.ledger import work_off
from tests.support.people import client, person

HOUR = 3600


def summaries(page):
    return page.locator(".plot p").all_inner_texts()


def cells(row):
    return row.get_by_role("cell").all_inner_texts()


def test_runs_job_leads_to_charts_of_each_period_which_outlast_the_runs(database, admin_page):
    page = admin_page
    job("ship")(lambda: None)
    add_runs(
        *(ending("ship", ago=5 * HOUR, waited=0.2, took=2) for _ in range(16)),
        *(ending("ship", "failed", ago=2 * HOUR, waited=90, took=30) for _ in range(4)),
        ending("ship", "cancelled", ago=48 * HOUR),
    )
    page.goto("/ops/runs")
    page.get_by_role("link", name="ship").first.click()

    expect(page.get_by_role("heading", name="Runs per hour")).to_be_visible()
    day = [
        "16 done, 4 failed.",
        "20%: 4 of 20 runs.",
        "Median 200 ms, 95th percentile 1.5 min.",
        "Median 2 s, 95th percentile 30 s.",
    ]
    assert summaries(page) == day
    expect(page.get_by_role("img", name=f"Run time in the last 24 hours. {day[3]}")).to_be_visible()
    done, failed = (page.locator(f".bar.{state}").bounding_box() for state in ("done", "failed"))
    assert done["height"] == pytest.approx(4 * failed["height"], rel=0.01)
    assert failed["x"] - done["x"] == pytest.approx(3 * page.locator(".column").first.bounding_box()["width"], abs=1)
    quick, slow = (each.bounding_box() for each in page.locator(".plot").last.locator(".median circle").all())
    assert quick["y"] > slow["y"]

    prune_history(days=0, failed_days=0)
    page.get_by_role("link", name="Week").click()
    expect(page.get_by_role("heading", name="Runs per 6 hours")).to_be_visible()
    assert summaries(page) == ["16 done, 4 failed, 1 cancelled.", *day[1:]]
    page.set_viewport_size(PHONE)
    assert fits(page)
    page.get_by_role("link", name="Table").click()
    page.get_by_role("link", name="Day").click()
    expect(page.get_by_text("in the last 24 hours, newest first")).to_be_visible()
    assert fits(page)
    assert cells(page.locator("tbody tr").first)[1:] == ["4", "4", "100%", "0", "1.5 min", "1.5 min", "30 s", "30 s"]
    page.get_by_role("link", name="Hour").click()
    expect(page.get_by_text("No run of it ended in the last hour.")).to_be_visible()


def test_list_has_idle_jobs_and_entries_by_their_own_names(admin_page):
    page, name = admin_page, "df -h /var | grep '<b>&%'"
    add_runs(ending("schedule:exec", "failed", schedule=name), ending("schedule:exec", schedule="another"))
    page.goto("/ops")
    page.get_by_role("navigation").get_by_role("link", name="Jobs").click()

    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    assert cells(page.get_by_role("row", name=name)) == [name, "1", "1", "100%", "0", "200 ms", "200 ms", "2 s", "2 s"]
    assert cells(page.get_by_role("row", name="history:prune"))[:3] == ["history:prune", "0", ""]
    for path in ("/ops/jobs", "/ops/runs"):
        page.goto(path)
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("heading", name=name)).to_be_visible()
        assert summaries(page)[0] == "1 failed."
    page.get_by_role("link", name="Its failed runs").click()
    expect(page.locator("td.name")).to_have_text([name])


def test_job_that_always_needs_a_second_try_shows_its_failed_attempts_and_comes_before_healthy_ones(admin_page):
    page = admin_page
    job("zip", tries=2, backoff=0)(lambda: 1 / (current_run().attempt - 1)).using().dispatch_many([{}] * 3)
    work_off()
    add_runs(ending("apply"))
    page.goto("/ops/jobs")
    assert cells(page.locator("tbody tr").first)[:5] == ["zip", "3", "0", "0%", "3"]
    page.get_by_role("link", name="zip").click()
    expect(page.locator(".plot p").nth(1)).to_have_text("0%: 0 of 3 runs. 50%: 3 of 6 attempts.")


def test_names_and_periods_are_read_as_people_type_them(database):
    admin = client(person(admin=True))
    assert "in the last 7 days" in admin.get("/ops/jobs/job?name= History:Prune &period=Week").text
    for query, status, words in [
        ("name=history:prune&period=year", 400, "must be one of hour, day, week, month"),
        ("name=nothing", 404, "No job is named 'nothing'"),
        ("", 404, "No job is named"),
    ]:
        answer = admin.get(f"/ops/jobs/job?{query}")
        assert (answer.status_code, words in answer.json["error"]) == (status, True)
