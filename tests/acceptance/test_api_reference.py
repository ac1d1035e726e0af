"""The API in a browser: /docs behind a TLS proxy, and a page of another origin."""

from urllib.parse import urlsplit

import httpx
from playwright.sync_api import expect

from shared.users.tokens import login_token
from tests.support.browser import served_app
from tests.support.ledger import work_off
from tests.support.people import client, person, task
from tests.support.site import configure
from tests.support.tls_proxy import TlsProxy


def test_examples_are_executed_through_a_tls_proxy_whoever_came_first(chromium, request):
    ana = person()
    task(ana, "Keep me", hours=1)
    client(ana).post("/api/v1/exports")
    work_off()
    before = client(ana).get("/api/v1/tasks/1").json
    with served_app() as inner, chromium.new_context(ignore_https_errors=True) as context:
        httpx.get(f"{inner}/openapi.json", trust_env=False).raise_for_status()
        proxy = TlsProxy(urlsplit(inner).port)
        request.addfinalizer(proxy.close)
        page = context.new_page()
        page.goto(f"{proxy.url}/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".auth-container input").fill(login_token(ana))
        page.locator(".auth-container .authorize").click()
        page.locator(".auth-container .btn-done").click()

        def execute(summary, **parameters):
            route = page.locator(".opblock", has_text=summary)
            route.get_by_text(summary).click()
            route.get_by_role("button", name="Try it out").click()
            for name, value in parameters.items():
                route.get_by_placeholder(name).fill(value)
            route.get_by_role("button", name="Execute").click()
            return route

        for route in (execute("Change a task", id="1"), execute("List the tasks that you may see")):
            expect(route.locator(".request-url")).to_contain_text(f"{proxy.url}/api/v1/tasks")
            expect(route.locator(".live-responses-table")).to_contain_text("Keep me")
        with page.expect_download() as saved:
            execute("Download an export", id="1").get_by_text("Download file").click()
        assert saved.value.path().read_bytes() == client(ana).get("/api/v1/exports/1/download").data
    after = client(ana).get("/api/v1/tasks/1").json
    assert after == before | {"status": "in_progress", "updated_at": after["updated_at"]}


def test_page_of_a_listed_origin_can_use_the_api_and_not_the_dashboard(chromium):
    token = login_token(person(admin=True))
    call = """([url, token, method, body]) => fetch(url, {method, body, headers: {Authorization: `Bearer ${token}`}})
        .then((reply) => reply.headers.get("Location"), () => "blocked")"""
    with served_app() as elsewhere, served_app() as api, chromium.new_context(bypass_csp=True) as context:
        configure(CORS_ORIGINS=elsewhere)
        page = context.new_page()
        page.goto(elsewhere)
        assert page.evaluate(call, [f"{api}/api/v1/exports", token, "POST", "{}"]) == "/api/v1/exports/1"
        assert page.evaluate(call, [f"{api}/ops", token, "GET", None]) == "blocked"
