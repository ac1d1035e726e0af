"""What keeps runs waiting: the limits that jobs share, and the order keys that are blocked."""

import re

from flask import Blueprint, request
from werkzeug import Response

from taskflow.admission.limit_control import known_limit, pause_limit, resume_limit, set_limit
from taskflow.base.errors import BadInput
from taskflow.dashboard.forms import BadField, about_field, back, posted
from taskflow.dashboard.pages import render
from taskflow.database import reading, transaction
from taskflow.jobs.policies import Limit
from taskflow.monitoring.blocked_keys import blocked_keys
from taskflow.monitoring.limit_statuses import after_change, after_pause, after_resume, limit_statuses
from taskflow.operations.run_values import brief_arguments

blueprint = Blueprint("limits", __name__, url_prefix="/limits")
KEYS = 50


@blueprint.get("")
def index() -> str:
    with reading() as db:
        limits, keys = limit_statuses(db), blocked_keys(db, limit=KEYS + 1)
        arguments = brief_arguments(db, [each.head for each in keys])
    return render("taskflow/limits.html", limits=limits, keys=keys[:KEYS], more=len(keys) > KEYS, arguments=arguments)


@blueprint.post("/pause")
def pause() -> Response:
    name = _named(request.form["name"])
    with transaction() as db:
        changed = pause_limit(db, name)
    return back(after_pause(name, changed=changed))


@blueprint.post("/resume")
def resume() -> Response:
    name = _named(request.form["name"])
    with transaction() as db:
        changed = resume_limit(db, name)
    return back(after_resume(name, changed=changed))


@blueprint.post("/set")
def change() -> Response:
    name, concurrency = posted("limit", _named), posted("concurrency", _whole_number)
    rate = request.form.get("rate", "").strip() or None
    if concurrency is None and rate is None:
        raise BadField("concurrency", "Give this, a rate, or both.")
    with about_field("concurrency"):
        Limit(name, concurrency=concurrency)
    with about_field("rate"), transaction() as db:
        terms = set_limit(db, name, concurrency=concurrency, rate=rate)
    return back(after_change(name, terms))


@blueprint.post("/reset")
def reset() -> Response:
    name = _named(request.form["name"])
    with transaction() as db:
        terms = set_limit(db, name, reset=True)
    return back(after_change(name, terms))


def _named(typed: str) -> str:
    with reading() as db:
        return known_limit(db, typed)


def _whole_number(typed: str) -> int | None:
    if not re.fullmatch(r"[0-9]{0,9}", text := typed.strip()):
        raise BadInput("Write a whole number, such as 5.")
    return int(text) if text else None
