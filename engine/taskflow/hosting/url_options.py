"""The options that the URLs of Redis and the database may have.

Both drivers look at them only when they connect, where a mistake passes for an outage and is retried for ever.
"""

import inspect
import os
import re
import ssl
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from redis import SSLConnection
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError


class Rule(NamedTuple):
    expected: str
    accepts: Callable[[str], object]


def _one_of(*values: str) -> Rule:
    return Rule(" or ".join(values), values.__contains__)


def _matching(expected: str, pattern: str) -> Rule:
    return Rule(expected, re.compile(pattern, re.IGNORECASE).fullmatch)


def _whole(least: int, most: int) -> Rule:
    return Rule(f"a whole number from {least} to {most}", lambda text: text.isdecimal() and least <= int(text) <= most)


def _selects_a_cipher(text: str) -> bool:
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers(text)
    return True


def _names_verify_flags(text: str) -> bool:
    return all(name.strip() in ssl.VerifyFlags.__members__ for name in text.strip("[]").split(","))


_TEXT = Rule("text", lambda _: True)
_FLAG = _matching("true or false", "true|false|yes|no|[tfyn01]")
_FILE = Rule("a file that can be read", lambda path: os.access(path, os.R_OK))
_VERIFY_FLAGS = Rule("names from ssl.VerifyFlags", _names_verify_flags)
# Workers fall back on the ledger when Redis is silent, but only once this has passed.
_REDIS_TIMEOUT = Rule("from 0.1 to 5 seconds", lambda text: 0.1 <= float(text) <= 5)

# redis-py takes any argument of its connections. The others change its replies, starve its pool or need an object.
REDIS = {
    "db": _whole(0, 2**31 - 1),
    "username": _TEXT,
    "password": _TEXT,
    "client_name": _matching("ASCII without spaces", "[!-~]+"),
    "protocol": _one_of("2", "3"),
    "socket_timeout": _REDIS_TIMEOUT,
    "socket_connect_timeout": _REDIS_TIMEOUT,
    "socket_keepalive": _FLAG,
    "retry_on_timeout": _FLAG,
    "health_check_interval": _whole(0, 86400),
}
REDIS_TLS = {
    "ssl_cert_reqs": _one_of("required", "optional", "none"),
    "ssl_check_hostname": _FLAG,
    "ssl_ca_certs": _FILE,
    "ssl_ca_path": _FILE,
    "ssl_ca_data": _TEXT,
    "ssl_certfile": _FILE,
    "ssl_keyfile": _FILE,
    "ssl_password": _TEXT,
    "ssl_ciphers": Rule("a list of ciphers that OpenSSL has", _selects_a_cipher),
    "ssl_min_version": _one_of(str(ssl.TLSVersion.TLSv1_2.value), str(ssl.TLSVersion.TLSv1_3.value)),
    "ssl_include_verify_flags": _VERIFY_FLAGS,
    "ssl_exclude_verify_flags": _VERIFY_FLAGS,
}

_PREFERENCE = _one_of("disable", "prefer", "require")
_TLS_VERSION = _matching("a version such as TLSv1.2", r"TLSv1(\.[123])?")
_PROTOCOL_VERSION = _one_of("3.0", "3.2", "latest")
_METHOD = "(password|md5|gss|sspi|scram-sha-256|oauth|none)"
# libpq itself says which names it has. These are the ones whose values it, or TaskFlow, is particular about.
_POSTGRESQL = {
    "sslmode": _one_of("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "sslcertmode": _one_of("disable", "allow", "require"),
    "sslnegotiation": _one_of("postgres", "direct"),
    "ssl_min_protocol_version": _TLS_VERSION,
    "ssl_max_protocol_version": _TLS_VERSION,
    "min_protocol_version": _PROTOCOL_VERSION,
    "max_protocol_version": _PROTOCOL_VERSION,
    "channel_binding": _PREFERENCE,
    "gssencmode": _PREFERENCE,
    "require_auth": _matching("methods such as scram-sha-256", f"{_METHOD}(,{_METHOD})*|!{_METHOD}(,!{_METHOD})*"),
    "load_balance_hosts": _one_of("disable", "random"),
    "target_session_attrs": _one_of("read-write", "primary", "any"),
    "client_encoding": _matching("utf8", "utf-?8|unicode"),
    "replication": _one_of("false", "off", "no", "0"),
    "connect_timeout": _whole(1, 60),
    "tcp_user_timeout": _whole(0, 2**31 - 1),
    "keepalives": _whole(0, 1),
    # The limits of Linux.
    "keepalives_idle": _whole(0, 32767),
    "keepalives_interval": _whole(0, 32767),
    "keepalives_count": _whole(0, 127),
}
_MALFORMED = "has hosts and ports that are malformed, or do not pair up"


def check_redis_options(url: str) -> None:
    for_tls = REDIS_TLS.keys() & parse_qs(urlsplit(url).query)
    if url.startswith("redis://") and for_tls:
        raise ValueError("has an option for TLS, so it must start with rediss://")
    if too_new := for_tls - inspect.signature(SSLConnection).parameters.keys():
        raise ValueError(f"has the option {min(too_new)}, which needs a newer release of the redis package")
    _check(url, REDIS | REDIS_TLS)


def check_postgresql_options(url: str) -> None:
    parsed = _parsed(url)
    dialect = parsed.get_dialect()
    try:
        driver = dialect.import_dbapi()
    except ImportError:
        advice = "; to use psycopg2, start it with postgresql+psycopg2://" if dialect.driver == "psycopg" else ""
        raise ValueError(f"needs the driver {dialect.driver}, which is not installed{advice}") from None
    named = parse_qs(urlsplit(url).query)
    rules = {name: _POSTGRESQL.get(name, _TEXT) for name in named if _libpq_knows(driver, name)}
    _check(url, rules, repeatable=("host", "port"))
    try:
        dialect().create_connect_args(parsed)
    except (ArgumentError, ValueError):
        raise ValueError(_MALFORMED) from None


def _parsed(url: str) -> URL:
    try:
        return make_url(url)
    except (ArgumentError, ValueError):
        raise ValueError(_MALFORMED) from None


def _libpq_knows(driver: Any, option: str) -> bool:
    parse = driver.extensions.parse_dsn if driver.__name__ == "psycopg2" else driver.conninfo.conninfo_to_dict
    try:
        return option in parse(f"{option}=1")
    except driver.Error:
        return False


def _check(url: str, rules: Mapping[str, Rule], repeatable: tuple[str, ...] = ()) -> None:
    query = urlsplit(url).query
    for name, values in parse_qs(query).items():
        if name not in rules:
            # What follows an & in a password looks like an option.
            if "password" in query:
                raise ValueError("has an option that TaskFlow cannot use; write an & in a password as %26")
            raise ValueError(f"has the option {name!r}, which TaskFlow cannot use; remove it")
        if len(values) > 1 and name not in repeatable:
            raise ValueError(f"has the option {name} twice")
        if not _accepts(rules[name], values[0]):
            raise ValueError(f"has a bad {name}, which must be {rules[name].expected}")


def _accepts(rule: Rule, value: str) -> bool:
    try:
        return bool(rule.accepts(value))
    except (ValueError, ssl.SSLError):
        return False
