"""`taskflow dashboard`."""

import signal
import socket
from http.cookiejar import CookieJar
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from taskflow.dashboard.loopback import BehindToken
from taskflow.hosting import settings
from taskflow.hosting.keys import generate_key
from tests.support.dashboards import HTML, form_of, start_dashboard
from tests.support.site import configure

HERE = "http://127.0.0.1:8275"


def client_of(app, **options):
    return httpx.Client(transport=httpx.WSGITransport(app), headers=HTML, follow_redirects=True, **options)


def test_token_becomes_a_cookie_and_leaves_the_address():
    client = client_of(app := BehindToken())
    assert client.get(f"{HERE}/ops/").status_code == 403

    entered = client.get(app.url(8275))
    assert (entered.status_code, entered.url) == (200, f"{HERE}/ops/")
    assert set(entered.history[0].headers["Set-Cookie"].split("; ")[1:]) == {"HttpOnly", "Path=/ops", "SameSite=Lax"}
    for page in ("/", "/ops", "/ops/metrics", "/ops/?token=of-an-earlier-start"):
        assert client.get(HERE + page).status_code == 200


@pytest.mark.parametrize("token", ["", "wrong", "%C3%BC"])
def test_nothing_opens_without_the_token(token):
    client = client_of(BehindToken(), cookies={"taskflow_token_8275": token})
    refused = client.get(f"{HERE}/ops/runs?token={token}")
    assert (refused.status_code, "printed as it started" in refused.text) == (403, True)
    assert client.get(f"{HERE}/ops/metrics").status_code == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9000", 303), ("shop.test:8275", 400), ("localhost.shop.test", 400), ("127.0.0.1.shop.test", 400)],
)
def test_foreign_host_is_refused_even_with_the_token(host, status):
    client = client_of(app := BehindToken())
    assert client.get(app.url(8275), headers={"Host": host}, follow_redirects=False).status_code == status


def test_form_needs_its_proof_and_outlasts_a_visit_to_another_dashboard(failed):
    first, second, jar, key = BehindToken(), BehindToken(), CookieJar(), settings().app_key
    (client := client_of(first, cookies=jar)).get(first.url(8275))
    action, fields = form_of(client.get(f"{HERE}/ops/runs/{failed}").text, "/retry")

    configure(APP_KEY=generate_key())
    (other := client_of(second, cookies=jar)).get(second.url(8276))
    assert form_of(other.get(f"http://127.0.0.1:8276/ops/runs/{failed}").text, "/retry")[1]["csrf"] != fields["csrf"]

    configure(APP_KEY=key)
    assert client.post(HERE + action, data=fields | {"csrf": ""}).status_code == 403
    assert "Retried" in client.post(HERE + action, data=fields).text


def test_busy_port_gets_one_line(taskflow):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = taskflow("dashboard", "--port", port, code=1)
    assert said == f"Error: The dashboard cannot have port {port}: Address already in use. Give another with --port.\n"


def test_unmigrated_database_gets_one_line(taskflow, empty_database):
    [line] = taskflow("dashboard", "--port", 0, code=1).splitlines()
    assert "taskflow migrate" in line


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_a_script_beside_a_slow_client_logs_nothing_and_ends_cleanly(site, ending):
    script = {
        "TASKFLOW_KEY": generate_key(),
        "TASKFLOW_DATABASE_URL": "sqlite:///storage/taskflow.db",
        "TASKFLOW_MODULES": None,
    }
    process, url = start_dashboard(site, **script)
    printed, parts = process.log, urlsplit(url)
    address = ("127.0.0.1", parts.port)
    assert [tuple(each.laddr) for each in psutil.net_connections() if each.pid == process.pid] == [address]

    with socket.create_connection(address, 30) as slow, socket.create_connection(address, 30) as garbled:
        slow.sendall(b"GET /ops/ HT")
        garbled.sendall(f"GET /ops/?{parts.query} and more HTTP/1.1\r\n\r\n".encode())
        assert b" 400 " in garbled.recv(1000)
        assert "<title>Overview" in httpx.get(url, follow_redirects=True, trust_env=False, timeout=20).text
        process.send_signal(ending)
        assert process.wait(20) == 0
    assert process.log == printed
