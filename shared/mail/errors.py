"""How sending can fail. Each class tells the executor whether to try again."""

from taskflow import Permanent, Postpone

SENT, REFUSED, DEFERRED, UNREACHABLE = "sent", "refused", "deferred", "unreachable"
BAD_CREDENTIALS, SENDER_REFUSED = "bad credentials", "sender refused"


class MailError(Exception):
    status: str


class MailRefused(MailError, Permanent):
    """The server will never take this mail: a 5xx for its recipient or its content."""

    status = REFUSED


class MailDeferred(MailError):
    status = DEFERRED


class MailServerUnreachable(MailError):
    status = UNREACHABLE


class BadMailCredentials(MailError, Postpone):
    """Only a person can mend this, however long that takes, so it costs no tries."""

    status = BAD_CREDENTIALS


class SenderRefused(MailError, Postpone):
    """The server refuses this installation: its address, its right to relay or its quota. That costs no tries."""

    status = SENDER_REFUSED
