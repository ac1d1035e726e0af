"""A mail, and its bytes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from email import policy
from email.header import Header
from email.message import EmailMessage
from email.utils import format_datetime, parseaddr

from shared import clock
from shared.mail.addresses import on_the_wire
from shared.settings import settings

# Headers are encoded here and then left alone. The library would decode whatever in a name looks like an
# encoded word, line breaks included, and fold a long List-Unsubscribe URL into nonsense.
_POLICY = policy.SMTPUTF8.clone(refold_source="none", cte_type="7bit")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9'_-]+( [A-Za-z0-9'_-]+)*")


@dataclass(frozen=True)
class Mail:
    #: Exactly one address.
    to: str
    subject: str
    text: str
    html: str
    message_id: str
    name: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    #: Whether an earlier attempt or run may have sent it already.
    may_repeat: bool = False

    def as_bytes(self) -> bytes:
        message = EmailMessage(_POLICY)
        headers = {
            "From": _mailbox(*parseaddr(settings().mail_from)),
            "To": _mailbox(self.name, self.to),
            "Subject": _encoded(self.subject, "Subject") if _needs_encoding(self.subject) else self.subject,
            "Date": format_datetime(clock.now()),
            "Message-ID": self.message_id,
            "Auto-Submitted": "auto-generated",
            **self.headers,
        }
        message.set_content(self.text)
        message.add_alternative(self.html, subtype="html")
        for name, value in headers.items():
            message.set_raw(name, value)
        return message.as_bytes()


def sender() -> str:
    return on_the_wire(parseaddr(settings().mail_from)[1])


def _mailbox(name: str, address: str) -> str:
    if not name:
        return on_the_wire(address)
    return f"{name if _PLAIN_NAME.fullmatch(name) else _encoded(name, 'From')} <{on_the_wire(address)}>"


def _needs_encoding(text: str) -> bool:
    return not (text.isascii() and text.isprintable()) or "=?" in text or len(text) > 900


def _encoded(text: str, header: str) -> str:
    return Header(" ".join(text.splitlines()), "utf-8", header_name=header).encode()
