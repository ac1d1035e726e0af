from contextlib import suppress
from email.message import EmailMessage

from flask import Blueprint, Response, url_for

from api.ops.access import operator
from shared.addresses import normalise_address
from shared.mail.history import caught_mail, list_deliveries
from taskflow import BadInput, Forbidden
from taskflow.dashboard import asked, page_cursor, render
from taskflow.database import reading

blueprint = Blueprint("mail", __name__)
PAGE = 50
# The mail's HTML has an origin of its own, and can neither run scripts nor load anything.
_SANDBOX = (
    "sandbox allow-popups allow-popups-to-escape-sandbox; "
    "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'"
)


@blueprint.get("/mail")
def index() -> str:
    to = asked("to", _recipient)
    with reading() as db:
        deliveries = list_deliveries(db, limit=PAGE + 1, before=page_cursor(), to=to)
    more = len(deliveries) > PAGE and url_for(".index", before=deliveries[PAGE - 1].id, to=to)
    return render("ops/mail.html", deliveries=deliveries[:PAGE], more=more, to=to)


@blueprint.get("/mail/<int:id>")
def show(id: int) -> str:
    mail = _caught(id)
    return render("ops/caught.html", id=id, mail=mail, text=_part(mail, "plain"))


@blueprint.get("/mail/<int:id>/html")
def html(id: int) -> Response:
    page = '<!doctype html><base target="_blank">' + _part(_caught(id), "html")
    return Response(page, headers={"Content-Security-Policy": _SANDBOX})


def _recipient(typed: str) -> str:
    """A mail program copies an address as `Ana <ana@example.com>`."""
    if len(typed) > 600:
        raise BadInput("That is longer than any address.")
    address = typed.rpartition("<")[2].removesuffix(">").strip().lower()
    with suppress(BadInput):  # it may be only a part of one
        return normalise_address(address)
    return address


def _caught(delivery_id: int) -> EmailMessage:
    if operator().is_program:
        raise Forbidden("A program's token cannot read mail, whose links reset passwords. Log in to do that.")
    with reading() as db:
        return caught_mail(db, delivery_id)


def _part(mail: EmailMessage, subtype: str) -> str:
    part = mail.get_body((subtype,))
    return str(part.get_content()) if part else ""
