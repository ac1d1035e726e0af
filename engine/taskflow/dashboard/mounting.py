"""The dashboard as a blueprint in a Flask app."""

from collections.abc import Callable, Iterable

from flask import Blueprint, Flask
from jinja2 import BaseLoader

from taskflow.dashboard import access, jobs, limits, overview, run_actions, runs, schedule
from taskflow.dashboard.pages import environment
from taskflow.hosting import current_host


def mount(
    app: Flask,
    *,
    may_operate: Callable[[], object] | None,
    pages: Iterable[Blueprint] = (),
    templates: BaseLoader | None = None,
    logout: str | None = None,
    path: str | None = None,
) -> None:
    """Serve it at `path` or the host's `dashboard_path`, to the requests for which `may_operate` returns True.

    Each of the host's own `pages` is listed by its name and leads to its view `index`. Its `templates` can extend
    `taskflow/layout.html`. `logout` is a path to post to.
    """
    root = Blueprint("taskflow", __name__, url_prefix=path or current_host().dashboard_path, static_folder="static")
    root.enable_openapi = False  # type: ignore[attr-defined]  # APIFlask expects this of every blueprint
    own = [overview.blueprint, schedule.blueprint, jobs.blueprint, runs.blueprint, runs.failures, limits.blueprint]
    listed = [*own, *pages]
    for each in (*listed, run_actions.blueprint):
        root.register_blueprint(each)
    access.guard(root, may_operate)
    app.extensions["taskflow.dashboard"] = environment([each.name for each in listed], templates, logout)
    app.register_blueprint(root)
    for rule in app.url_map.iter_rules():
        if rule.endpoint.startswith(f"{root.name}."):
            rule.strict_slashes = False  # a slash at the end leads to the same page, as in the other hosts
