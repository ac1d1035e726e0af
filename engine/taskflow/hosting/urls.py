"""Checks of the settings that are URLs. None connects, and none quotes its URL, which may hold a password."""

import os
import re
import sqlite3
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

from taskflow.base.errors import BadInput
from taskflow.hosting.url_options import check_postgresql_options, check_redis_options

_ENCODE = "write / ? # in a password as %2F %3F %23"
#: The first with RETURNING.
_OLDEST_SQLITE = (3, 35)


def database_url(text: str) -> str:
    scheme, rest = _split_scheme(text, "postgresql", "postgres", "postgresql+psycopg", "postgresql+psycopg2", "sqlite")
    if scheme == "sqlite":
        return _sqlite_url(rest)
    url = _without_fragment(_postgresql_url(scheme if "+" in scheme else "postgresql+psycopg", rest))
    # SQLAlchemy would take whatever comes before an @ in the query for a login.
    start, mark, query = url.partition("?")
    url = start + mark + query.replace("@", "%40")
    check_postgresql_options(url)
    return url


def redis_url(text: str) -> str:
    url = _without_fragment(server_url(text, "redis", "rediss"))
    # redis-py would quietly use database 0, which may be another installation's.
    if not re.fullmatch(r"(/[0-9]{1,9})?/?", urlsplit(url).path):
        raise ValueError("must have a database's number for its path, as in redis://localhost:6379/0")
    check_redis_options(url)
    return url


def _split_scheme(text: str, *schemes: str) -> tuple[str, str]:
    scheme, separator, rest = text.partition("://")
    if not separator or scheme.lower() not in schemes:
        raise ValueError("must start with " + " or ".join(f"{each}://" for each in schemes))
    if not rest.isprintable() or "%00" in rest:
        raise ValueError("holds a line break or another invisible character")
    return scheme.lower(), rest


def _url(scheme: str, rest: str) -> str:
    """With its login percent-encoded, because libraries differ on which @ ends a password."""
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    tail = rest.removeprefix(authority)
    if ":" in authority and "@" in tail:
        # Read the wrong way, a piece of the password would be the host, which errors quote.
        raise ValueError(f"does not show where its password ends; {_ENCODE}, and an @ after the host as %40")
    login, at, host = authority.rpartition("@")
    url = f"{scheme}://{quote(login, safe='%:')}{at}{host}{tail}"
    try:
        _ = urlsplit(url).port, (urlsplit(url).hostname or "").encode("idna")
    except ValueError:
        raise ValueError(f"has a bad host or port; {_ENCODE}") from None
    return url


def _postgresql_url(scheme: str, rest: str) -> str:
    """libpq's `a:5432,b:5433` becomes the options in which SQLAlchemy takes several hosts."""
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    (login, at, listed), tail = authority.rpartition("@"), rest.removeprefix(authority)
    if "," not in listed:
        return _url(scheme, rest)
    hosts, ports = [], []
    for each in map(str.strip, listed.split(",")):
        server = urlsplit(_url(scheme, f"{login}{at}{each}{tail}"))
        if not server.hostname:
            raise ValueError("lacks a host beside a comma")
        hosts.append(quote(server.hostname, safe="%"))
        ports.append(str(server.port or ""))
    if {"host", "port"} & parse_qs(server.query).keys():
        raise ValueError("names its hosts or ports both before and after the ?")
    start, _, query = _url(scheme, f"{login}{at}{tail}").partition("?")
    return f"{start}?host={','.join(hosts)}&port={','.join(ports)}{query and '&'}{query}"


def server_url(text: str, *schemes: str) -> str:
    url = _url(*_split_scheme(text, *schemes))
    if not urlsplit(url).hostname:
        raise ValueError("names no host")
    return url


def _without_fragment(url: str) -> str:
    if "#" in url:
        raise ValueError("holds a #; write it as %23")
    return url


def _sqlite_url(rest: str) -> str:
    if "?" in rest:
        raise ValueError("takes no options for SQLite; remove the ? and what follows it")
    path = local_path(rest[1:])
    if not rest.startswith("/") or rest == "/:memory:" or os.path.isdir(path):  # noqa: PTH112 - Path's may raise
        raise ValueError("must name a file that all processes share, as in sqlite:///storage/taskflow.db")
    check_sqlite_version()
    return f"sqlite:///{path}"


def check_sqlite_version(subject: str = "") -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        needs = f"{subject} needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later".lstrip()
        raise BadInput(f"{needs}, and this Python has {sqlite3.sqlite_version}. Use a newer build, or PostgreSQL.")


def local_path(text: str) -> Path:
    if re.search(r"\$\{|(^|/)\$[A-Za-z_]", text) and not os.path.lexists(text):
        raise ValueError("holds a variable that nothing has expanded; write the path out, or use ${NAME} in .env")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("starts with a ~ whose home folder is not known") from None
