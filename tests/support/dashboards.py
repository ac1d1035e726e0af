"""Using the dashboard in any host, as an operator does."""

import re
from html import unescape

from playwright.sync_api import expect

from tests.support.waiting import wait_for

HTML = {"Accept": "text/html"}


def addresses(page):
    """Every path that the page links to, loads or posts to."""
    return {unescape(each) for each in re.findall(r'(?:href|src|action)="(/[^"]*)"', page)}


def form_of(page, ending):
    """The action that ends so, and its form's hidden fields."""
    action, inside = re.search(rf'(?s)<form[^>]* action="([^"]*{ending})"(.*?)</form>', page).groups()
    hidden = re.findall(r'type="hidden" name="([^"]*)" value="([^"]*)"', inside)
    return unescape(action), {name: unescape(value) for name, value in hidden}


def retry_in_browser(page, run_id):
    """From the overview, which must have its style sheet."""
    expect(page.locator("header .wrap")).to_have_css("display", "flex")
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("link", name=str(run_id), exact=True).click()
    page.get_by_role("button", name="Retry", exact=True).click()
    expect(page.get_by_role("status")).to_have_text(f"Retried run {run_id}.")


def start_dashboard(site, **variables):
    """`taskflow dashboard`, and the address that it prints."""
    process = site.start("taskflow", "dashboard", "--port", 0, **variables)
    wait_for(lambda: "stops it" in process.log or process.poll() is not None, what="it prints its address")
    assert process.poll() is None, process.log
    return process, re.search(r"http://\S+", process.log)[0]
