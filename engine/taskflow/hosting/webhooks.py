"""Requests to the URLs that an operator configures."""

import base64
import json
import re
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from taskflow.base.redaction import MASK
from taskflow.hosting.logs import printable

TIMEOUT_SECONDS = 10
QUOTED_CHARACTERS = 200


class WebhookFailed(Exception):
    """Its text never quotes the URL, which is usually a secret."""


def request(url: str, body: Mapping[str, object] | None = None) -> None:
    """GET the URL, or POST the body to it as JSON."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    data = None if body is None else json.dumps(body).encode()
    headers = {"User-Agent": "TaskFlow", **({"Content-Type": "application/json"} if data else {})}
    prepared = urllib.request.Request(parts._replace(netloc=host).geturl(), data, headers)
    if login:
        prepared.add_unredirected_header("Authorization", f"Basic {base64.b64encode(unquote(login).encode()).decode()}")
    try:
        with urllib.request.urlopen(prepared, timeout=TIMEOUT_SECONDS) as response:
            if data and response.url != prepared.full_url:
                raise OSError("it was redirected, which drops the body. Use the final URL.")
    except HTTPError as error:
        raise WebhookFailed(f"The request to {parts.hostname} failed: {error}{_explanation(error, prepared)}") from None
    except (OSError, HTTPException) as error:
        cause = error if isinstance(error, OSError) else type(error).__name__
        raise WebhookFailed(f"The request to {parts.hostname} failed: {cause}") from None


def _explanation(refusal: HTTPError, asked: urllib.request.Request) -> str:
    """What the answer says, such as Slack's `channel_is_archived`, without any part of the request that it echoes."""
    with suppress(OSError, HTTPException), refusal:
        if refusal.headers.get_content_type() != "text/html" or refusal.length in range(QUOTED_CHARACTERS):
            sent = f"{asked.selector} {unquote(asked.selector)} {asked.get_header('Authorization', '')}"
            secrets = set(re.findall(r"\w+", sent))
            said = " ".join(refusal.read(4096).decode(errors="replace").split())
            masked = re.sub(r"\w+", lambda word: MASK if word[0] in secrets else word[0], said)
            return masked and f" ({printable(masked[:QUOTED_CHARACTERS])})"
    return ""
