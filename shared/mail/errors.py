"""How sending can fail. Each class tells the executor whether to try again."""

from shared.queue.errors import Permanent, Postpone

SENT, REFUSED, DEFERRED, UNREACHABLE, BAD_CREDENTIALS = (
    "sent",
    "refused",
    "deferred",
    "unreachable",
    "bad credentials",
)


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
