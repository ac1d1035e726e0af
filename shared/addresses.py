"""Mail addresses."""

import email_validator
import idna

from taskflow import BadInput


def normalise_address(text: str) -> str:
    """The one spelling under which an address is stored and compared."""
    try:
        if len(text) > 320:
            raise email_validator.EmailNotValidError("It is too long.")
        checked = email_validator.validate_email(text.strip(), check_deliverability=False, test_environment=True)
    except email_validator.EmailNotValidError as error:
        raise BadInput(f"{text[:80]!r} is not a mail address. {error}") from None
    return checked.normalized.lower()


def on_the_wire(address: str) -> str:
    """With its domain in ASCII, so that only a non-ASCII local part needs SMTPUTF8."""
    local, _, domain = address.rpartition("@")
    return (
        f"{local}@{idna.encode(domain, uts46=True).decode()}" if local.isascii() and not domain.isascii() else address
    )
