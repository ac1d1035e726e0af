"""Passwords and options in the settings that are URLs."""

import inspect
import re
import shutil
import socket
import sqlite3
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import trustme
from flask import Flask
from redis import ConnectionPool, SSLConnection
from sqlalchemy import create_engine, make_url, text

from shared.settings import settings
from taskflow import clock
from taskflow.base.errors import BadInput
from taskflow.database import reading
from taskflow.flask import TaskFlow
from taskflow.hosting import url_options
from taskflow.hosting.keys import generate_key
from taskflow.ledger.messages.redis_queues import Message, redis_queues
from taskflow.monitoring.findings import redis_findings
from tests.support.servers import Postgres, Redis, need
from tests.support.site import ROOT, configure
from tests.support.waiting import free_port

LATER_OPTIONS = ["ssl_min_version=772", "ssl_ciphers=HIGH", "ssl_exclude_verify_flags=VERIFY_X509_STRICT"]
URLS = {
    "DATABASE_URL": "postgres://me:{}@db.example.com/x",
    "REDIS_URL": "redis://:{}@db.example.com/0",
    "MAIL_URL": "smtps://me@example.com:{}@db.example.com",
    "HEARTBEAT_URL": "https://me:{}@db.example.com/ping",
    "ALERT_WEBHOOK_URL": "https://me:{}@db.example.com/hook",
}


def refusal_of(name, value):
    configure(**{name: value})
    with pytest.raises(BadInput, match=name) as refusal:
        settings()
    return str(refusal.value)


@pytest.mark.parametrize("name", URLS)
@pytest.mark.parametrize("password", ["p@ss", "@p@ss@", "p:s[s]", "p s+s&=;", "pä℀ss", "100%", "p$s'\"\\"])
def test_password_reaches_its_library_as_it_was_typed(name, password):
    configure(**{name: URLS[name].format(password)})
    url = getattr(settings(), name.lower())
    if name == "DATABASE_URL":
        assert (make_url(url).password, make_url(url).host) == (password, "db.example.com")
    else:
        assert (unquote(urlsplit(url).password), urlsplit(url).hostname) == (password, "db.example.com")


@pytest.mark.parametrize("name", URLS)
@pytest.mark.parametrize(
    "password", ["hun/ter", "4711/hunter", "4711#hunter", "4711?hunter=1", "a@hun/ter", "hun\nter"]
)
def test_password_whose_end_is_unclear_is_refused_unquoted(name, password):
    message = refusal_of(name, URLS[name].format(password))
    assert ("hun" in message, "4711" in message) == (False, False)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("STORAGE_URL", "s3://key:hunter@bucket/x"),
        ("STORAGE_URL", "s3://key:12/hunter@bucket/x"),
        ("REDIS_URL", "redis://cache?password=a&hunter=2"),
        ("REDIS_URL", "redis://cache?password=a#hunter"),
        ("DATABASE_URL", "postgres://db/x?password=a&hunter=2"),
    ],
)
def test_password_elsewhere_in_a_url_is_not_quoted_either(name, url):
    assert "hunter" not in refusal_of(name, url)


def test_at_sign_after_the_host_is_no_login():
    configure(ALERT_WEBHOOK_URL="https://chat.example.com/hook/a@b/c", DATABASE_URL="postgres://db?user=me@there")
    assert settings().alert_webhook_url == "https://chat.example.com/hook/a@b/c"
    assert (make_url(settings().database_url).host, make_url(settings().database_url).username) == ("db", None)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://cache?family=0", "family"),
        ("redis://cache/main", "number"),
        ("redis://cache/1/2", "number"),
        ("redis://cache?db=-1", "db"),
        ("redis://cache?db=1&db=2", "twice"),
        ("redis://cache?protocol=4", "protocol"),
        ("redis://cache?decode_responses=true", "decode_responses"),
        ("redis://cache?max_connections=1", "max_connections"),
        ("redis://cache?client_name=task+flow", "client_name"),
        *[(f"redis://cache?socket_timeout={each}", "socket_timeout") for each in ("soon", "0", "nan", "86400")],
        ("redis://cache?ssl_cert_reqs=none", "rediss://"),
        ("rediss://cache?ssl_cert_reqs=CERT_NONE", "required or optional or none"),
        ("rediss://cache?ssl_ca_certs=missing.pem", "ssl_ca_certs"),
        ("rediss://cache?ssl_ciphers=nonsense", "ssl_ciphers"),
        ("redis://cache..example.com", "host"),
        ("postgres://db/x?pgbouncer=true", "pgbouncer"),
        ("postgres://db/x?autocommit=true", "autocommit"),
        ("postgres://db/x?sslmode=no-verify", "sslmode"),
        ("postgres://db/x?connect_timeout=0", "connect_timeout"),
        ("postgres://db/x?keepalives_idle=soon", "keepalives_idle"),
        ("postgres://db/x?client_encoding=latin1", "client_encoding"),
        ("postgres://db/x?target_session_attrs=standby", "target_session_attrs"),
        ("postgres:///x?host=a,b&port=1,2,3", "pair up"),
        ("postgres://a:1,b:two/x", "bad host or port"),
        ("postgres://a,,b/x", "beside a comma"),
        ("postgres://a,b/x?port=1", "both before and after"),
        ("sqlite:///x.db?mode=ro&uri=true", "no options"),
        ("sqlite:///storage", "a file"),
        ("sqlite:///~nobody-at-all/x.db", "home folder"),
    ],
)
def test_option_that_could_not_work_is_refused_with_its_cause(url, cause):
    assert cause in refusal_of("REDIS_URL" if url.startswith("redis") else "DATABASE_URL", url)


def redis_has(option):
    return option.partition("=")[0] in inspect.signature(SSLConnection).parameters


@pytest.mark.parametrize("option", LATER_OPTIONS)
def test_option_that_an_old_redis_package_lacks_is_refused(monkeypatch, option):
    monkeypatch.setattr(url_options, "SSLConnection", lambda ssl_cert_reqs: None)
    assert "newer release of the redis package" in refusal_of("REDIS_URL", f"rediss://cache?{option}")


def test_checking_options_connects_nowhere():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        tls = "&".join(["ssl_cert_reqs=none", *filter(redis_has, LATER_OPTIONS)])
        configure(REDIS_URL=f"rediss://{address}/1?{tls}", DATABASE_URL=f"postgres://{address}/x?sslmode=require")
        assert ConnectionPool.from_url(settings().redis_url).make_connection()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_works_with_an_odd_password_and_the_allowed_options(redis, protocol):
    redis.client.config_set("requirepass", "p@ss [1]")
    options = f"protocol={protocol}&client_name=a&socket_timeout=5&socket_connect_timeout=5&socket_keepalive=True"
    options += "&retry_on_timeout=no&health_check_interval=30"
    configure(REDIS_URL=f"redis://:p@ss [1]@127.0.0.1:{redis.port}/3?{options}")
    assert redis_queues().publish([Message(7, "default", clock.now())]) == {"default": 1}
    assert redis_queues().take({"default": 1}, 1) == {"default": [7]}


def test_postgresql_works_with_an_odd_password_and_the_allowed_options(postgres):
    options = "sslmode=prefer&connect_timeout=10&options=-c%20work_mem%3D7MB&channel_binding=disable"
    configure(DATABASE_URL=f"{settings().database_url.replace('postgres@', 'postgres:p@ss@')}?{options}")
    with reading() as db:
        assert db.scalar(text("SHOW work_mem")) == "7MB"


@pytest.mark.parametrize(
    ("listed", "hosts", "ports"),
    [
        ("a:5432,b:5433", "a,b", "5432,5433"),
        ("a, b:5433", "a,b", ",5433"),
        ("a,b", "a,b", ","),
        ("[::1]:1,[2001:db8::1]:2", "::1,2001:db8::1", "1,2"),
        ("%2Frun%2FPg:1,b:2", "/run/Pg,b", "1,2"),
    ],
)
def test_several_hosts_reach_the_driver(listed, hosts, ports):
    configure(DATABASE_URL=f"postgres://me:p,a@ss@{listed}/x?sslmode=require")
    url = make_url(settings().database_url)
    given = url.get_dialect()().create_connect_args(url)[1]
    login = {"user": "me", "password": "p,a@ss", "dbname": "x", "sslmode": "require"}
    assert given == login | {"host": hosts, "port": ports}


def test_of_several_hosts_the_one_that_takes_writes_is_used(postgres):
    standby = Postgres(standby_of=postgres)
    try:
        listed = f":{free_port()},127.0.0.1:{standby.port},127.0.0.1:{postgres.port}/"
        configure(DATABASE_URL=settings().database_url.replace(f":{postgres.port}/", listed))
        with reading() as db:
            assert db.scalar(text("SELECT inet_server_port()")) == postgres.port
    finally:
        standby.close()


def test_old_sqlite_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    named = "needs SQLite 3.35 or later, and this Python has 3.34.1"
    assert f"DATABASE_URL {named}" in refusal_of("DATABASE_URL", None)
    app = Flask("shop")
    app.config["TASKFLOW_KEY"] = generate_key()
    with pytest.raises(BadInput, match=named):
        TaskFlow(app, create_engine("sqlite://"))
    configure(DATABASE_URL="postgres://db/x")
    assert settings().database_url


@pytest.mark.processes
def test_redis_with_a_private_authority_is_reached_as_the_docs_say():
    need("Redis", shutil.which("redis-server"))
    authority, port, here = trustme.CA(), free_port(), Path.cwd()
    authority.cert_pem.write_to_path("redis-ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
    files = ["--tls-cert-file", here / "server.pem", "--tls-key-file", here / "server.pem"]
    server = Redis("--tls-port", str(port), "--tls-auth-clients", "no", *files)

    def complaints(url):
        configure(REDIS_URL=url)
        return " ".join(each.cause for each in redis_findings())

    try:
        server.client.config_set("requirepass", "password")
        page = (ROOT / "engine/docs/reference/settings.md").read_text()
        documented = re.search(r"REDIS_URL='(rediss://.*)'", page)[1]
        url = documented.replace("redis.internal:6380", f"127.0.0.1:{port}").replace("/etc/ssl", str(here))
        assert complaints(url) == ""
        assert "certificate verify failed" in complaints(url.partition("?")[0])
        by_another_name = url.replace("127.0.0.1", "localhost")
        assert "mismatch" in complaints(by_another_name)
        assert complaints(f"{by_another_name}&ssl_check_hostname=false") == ""
        assert complaints(f"{by_another_name.partition('?')[0]}?ssl_cert_reqs=none") == ""
    finally:
        server.close()
