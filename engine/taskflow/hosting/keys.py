"""Subkeys of the installation's key, and the encryption of what runs carry."""

import base64
import hmac
import re
import secrets
from contextlib import suppress
from functools import cache

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from taskflow.base.errors import Refused
from taskflow.hosting import settings

#: How every sealed text begins, until the year 4000, and how one is found inside JSON.
SEALED_START = "gAAAAA"
SEALED = re.compile(rf'(?<![^"]){SEALED_START}[\w-]{{90,}}={{0,2}}(?![^"])', re.ASCII)


class Undecryptable(Refused):
    def __init__(self) -> None:
        key, previous = settings().key_variables()
        super().__init__(
            f"Neither {key} nor {previous} holds the key that encrypted this run. "
            f"Add that key to {previous}, then retry the run."
        )


def generate_key() -> str:
    return secrets.token_urlsafe(32)


def subkey(purpose: str) -> bytes:
    """The current key for one purpose. What it signs stops working when the key changes."""
    return subkeys(purpose)[0]


def subkeys(purpose: str) -> list[bytes]:
    """The current key for one purpose and then the previous ones, for what must outlive a rotation."""
    return [_derive(key, purpose) for key in (settings().app_key, *settings().app_previous_keys)]


def seal(text: str) -> str:
    return _cipher().encrypt(text.encode(errors="backslashreplace")).decode()


def unseal(sealed: str) -> str:
    try:
        return _cipher().decrypt(sealed).decode()
    except InvalidToken:
        raise Undecryptable from None


def key_of(sealed: str) -> int | None:
    """Which key sealed it, in the order of `subkeys`. None if it was none of them."""
    for place, key in enumerate((settings().app_key, *settings().app_previous_keys)):
        with suppress(InvalidToken):
            _fernet(key).extract_timestamp(sealed)  # which checks its signature, and spares decrypting it
            return place
    return None


def _derive(key: str, purpose: str) -> bytes:
    return hmac.digest(key.encode(), purpose.encode(), "sha256")


def _cipher() -> MultiFernet:
    current = settings()
    return _cipher_of(current.app_key, *current.app_previous_keys)


@cache
def _cipher_of(*keys: str) -> MultiFernet:
    return MultiFernet(map(_fernet, keys))


@cache
def _fernet(key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(_derive(key, "encryption")))
