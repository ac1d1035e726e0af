"""Which host this process has."""

import importlib
import inspect
import os
import re
from collections.abc import Callable
from functools import wraps
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from taskflow.base.errors import BadInput, Refused
from taskflow.base.redaction import redact
from taskflow.hosting.host import Host
from taskflow.hosting.variables import Settings

APP_VARIABLE = "TASKFLOW_APP"
#: An installed package can name its host under this entry point, in place of TASKFLOW_APP.
ENTRY_POINT = "taskflow.app"
T = TypeVar("T")
_host: Host | None = None
#: What has been made for that host, by the function that made it.
_belongings: dict[object, Any] = {}
_UNMADE = object()
_kept = False


def adopt(host: Host) -> None:
    """Make this the process's host, in place of any other."""
    global _host, _kept
    _host, _kept = host, False
    while _belongings:
        if close := getattr(_belongings.popitem()[1], "close", None):
            close()


def per_host(make: Callable[[], T]) -> Callable[[], T]:
    """As `functools.cache`, for what is made from a host's settings. It goes with its host, closed if it can be."""

    @wraps(make)
    def made() -> T:
        found: T = _belongings.get(make, _UNMADE)
        return _belongings.setdefault(make, make()) if found is _UNMADE else found

    return made


def keep_host() -> None:
    """For a worker or a beat, which an app that its jobs make must not lead to another database."""
    global _kept
    current_host()
    _kept = True


def is_kept() -> bool:
    return _kept


def adopted_host() -> Host | None:
    """Unlike `current_host`, this loads none."""
    return _host


def current_host() -> Host:
    if _host is None:
        adopt_named(_default_name())
    assert _host is not None
    return _host


def settings() -> Settings:
    return current_host().settings()


def dashboard_link(page: str = "") -> str:
    """Only a path, unless the settings say where the app is."""
    return f"{settings().app_url or ''}{current_host().dashboard_path}{page}"


def adopt_named(name: str | None) -> None:
    """It takes what `flask --app` does, and also `module:attribute` for a host or a function that makes one."""
    found = _import(name) if name else Host()
    host = found if isinstance(found, Host) else getattr(found, "extensions", {}).get("taskflow")
    if not isinstance(host, Host):
        raise BadInput(f"{APP_VARIABLE} names an app that has no TaskFlow. Call TaskFlow(app, db) as it is made.")
    if host is not found:
        host.serve(found)
    elif host is not _host:
        adopt(host)


def load_env_files(name: str | None) -> None:
    """As the `flask` command does, or the two could use different databases. An installed host reads its own."""
    name = name or os.environ.get(APP_VARIABLE, "").strip()
    if _host or name in _installed() or (not name and _default_name() and not _env_files_choose_a_host()):
        return
    if _flask_cli().get_load_dotenv():
        _flask_cli().load_dotenv()


def _env_files_choose_a_host() -> bool:
    texts = (
        path.read_bytes() for path in (Path(".env"), Path(".flaskenv")) if os.access(path, os.R_OK) and path.is_file()
    )
    return any(re.search(rb"(?m)^[ \t]*(export +)?TASKFLOW_(APP|KEY) *= *\S", text) for text in texts)


def _default_name() -> str | None:
    if name := os.environ.get(APP_VARIABLE, "").strip():
        return name
    if os.environ.get(Settings.variable("app_key")):
        return None
    return next(iter(_installed()), None)


def _installed() -> list[str]:
    return [each.value for each in entry_points(group=ENTRY_POINT)]


def _import(name: str) -> object:
    path, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(path if name in _installed() else _flask_cli().prepare_import(path))
        found = getattr(module, attribute.removesuffix("()") or "app", None)
        if isinstance(found, Host) or inspect.isfunction(found):
            return found if isinstance(found, Host) else found()
        return _flask_cli().find_app_by_string(module, attribute) if attribute else _flask_cli().find_best_app(module)
    except Refused:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise BadInput(f"{APP_VARIABLE} names {redact(name)}, which cannot be loaded. {redact(problem)}") from error


def _flask_cli() -> ModuleType:
    """Flask is slow to import, and a host need not use it."""
    return importlib.import_module("flask.cli")
