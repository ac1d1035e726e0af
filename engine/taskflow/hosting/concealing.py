"""Tags and keys are not encrypted, so one that holds a secret is stored as a keyed digest."""

import hmac
import re
from collections.abc import Collection

from taskflow.base.masking import masked, secrets_among
from taskflow.base.quotations import LEAST_LENGTH, Quotations
from taskflow.hosting.keys import subkeys

DIGEST_START = "secret "
_DIGEST = re.compile(DIGEST_START + r"[0-9a-f]{32}")
_HASH = re.compile(r"[0-9a-f]{32}")


def digest_keys() -> list[bytes]:
    """The current one first."""
    return subkeys("secret keys")


def digest(text: str, key: bytes) -> str:
    """A plain hash would let a weak secret be guessed."""
    return DIGEST_START + hmac.digest(key, text.encode(errors="backslashreplace"), "sha256").hex()[:32]


def concealed(text: str, key: bytes) -> str:
    """As a `SecretStr` with this text is spelled."""
    return digest(repr(text), key)


def holds_a_secret(text: str, secrets: Collection[str]) -> bool:
    """Whether it quotes one of these, may be a hash of one, or has what looks like a password."""
    text = _DIGEST.sub("", text)
    if ("=" in text or "://" in text or "eyJ" in text) and masked(text) != text:
        return True
    if not secrets:
        return False
    text, secrets = text.casefold(), [each.casefold() for each in secrets]
    short = {each for each in secrets if len(each) < LEAST_LENGTH}
    words = {text, *re.findall(r"[^\W_]+", text)}
    return bool(short & words or _HASH.search(text) or Quotations(secrets).spans(text))


def stored_tag(tag: str, secrets: Collection[str]) -> str:
    """In `name:value`, the name stays readable if it can."""
    name, _, value = tag.partition(":")
    if _DIGEST.fullmatch(value) or not (holds_a_secret(tag, secrets) or secrets_among({name: value})):
        return tag
    key = digest_keys()[0]
    return f"{name}:{concealed(value, key)}" if value and not holds_a_secret(name, secrets) else concealed(tag, key)


def forms_of_key(typed: str) -> list[str]:
    """Each way in which what an operator looks for may be stored."""
    return [typed, *(concealed(typed, key) for key in digest_keys())]


def forms_of_tag(typed: str) -> list[str]:
    name, _, value = typed.partition(":")
    return [*forms_of_key(typed), *(f"{name}:{concealed(value, key)}" for key in digest_keys())]
