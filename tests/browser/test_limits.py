"""Shared limits and blocked order keys, in a browser."""

from playwright.sync_api import expect

from taskflow import Limit, job
from taskflow.ledger.claims import Ending
from tests.support.browser import PHONE, fits
from tests.support.ledger import admit, claim, end


def test_limit_is_read_changed_paused_and_put_back(database, admin_page, parts):
    page, push = admin_page, job("push", limits=[Limit("crm", concurrency=2)])(lambda: None)
    push.using().dispatch_many([{}] * 5)
    claim(admit(push)[0])
    page.goto("/ops/limits")
    crm = page.get_by_label("crm", exact=True)
    expect(crm.locator("dd")).to_have_text(["2 at once", "1", "4", "push"])

    page.get_by_label("At once").fill(" 7")
    page.get_by_label("Rate").fill("often")
    page.get_by_role("button", name="Change").click()
    expect(page.get_by_label("Rate")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Rate").fill("10/Minute")
    page.get_by_role("button", name="Change").click()
    expect(page.get_by_role("status")).to_have_text("The limit crm allows 7 at once and a rate of 10/minute.")
    crm.get_by_role("button", name="Pause").click()
    expect(crm.get_by_role("heading")).to_have_text("crm paused changed")
    assert admit(push) == []
    page.set_viewport_size(PHONE)
    assert fits(page)

    crm.get_by_role("button", name="Use the code's terms").click()
    expect(page.get_by_role("status")).to_have_text("The limit crm allows 2 at once.")
    page.goto("/ops")
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("status")).to_have_text("The limit crm is resumed.")
    assert len(admit(push)) == 1


def test_blocked_keys_lead_from_the_overview_and_one_goes_on_without_its_failed_run(database, admin_page):
    page, apply = admin_page, job("apply", order_key="account", tries=2, backoff=600)(lambda account: None)
    sizes = {"short": 2, "long": 3, "retrying": 5, "flowing": 2, "alone": 1}
    ids = {key: apply.using().dispatch_many([{"account": key}] * size) for key, size in sizes.items()}
    admit(apply)
    for key in ("short", "long", "alone"):
        end(claim(ids[key][0]), Ending.PERMANENT, "Broken")
    end(claim(ids["retrying"][0]), Ending.FAILED, "Busy")
    page.goto(f"/ops/runs/{ids['long'][0]}")
    expect(page.get_by_role("main")).to_contain_text("2 runs of its order key wait behind it")
    page.goto("/ops")
    page.locator(".notice", has_text="holds up its order key").get_by_role("link", name="Look").click()

    expect(page.locator("td .arguments")).to_have_text([f'account="{key}"' for key in ("long", "short", "retrying")])
    expect(page.locator("[data-label=waiting]")).to_have_text(["2", "1", "4"])
    page.get_by_role("button", name="Forget").first.click()
    expect(page.locator("[data-label=waiting]")).to_have_text(["1", "4"])
    assert ids["long"][1] in admit(apply)
