"""Rendering. The dashboard has a Jinja environment of its own, so that it neither needs nor changes the host's."""

from collections.abc import Sequence
from typing import Any

from flask import current_app, request, session, url_for
from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader

from taskflow.base.plurals import plural
from taskflow.clock import iso
from taskflow.dashboard import wording
from taskflow.dashboard.forms import NOTICES, address_of, csrf_field, csrf_token, take_kept_form, typed_into
from taskflow.dashboard.timeline import shares
from taskflow.ledger.endings import counted_as
from taskflow.operations.run_values import as_text


def environment(pages: Sequence[str], templates: BaseLoader | None, logout: str | None) -> Environment:
    loader = ChoiceLoader([PackageLoader("taskflow.dashboard"), *filter(None, [templates])])
    jinja = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    words = (wording.duration, wording.number, wording.percent, wording.code, wording.linked, as_text, plural)
    times = (
        wording.moment,
        wording.relative,
        wording.clock_time,
        wording.span,
        wording.in_zone,
        wording.whole_times,
        iso,
    )
    jinja.filters |= {each.__name__: each for each in (*words, *times, wording.breakable, wording.megabytes)}
    jinja.globals |= {
        "pages": pages,
        "logout": logout,
        "request": request,
        "url_for": url_for,
        "csrf_field": csrf_field,
        "csrf_token": csrf_token,
        "counted_as": counted_as,
        "shares": shares,
        "typed_into": typed_into,
        "ops": address_of,
    }
    return jinja


def render(template: str, **context: Any) -> str:
    jinja: Environment = current_app.extensions["taskflow.dashboard"]
    notices: list[tuple[str, str]] = []
    # A page that refreshes itself must not take what was meant for another tab.
    if "TaskFlow-Refresh" not in request.headers:
        notices = session.pop(NOTICES) if NOTICES in session else []
        take_kept_form()
    return jinja.get_template(template).render(context, notices=notices)
