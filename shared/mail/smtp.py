"""SMTP, with connections that are kept for the next mail."""

import base64
import os
import smtplib
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from urllib.parse import unquote, urlsplit

from shared.mail.errors import BadMailCredentials, MailDeferred, MailRefused, MailServerUnreachable, SenderRefused
from shared.mail.refusals import Step, blames_the_installation
from shared.settings import settings
from taskflow import running_attempt

TIMEOUT_SECONDS = 30
#: A server may take this long over a mail that it has been given. Giving up sooner would send it twice.
DATA_TIMEOUT_SECONDS = 120
IDLE_SECONDS = 20
#: Between two tries of a mail that waits for someone to mend the login or the sender.
LONGEST_WAIT_SECONDS = 600
_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}


class Server:
    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._idle: list[tuple[smtplib.SMTP, float]] = []
        self._lock = threading.Lock()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def deliver(self, sender: str, recipient: str, data: bytes) -> str:
        """Returns the server's answer, or raises a `MailError`."""
        with _explained(), self._started(sender, international=not (sender + recipient).isascii()) as connection:
            _expect(connection.rcpt(recipient), Step.RECIPIENT)
            assert connection.sock is not None
            connection.sock.settimeout(DATA_TIMEOUT_SECONDS)
            try:
                answer = connection.data(data)
            except smtplib.SMTPDataError as error:
                answer = (error.smtp_code, error.smtp_error)  # type: ignore[assignment]
            _expect(answer, Step.CONTENT)
            connection.sock.settimeout(TIMEOUT_SECONDS)
            return _spell(*answer)

    def check(self) -> None:
        """Connect and log in, or raise a `MailError`."""
        with _explained(), self._connect():
            pass

    @contextmanager
    def _started(self, sender: str, *, international: bool) -> Iterator[smtplib.SMTP]:
        """A connection that has accepted the sender. It is kept only if the mail goes through."""
        connection = self._reused(sender, international)
        fresh = connection is None
        connection = connection or self._connect()
        try:
            if fresh:
                _begin(connection, sender, international)
            yield connection
        except BaseException:
            connection.close()
            raise
        with self._lock:
            self._idle.append((connection, time.monotonic()))

    def _reused(self, sender: str, international: bool) -> smtplib.SMTP | None:
        """Servers drop idle connections and limit the mails of each. Finding that out costs no attempt."""
        while True:
            with self._lock:
                if not self._idle:
                    return None
                connection, since = self._idle.pop()
            with suppress(OSError, MailDeferred, MailRefused, SenderRefused):
                if time.monotonic() - since < IDLE_SECONDS:
                    _begin(connection, sender, international)
                    return connection
            connection.close()

    def _connect(self) -> smtplib.SMTP:
        url = self._url
        address = (str(url.hostname), url.port or _PORTS[url.scheme], _own_name())
        if url.scheme == "smtps":
            connection: smtplib.SMTP = smtplib.SMTP_SSL(*address, timeout=TIMEOUT_SECONDS, context=self._tls)
        else:
            connection = smtplib.SMTP(*address, timeout=TIMEOUT_SECONDS)
        try:
            if url.scheme == "smtp+starttls":
                connection.starttls(context=self._tls)
            connection.ehlo_or_helo_if_needed()
            if url.username:
                _log_in(connection, unquote(url.username), unquote(url.password or ""))
        except BaseException:
            connection.close()
            raise
        return connection


@cache
def server(url: str) -> Server:
    return Server(url)


def check_mail_server() -> None:
    """Raise a `MailError` unless the server in MAIL_URL, if there is one, lets us in."""
    if (url := settings().mail_url) and url != "memory://":
        server(url).check()


os.register_at_fork(after_in_child=server.cache_clear)


def _log_in(connection: smtplib.SMTP, user: str, password: str) -> None:
    """smtplib's own login takes only ASCII, and loses a refusal if the server hangs up after it."""

    def encoded(text: str) -> str:
        return base64.b64encode(text.encode()).decode()

    offered = connection.esmtp_features.get("auth", "").upper()
    if "OAUTH" in offered and "PLAIN" not in offered and "LOGIN" not in offered:
        refusal = "The mail server takes only OAuth, and TaskFlow logs in with a password. Send through a relay."
        raise BadMailCredentials(refusal, seconds=_wait())
    if "LOGIN" in offered and "PLAIN" not in offered:
        lines = ["AUTH LOGIN", encoded(user), encoded(password)]
    else:
        lines = ["AUTH PLAIN " + encoded(f"\0{user}\0{password}")]
    for line in lines:
        code, text = connection.docmd(line)
        if code >= 500:
            refusal = f"The mail server refused the credentials in MAIL_URL: {_spell(code, text)}"
            raise BadMailCredentials(refusal, seconds=_wait())
        if code not in (235, 334):
            raise MailDeferred(f"The login was not accepted for now: {_spell(code, text)}")


def _begin(connection: smtplib.SMTP, sender: str, international: bool) -> None:
    if international and not connection.has_extn("smtputf8"):
        if not sender.isascii():
            raise SenderRefused("MAIL_FROM is not ASCII, and the mail server does not offer SMTPUTF8.", seconds=_wait())
        raise MailRefused("The address is not ASCII, and the mail server does not offer SMTPUTF8.")
    options = ["SMTPUTF8", *(["BODY=8BITMIME"] if connection.has_extn("8bitmime") else [])] if international else []
    _expect(connection.mail(sender, options), Step.SENDER)


def _expect(answer: tuple[int, bytes], step: Step) -> None:
    code, text = answer
    if 200 <= code < 300:
        return
    if blames_the_installation(step, code, text.decode(errors="replace")):
        raise SenderRefused(f"The mail server refuses to send for us: {_spell(*answer)}", seconds=_wait())
    if code >= 500:
        raise MailRefused(f"{step.value} was refused: {_spell(*answer)}")
    raise MailDeferred(f"{step.value} was not accepted for now: {_spell(*answer)}")


def _wait() -> float:
    attempt = running_attempt()
    return min(1 << min(attempt.attempt, 10), LONGEST_WAIT_SECONDS) if attempt else 0


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except smtplib.SMTPResponseException as error:
        raise MailServerUnreachable(f"The mail server answered {_spell(error.smtp_code, error.smtp_error)}") from error
    except OSError as error:
        raise MailServerUnreachable(f"The mail server cannot be reached: {error}") from error


def _spell(code: int, text: bytes | str) -> str:
    return f"{code} {text.decode(errors='replace') if isinstance(text, bytes) else text}"[:500]


@cache
def _own_name() -> str:
    # smtplib would ask the resolver for this on every connection.
    return smtplib.SMTP().local_hostname or "localhost"
