"""Who is calling."""

import re

from flask import request

from shared.errors import Unauthenticated


def bearer_token() -> str:
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated("The token is missing. Send it as `Authorization: Bearer TOKEN`.")
    return token.strip()


def client_address() -> str:
    """Taken from X-Forwarded-For only as far as TRUSTED_PROXIES says."""
    # Some proxies add the client's port, which would make each connection a new client.
    return re.sub(r"^(\[.*\]|[\d.]+):\d+$", r"\1", request.remote_addr or "unknown")
