import gc
import io
import json
import logging
import os
import secrets
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings
from playwright.sync_api import sync_playwright

from shared.migrations import migrate
from shared.settings import Settings, settings
from taskflow import broker
from taskflow.database import on_postgresql
from taskflow.hosting.keys import generate_key
from taskflow.ledger import start_window
from taskflow.ledger.bookmarks import Bookmarks
from taskflow.schedule import schedule
from tests.support.browser import log_in_as, running_chromium, served_app
from tests.support.forking import EngineForkServer, ForkServer, Popen
from tests.support.mail_server import MailServer
from tests.support.ordering import in_order
from tests.support.parts import Parts
from tests.support.people import person
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy
from tests.support.reuse import forget_pools, spare_repeated_work
from tests.support.servers import Postgres, Redis, need, postgres_folder
from tests.support.site import ROOT, STARTUP, Site, configure
from tests.support.spared_keepers import spare_keepers
from tests.support.tls_proxy import TlsProxy
from tests.support.waiting import free_port
from workers.loading import load

pytest_plugins = ["tests.support.tiers"]
KEY = generate_key()
#: A pytest that a test starts would spend longer loading these than testing.
#: One that it does need is asked for by name: `-p django`.
UNUSED_PLUGINS = "anyio django hypothesispytest schemathesis time_machine timeout xdist xdist.looponfail"
gc.set_threshold(50_000)  # as in the processes that tests start
spare_repeated_work()
spare_keepers()
hypothesis_settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cold-starts", action="store_true", help="Have every command import its own libraries.")


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items[:] = in_order(items)
    gc.freeze()


def plain_environment():
    """No setting of the developer's own may reach a test."""
    foreign = [
        name for name in os.environ if name.upper() in Settings.variables() or name.startswith(("AWS_", "TASKFLOW_"))
    ]
    quick = {"PYTHONPATH": STARTUP, "PYTEST_ADDOPTS": " ".join(f"-p no:{name}" for name in UNUSED_PLUGINS.split())}
    return dict.fromkeys(foreign) | quick | {"APP_ENV": "testing", "APP_KEY": KEY, "MAIL_URL": "memory://"}


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("template"))
        configure(**plain_environment())
        load()
        migrate()
        configure()
        return Path("storage/taskflow.db").absolute()


@pytest.fixture(autouse=True)
def installation(tmp_path, monkeypatch, sqlite_template):
    """Each test has a folder, settings and a migrated SQLite database of its own, and may define jobs and entries."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(broker, "actors", dict(broker.actors))
    monkeypatch.setattr(schedule, "_definitions", list(schedule._definitions))
    monkeypatch.setattr(schedule, "_entries", None)
    monkeypatch.setattr(schedule, "close", schedule.open)
    (tmp_path / "storage").mkdir()
    shutil.copy(sqlite_template, tmp_path / "storage")
    before = dict(os.environ)
    configure(**plain_environment())
    yield
    configure(**dict.fromkeys(os.environ) | before)
    forget_pools()


@pytest.fixture(scope="session")
def postgres_server(processes):
    need("PostgreSQL", postgres_folder())
    server = Postgres()
    server.template = server.new_database()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"APP_ENV": "testing", "APP_KEY": KEY, "DATABASE_URL": server.url(server.template)}.items():
            patch.setenv(name, value)
        patch.chdir(server.folder)
        configure()
        migrate()
        configure()
    yield server
    server.close()


@pytest.fixture
def postgres(postgres_server, installation):
    name = postgres_server.new_database(postgres_server.template)
    configure(DATABASE_URL=postgres_server.url(name))
    yield postgres_server
    postgres_server.start()
    postgres_server.sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """Runs the test on both."""
    if request.param == "postgres":
        request.getfixturevalue("postgres")
    return request.param


@pytest.fixture
def empty_database(database, request):
    """On both, a database that has never been migrated."""
    server = request.getfixturevalue("postgres") if database == "postgres" else None
    configure(DATABASE_URL=server.url(server.new_database()) if server else "sqlite:///storage/empty.db")


@pytest.fixture
def proxy(postgres):
    """Its `url(settings().database_url)` reaches the test's database through it."""
    running = Proxy(postgres.port)
    yield running
    running.close()


@pytest.fixture
def pgbouncer(postgres):
    """DATABASE_URL leads through it."""
    running = PgBouncer(postgres.port)
    configure(DATABASE_URL=running.url(settings().database_url))
    yield running
    running.close()


@pytest.fixture
def tls_proxy(processes):
    """APP_URL is its `url`, and PORT is where it leads. Start the API with `site.web(PORT=tls_proxy.target)`."""
    running = TlsProxy()
    configure(APP_URL=running.url, PORT=running.target, TRUSTED_PROXIES=1)
    yield running
    running.close()


@pytest.fixture
def redis(processes):
    need("Redis", shutil.which("redis-server"))
    server = Redis()
    configure(REDIS_URL=server.url)
    yield server
    server.close()


@pytest.fixture
def smtp():
    server = MailServer(enable_SMTPUTF8=True)
    configure(MAIL_URL=server.url)
    yield server
    server.stop()


@pytest.fixture(scope="session", autouse=True)
def fork_server(request):
    if request.config.getoption("cold_starts") or sys.platform != "linux":
        yield
        return
    env = Site().environment() | {"PYTHONPATH": str(STARTUP)}
    Popen.servers = [EngineForkServer(env, {ROOT, STARTUP}), ForkServer(env)]
    yield
    for server in Popen.servers:
        server.close()


@pytest.fixture
def site(processes):
    """Real processes, with a short lease and the jobs of `tests.support.jobs`."""
    configure(LEASE_SECONDS=4, TASKFLOW_MODULES="tests.support.jobs")
    running = Site()
    yield running
    running.close()
    for process in running.processes:
        print(f"--- {' '.join(process.args)}\n{process.log[-4000:]}")


@pytest.fixture
def deployed(postgres, redis, site):
    """A site on PostgreSQL and Redis."""
    return site


@pytest.fixture(params=["embedded", "deployed"])
def either_site(request, processes):
    return request.getfixturevalue("site" if request.param == "embedded" else "deployed")


@pytest.fixture(scope="session")
def chromium_address(tmp_path_factory, processes):
    with running_chromium(tmp_path_factory.mktemp("chromium")) as address:
        yield address


@pytest.fixture(scope="module")
def chromium(chromium_address):
    """For one module only, since Playwright keeps an event loop running in this thread, which asyncio.run refuses."""
    with sync_playwright() as playwright:
        yield playwright.chromium.connect_over_cdp(chromium_address)


@pytest.fixture
def page(chromium, installation):
    """A stranger's tab on the app, which this process serves. It says yes to every dialog."""
    requests, dialogs, errors = [], [], []
    with served_app() as url, chromium.new_context(base_url=url) as context:
        configure(APP_URL=url)
        context.on("request", lambda request: requests.append(request.url))
        context.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert [each for each in requests if not each.startswith((url, "data:"))] == [], "no outside assets"
    assert "alert" not in dialogs
    assert errors == []


@pytest.fixture
def admin_page(page):
    """The tab of root@example.com, who is logged in. To use PostgreSQL, name that fixture before this one."""
    log_in_as(page, person("Root", admin=True))
    return page


@pytest.fixture
def parts(monkeypatch):
    """Their clocks stand still, so an operator has no start to wait out."""
    monkeypatch.setattr(start_window, "time", SimpleNamespace(sleep=lambda _: None))
    return Parts


@pytest.fixture
def no_entries():
    schedule._definitions.clear()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def taskflow(capsys, monkeypatch):
    """Call the command in this process. Returns what it printed, after checking its exit code.

    With `answer`, it is at a terminal, where someone types that line.
    """
    from taskflow.cli.main import main

    def call(*arguments, code=0, answer=None):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            if answer is not None:
                patch.setattr(sys, "stdin", Terminal(f"{answer}\n"))
            with pytest.raises(SystemExit) as exit:
                main([str(each) for each in arguments])
        printed = capsys.readouterr()
        assert exit.value.code == code, printed
        return printed.out if code == 0 else printed.out + printed.err

    yield call
    logging.getLogger().handlers.clear()


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", free_port(), verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_server):
    bucket = f"bucket-{secrets.token_hex(4)}"
    httpx.put(f"{s3_server}/{bucket}", trust_env=False).raise_for_status()
    keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_REGION": "us-east-1"}
    configure(STORAGE_URL=f"s3://{bucket}/some/prefix", AWS_ENDPOINT_URL=s3_server, **keys)


@pytest.fixture(params=["folder", "s3"])
def either_storage(request):
    if request.param == "s3":
        request.getfixturevalue("s3")


@pytest.fixture
def webhook():
    """What has been posted to ALERT_WEBHOOK_URL, and the paths of the requests for HEARTBEAT_URL."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.do_GET()

        def do_GET(self):
            received.extend([self.path] if self.command == "GET" else [])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/secret"
        configure(ALERT_WEBHOOK_URL=url, HEARTBEAT_URL=url)
        yield received
        server.shutdown()


@pytest.fixture
def bookmarks_only(monkeypatch):
    """As under an old snapshot: on PostgreSQL, only the first scan starts at an index's head."""
    monkeypatch.setattr(Bookmarks, "dead_rows_are_many", property(lambda _: on_postgresql()))
    monkeypatch.setattr(Bookmarks, "may_scan_again", lambda it, last: last < 0 or not it.dead_rows_are_many)
