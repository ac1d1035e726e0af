"""What needs attention about mail."""

from collections.abc import Iterator

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from shared.mail.errors import BAD_CREDENTIALS, REFUSED, SENDER_REFUSED, SENT, UNREACHABLE, MailError
from shared.mail.history import list_deliveries
from shared.mail.smtp import LONGEST_WAIT_SECONDS, check_mail_server
from shared.mail.tables import deliveries
from taskflow.database.schema import db_now
from taskflow.hosting import Finding


def mail_findings(db: Session) -> Iterator[Finding]:
    for latest in list_deliveries(db, limit=1):
        if latest.status in (UNREACHABLE, BAD_CREDENTIALS):
            title = "The mail server is unreachable" if latest.status == UNREACHABLE else "The mail login is refused"
            remedy = "Check the mail server and MAIL_URL. Mail that is waiting is tried again by itself."
            yield Finding("mail", title, latest.answer, remedy, "/mail")
        if answer := latest.answer if latest.status == SENDER_REFUSED else _refusal_of_a_waiting_mail(db):
            remedy = (
                "Check MAIL_FROM, what the login in MAIL_URL may send, and its quota. "
                "Mail that is waiting is tried again by itself."
            )
            yield Finding("mail-sender", "The mail server refuses the sender", answer, remedy, "/mail")


def _refusal_of_a_waiting_mail(db: Session) -> str | None:
    """Other mail may get through meanwhile: a server that will not relay still takes its own domain's."""
    later = deliveries.alias("later")
    settled = exists().where(
        later.c.message_id == deliveries.c.message_id, later.c.id > deliveries.c.id, later.c.status.in_([SENT, REFUSED])
    )
    lately = deliveries.c.created_at > db_now(-2 * LONGEST_WAIT_SECONDS)
    refused = select(deliveries.c.answer).where(lately, deliveries.c.status == SENDER_REFUSED, ~settled)
    answer: str | None = db.scalar(refused.order_by(deliveries.c.created_at.desc()).limit(1))
    return answer


def still_stands(finding: Finding) -> bool:
    """The last delivery may have been long ago, so ask the mail server itself."""
    try:
        if finding.key == "mail":
            check_mail_server()
            return False
    except MailError:
        pass
    return True
