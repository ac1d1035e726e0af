"""The dashboard, as a Flask blueprint that any app can mount."""

from collections.abc import Callable, Iterable

from flask import Blueprint, Flask
from jinja2 import BaseLoader

from taskflow.dashboard import access, jobs, overview, run_actions, runs, schedule
from taskflow.dashboard.access import error_page
from taskflow.dashboard.confirming import Question, confirmed
from taskflow.dashboard.forms import about_field, asked, back, check_form, csrf_token, own_page, page_cursor, posted
from taskflow.dashboard.pages import environment, render
from taskflow.hosting import current_host
from taskflow.monitoring.metrics import exposition

__all__ = [
    "Question",
    "about_field",
    "asked",
    "back",
    "check_form",
    "confirmed",
    "csrf_token",
    "error_page",
    "exposition",
    "mount",
    "own_page",
    "page_cursor",
    "posted",
    "render",
]


def mount(
    app: Flask,
    *,
    may_operate: Callable[[], object] | None,
    pages: Iterable[Blueprint] = (),
    templates: BaseLoader | None = None,
    logout: str | None = None,
) -> None:
    """Serve it at the host's `dashboard_path`, to the requests for which `may_operate` returns True.

    Each of the host's own `pages` is listed by its name and leads to its view `index`. Its `templates` can extend
    `taskflow/layout.html`. `logout` is a path to post to.
    """
    root = Blueprint("taskflow", __name__, url_prefix=current_host().dashboard_path, static_folder="static")
    root.enable_openapi = False  # type: ignore[attr-defined]  # APIFlask expects this of every blueprint
    listed = [overview.blueprint, schedule.blueprint, jobs.blueprint, runs.blueprint, runs.failures, *pages]
    for each in (*listed, run_actions.blueprint):
        root.register_blueprint(each)
    access.guard(root, may_operate)
    app.extensions["taskflow.dashboard"] = environment([each.name for each in listed], templates, logout)
    app.register_blueprint(root)
