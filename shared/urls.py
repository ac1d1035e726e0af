"""Checks of the service's own URLs."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

import idna

from taskflow import hosting
from taskflow.hosting import local_path, server_url

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://(\[[0-9a-f:]+\]|[^][/:@?#*]+)(?::([0-9]{1,5}))?/?")


def database_url(text: str) -> str:
    """Exports use psycopg's `COPY`, so that is the driver, whichever the URL names."""
    return hosting.database_url(re.sub(r"(?i)^postgresql\+psycopg2:", "postgresql:", text))


def storage_url(text: str) -> str:
    if "://" not in text:
        return str(local_path(text))
    if "@" in text.partition("://")[2].partition("/")[0] or re.match(r"\w+://[^/]*:.*@", text):
        raise ValueError("takes no login; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return server_url(text, "s3").rstrip("/")


def origins(listed: str | Sequence[str]) -> list[str]:
    """Each as a browser spells it in `Origin`, which is what it is compared with."""
    typed = listed.replace(",", " ").split() if isinstance(listed, str) else listed
    return [each if each == "*" else _origin(each) for each in typed]


def _origin(text: str) -> str:
    if not (match := _ORIGIN.fullmatch(text.lower())) or int(match[3] or 0) > 65535:
        raise ValueError("must list origins such as https://app.example.com, with no path or wildcard, or be *")
    scheme, host, port = match.groups()
    spelled = host if host.isascii() else idna.encode(host, uts46=True).decode()
    is_usual = port is None or (scheme, int(port)) in (("http", 80), ("https", 443))
    return f"{scheme}://{spelled}" if is_usual else f"{scheme}://{spelled}:{int(port)}"


def mail_url(text: str) -> str:
    if text.lower() == "memory://":
        return "memory://"
    url = server_url(text, "smtp", "smtp+starttls", "smtps")
    if url.startswith("smtp://") and urlsplit(url).username:
        raise ValueError("would send its password in clear; use smtp+starttls:// or smtps://")
    return url
