"""Mail addresses."""

import email_validator

from shared.errors import BadInput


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
    if address.isascii():
        return address
    checked = email_validator.validate_email(address, check_deliverability=False, test_environment=True)
    return checked.ascii_email or address
