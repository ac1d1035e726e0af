"""Checks of the service's own URLs."""

import re
from urllib.parse import urlsplit

from taskflow import hosting
from taskflow.hosting import local_path, server_url


def database_url(text: str) -> str:
    """Exports use psycopg's `COPY`, so that is the driver, whichever the URL names."""
    return hosting.database_url(re.sub(r"(?i)^postgresql\+psycopg2:", "postgresql:", text))


def storage_url(text: str) -> str:
    if "://" not in text:
        return str(local_path(text))
    if "@" in text.partition("://")[2].partition("/")[0] or re.match(r"\w+://[^/]*:.*@", text):
        raise ValueError("takes no login; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return server_url(text, "s3").rstrip("/")


def mail_url(text: str) -> str:
    if text.lower() == "memory://":
        return "memory://"
    url = server_url(text, "smtp", "smtp+starttls", "smtps")
    if url.startswith("smtp://") and urlsplit(url).username:
        raise ValueError("would send its password in clear; use smtp+starttls:// or smtps://")
    return url
