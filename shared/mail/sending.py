"""Rendering a mail from its templates, and sending it."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from email import message_from_bytes, policy
from email.message import EmailMessage
from functools import cache
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, PackageLoader, StrictUndefined, select_autoescape
from sqlalchemy import Connection, bindparam, insert, select

from shared.addresses import on_the_wire
from shared.mail.errors import SENDER_REFUSED, SENT, MailError, MailRefused, SenderRefused
from shared.mail.history import FOLDER
from shared.mail.message import Mail, sender
from shared.mail.smtp import server
from shared.mail.tables import deliveries
from shared.settings import settings
from shared.storage import storage
from shared.storage.owners import owned_name, owner_name
from shared.users.tables import User
from taskflow import running_attempt
from taskflow.clock import iso
from taskflow.database import OUTAGES, engine, open_transaction, outlast_outage, reading
from taskflow.database.schema import db_now
from taskflow.hosting import masked
from taskflow.hosting.logs import printable


class Retries(TypedDict):
    tries: int
    backoff: Sequence[float]


#: Options for `@job` with which a mail outlasts an outage of four hours.
PATIENT: Retries = {"tries": 30, "backoff": [2, 10, 30, 60, 300, 600]}
#: How long a mail waits while its sender is refused: the time after which mail servers give up (RFC 5321, 4.5.4.1).
GIVE_UP_DAYS = 5

#: What has been sent when MAIL_URL is `memory://`.
outbox: list[EmailMessage] = []
#: By attempt.
_rendered: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()


def render(
    template: str, *, to: User | str, series: str | None = None, unsubscribe: str | None = None, **context: Any
) -> Mail:
    """Render `mail/TEMPLATE.txt`, which also sets `subject`, and `mail/TEMPLATE.html`.

    The mail's identity is its template, its recipient and its `series`: by default, the current run.
    """
    user, address = (to, to.email) if isinstance(to, User) else (None, to)
    context |= {"user": user, "app_url": settings().app_url, "unsubscribe": unsubscribe}
    text: Any = _templates().get_template(f"mail/{template}.txt").make_module(context)
    html = _templates().get_template(f"mail/{template}.html").render(context, subject=text.subject)
    headers = {"List-Unsubscribe": f"<{unsubscribe}>", "List-Unsubscribe-Post": "List-Unsubscribe=One-Click"}
    attempt = running_attempt()
    return Mail(
        to=address,
        name=user.name if user else "",
        subject=text.subject,
        text=str(text).strip() + "\n",
        html=html,
        message_id=_message_id(f"{template} {address}", series),
        headers=headers if unsubscribe else {},
        may_repeat=series is not None or (attempt is not None and attempt.attempt > 1),
    )


def run_series() -> str:
    """A name for the current run that is the same in all its attempts, and in no other installation."""
    attempt = running_attempt()
    if attempt is None:
        return secrets.token_hex(16)
    return hashlib.sha256(f"{attempt.id} {attempt.claim.arguments}".encode()).hexdigest()[:32]


def send(mail: Mail) -> bool:
    """Send it and record the server's answer. False means that it was sent before. Raises a `MailError` if it fails."""
    if mail.may_repeat and _was_sent(mail):
        return False
    try:
        answer, file = transmit(mail)
    except MailError as error:
        if isinstance(error, SenderRefused) and _has_waited_too_long(mail):
            final = MailRefused(f"Given up after {GIVE_UP_DAYS} days. {error}")
            _record(mail, final.status, str(final))
            raise final from None
        _record(mail, error.status, str(error))
        raise
    _record(mail, SENT, answer, file)
    return True


def transmit(mail: Mail) -> tuple[str, str | None]:
    """Hand it over even if the database is down. Returns the answer, and the file if it was caught."""
    url, data = settings().mail_url, mail.as_bytes()
    if url == "memory://":
        outbox.append(message_from_bytes(data.replace(b"\r\n", b"\n"), policy=policy.default))
        return "Kept in memory.", None
    if url is None:
        file = _name_for_caught_mail()
        storage().write(file, [data])
        return "Caught, because MAIL_URL is not set.", file
    return server(url).deliver(sender(), on_the_wire(mail.to), data), None


def _name_for_caught_mail() -> str:
    stem = f"{FOLDER}/{secrets.token_hex(12)}"
    try:
        with reading() as db:
            return owned_name(stem, "eml", owner_name(db.connection()))
    except OUTAGES:
        return f"{stem}.eml"


_WAS_SENT = select(deliveries.c.id).where(deliveries.c.message_id == bindparam("id"), deliveries.c.status == SENT)
_RECORD = insert(deliveries).values(created_at=db_now())


def _was_sent(mail: Mail) -> bool:
    with reading() as db:
        return db.connection().execute(_WAS_SENT, {"id": mail.message_id}).first() is not None


def _has_waited_too_long(mail: Mail) -> bool:
    refused = (deliveries.c.message_id == mail.message_id) & (deliveries.c.status == SENDER_REFUSED)
    long_ago = deliveries.c.created_at < db_now(-GIVE_UP_DAYS * 86400)
    with reading() as db:
        return db.scalar(select(deliveries.c.id).where(refused, long_ago).limit(1)) is not None


def _record(mail: Mail, status: str, answer: str, file: str | None = None) -> None:
    attempt = running_attempt()
    row = {"message_id": mail.message_id, "recipient": mail.to, "subject": printable(mail.subject), "file": file}
    # A spam filter may quote the link that it refuses.
    row |= {"status": status, "answer": printable(masked(answer))}

    def insert_row() -> None:
        # A transaction of its own would cost more than sending the mail does.
        with nullcontext(db.connection()) if (db := open_transaction()) else _autocommit() as connection:
            connection.execute(_RECORD, {**row, "run_id": attempt.id if attempt else None})

    if status == SENT:
        outlast_outage(insert_row)  # failing now would have the mail sent again
    else:
        insert_row()


def _autocommit() -> Connection:
    return engine().connect().execution_options(isolation_level="AUTOCOMMIT")


def _message_id(identity: str, series: str | None) -> str:
    if series is None and (attempt := running_attempt()):
        # A run may send one person the same template more than once.
        seen = _rendered.setdefault(attempt, Counter())
        seen[identity] += 1
        identity += f" {seen[identity]}"
    digest = hashlib.sha256(f"{series or run_series()} {identity}".encode()).hexdigest()[:40]
    return f"<{digest}@{sender().rpartition('@')[2]}>"


@cache
def _templates() -> Environment:
    environment = Environment(
        # The folder lets a project that has TaskFlow installed add templates of its own.
        loader=ChoiceLoader([PackageLoader("templates", "."), FileSystemLoader("templates")]),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"iso": iso, "line": lambda text: " ".join(str(text).splitlines())}
    return environment
