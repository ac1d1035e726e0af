"""How a key such as a `concurrency_key` is stored: as a hash of its value, encrypted so that it cannot be guessed.

The encryption is deterministic, so equal keys are stored alike. And it can be undone, so a process that has both an
old and a new installation key tells that two spellings are one key, without the arguments that they came from.
"""

import hashlib
import re
from contextlib import suppress
from functools import cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from sqlalchemy import ColumnElement, func

from taskflow.hosting import settings
from taskflow.hosting.keys import subkeys
from taskflow.jobs.values.key_text import IN_CLEAR, key_text
from taskflow.ledger.requests import TURN_GATE

PREFIX = "key:"
_ENCRYPTED = re.compile(rf"{PREFIX}[0-9a-f]{{64}}")
#: Versions up to 0.2.0 stored the hash itself.
_BARE = re.compile(r"[0-9a-f]{32}")


def limit_key(value: object) -> str:
    # A secret's digest would make the hash change with the installation's key.
    text = key_text(value, digest_key=IN_CLEAR)
    return _encrypted(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:16], _ciphers()[0])


def spellings(stored: str) -> list[str]:
    """The same key under each of the installation's keys, the current one first."""
    if settings().app_previous_keys and (hashed := decrypted(stored)):
        return list(dict.fromkeys(_encrypted(hashed, cipher) for cipher in _ciphers()))
    return [stored]


def every_spelling(stored: str) -> list[str]:
    """With the bare hash, which starts that were counted long ago may have."""
    return [*spellings(stored), *([hashed.hex()] if (hashed := decrypted(stored)) else [])]


def current_spelling(stored: str) -> str:
    return _encrypted(bytes.fromhex(stored), _ciphers()[0]) if is_bare(stored) else spellings(stored)[0]


def is_encrypted(stored: str) -> bool:
    return bool(_ENCRYPTED.fullmatch(stored))


def is_bare(stored: str | None) -> bool:
    return bool(stored and _BARE.fullmatch(stored))


def holds_a_bare_key(column: ColumnElement[str]) -> ColumnElement[bool]:
    return (func.length(column) == 32) & ~column.startswith(TURN_GATE)


def decrypted(stored: str) -> bytes | None:
    """None if it is no such key, or none of the installation's keys opens it."""
    for cipher in _ciphers() if is_encrypted(stored) else ():
        with suppress(InvalidTag):
            return cipher.decrypt(bytes.fromhex(stored.removeprefix(PREFIX)), None)
    return None


def _encrypted(hashed: bytes, cipher: AESSIV) -> str:
    return PREFIX + cipher.encrypt(hashed, None).hex()


def _ciphers() -> list[AESSIV]:
    current = settings()
    return _ciphers_while(current.app_key, *current.app_previous_keys)


@cache
def _ciphers_while(*_keys: str) -> list[AESSIV]:
    return [AESSIV(key) for key in subkeys("limit keys")]
