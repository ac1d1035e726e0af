"""Slow clients and crowds leave the API to everyone else."""

import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from api import admission
from api.app import create_app
from shared.users import passwords
from tests.support.people import PASSWORD, bearer, client, person, task
from tests.support.waiting import free_port, port_answers, wait_for

LOGIN = {"email": "ana@example.com", "password": PASSWORD}
POST = b"POST /api/v1/auth/login HTTP/1.1\r\nHost: x\r\n"
FORM = b"POST /ops/login HTTP/1.1\r\nHost: x\r\nContent-Type: application/x-www-form-urlencoded\r\n"
#: Each stays unfinished, however many letters follow.
UNFINISHED = [
    POST + b"Content-Length: 9000\r\n\r\n{",
    POST + b"Transfer-Encoding: chunked\r\n\r\nffff\r\n{",
    POST + b"X-Slow: a",
    FORM + b"Content-Length: 9000\r\n\r\nc",
    b"GET /healthz HTTP/1.1\r\nHost: x\r\nContent-Length: 9000\r\n\r\na",
]


@pytest.fixture
def api(site):
    return site.web("--workers", 1, "--threads", 4)


@pytest.fixture
def connect(api):
    with ExitStack() as stack:

        def send(data):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", api.base_url.port), timeout=60))
            connection.sendall(data)
            return connection

        yield send


def answered(connections):
    return select.select(connections, [], [], 0)[0]


def test_unfinished_requests_delay_nobody_and_get_a_408(api, connect):
    ana = bearer(person())
    slow, silent = [connect(start) for start in UNFINISHED * 16], [connect(b"") for _ in range(20)]
    assert api.get("/api/v1/me", headers=ana).status_code == 200
    assert api.post("/api/v1/auth/login", json=LOGIN).status_code == 200
    assert answered(slow + silent) == [], "the others were served first"

    def all_answered_though_some_keep_sending():
        for connection in set(slow[:5]).difference(answered(slow)):
            connection.sendall(b"a")
        return len(answered(slow)) == len(slow)

    wait_for(all_answered_though_some_keep_sending)
    assert {each.recv(12) for each in slow} == {b"HTTP/1.1 408"}
    assert {each.recv(12) for each in silent} == {b""}
    assert api.get("/api/v1/me", headers=ana).status_code == 200


def test_clients_that_neither_read_nor_hang_up_delay_nobody(api, connect):
    large = b"GET /docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: x\r\n\r\n" * 10
    last = b"GET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    for request in [large] * 8 + [last] * 120:
        assert connect(request).recv(12) == b"HTTP/1.1 200"
    assert api.get("/healthz").status_code == 200


def test_large_bodies_and_pages_pass_whole_and_a_cut_body_does_nothing(api, connect):
    ana = person()
    for _ in range(10):
        task(ana, description="é" * 30_000)
    headers, padded = bearer(ana), b'{"title": "Padded"}' + b" " * 900_000
    for content in (padded, iter([padded])):
        assert api.post("/api/v1/tasks", content=content, headers=headers).status_code == 201
    assert api.post("/reset-password", content=iter([padded, b" " * 100_000])).status_code == 413

    head = f"POST /api/v1/tasks HTTP/1.1\r\nHost: x\r\nAuthorization: {headers['Authorization']}\r\n"
    cut = connect(f'{head}Content-Length: 99\r\n\r\n{{"title": "Cut"}}'.encode())
    cut.shutdown(socket.SHUT_WR)
    assert cut.recv(12) == b"HTTP/1.1 400"
    page = api.get("/api/v1/tasks", headers=headers).json()["data"]
    assert [len(each["description"] or "") for each in page] == [30_000] * 10 + [0, 0]


def test_hundred_logins_at_once_take_the_memory_of_a_few(site):
    person()
    api = site.web("--workers", 1)
    [worker] = psutil.Process(site.processes[0].pid).children()
    api.post("/api/v1/auth/login", json=LOGIN)
    before, together = worker.memory_info().rss, threading.Barrier(100, timeout=60)

    def log_in(_):
        with httpx.Client(base_url=api.base_url, timeout=90, trust_env=False, verify=False) as own:
            together.wait()
            # On a busy machine, a turn may not come in time.
            wait_for(lambda: own.post("/api/v1/auth/login", json=LOGIN).status_code == 200)
            return worker.memory_info().rss

    with ThreadPoolExecutor(100) as threads:
        peak = max(threads.map(log_in, range(100)))
    assert peak - before < 5 * 19 * 2**20


def test_logins_that_wait_for_hashing_delay_no_other_route_and_have_a_deadline(monkeypatch):
    app, ana = create_app(threads=1), person()
    hashing, go_on = [], threading.Event()

    class HeldHasher:
        def verify(self, *_):
            hashing.append(threading.get_ident())
            return go_on.wait(60)

    monkeypatch.setattr(passwords, "_hasher", HeldHasher())
    monkeypatch.setattr(admission, "WAIT_SECONDS", 0)
    with ThreadPoolExecutor(8) as threads:
        logins = [threads.submit(client(app=app).post, "/api/v1/auth/login", json=LOGIN) for _ in range(8)]
        wait_for(lambda: sum(each.done() for each in logins) == 4 and len(hashing) == 2)
        assert client(ana, app).get("/api/v1/tasks").status_code == 200
        go_on.set()
    replies = sorted((each.result().status_code, "Retry-After" in each.result().headers) for each in logins)
    assert (replies, len(set(hashing))) == ([(200, False)] * 4 + [(503, True)] * 4, 2)


def test_idle_connections_are_kept_but_never_keep_a_new_client_out(site):
    site.start("sh", "-c", f"ulimit -n 120; exec taskflow serve --workers 1 --bind :{(port := free_port())}")
    wait_for(lambda: port_answers(port))
    with ExitStack() as stack:
        idle = [stack.enter_context(closing(HTTPConnection("127.0.0.1", port, timeout=60))) for _ in range(50)]
        for each in idle:  # more than the 40 or so for which it has files
            each.request("GET", "/healthz")
            assert each.getresponse().read()
        sockets = [each.sock for each in idle]
        assert None not in sockets, "none was told to close"
        wait_for(lambda: answered(sockets)[:30] == sockets[:30], what="the oldest are closed")
        assert select.select(sockets[34:], [], [], 3)[0] == [], "gunicorn's own keep-alive is 2 s"
