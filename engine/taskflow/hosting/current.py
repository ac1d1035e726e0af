"""Which host this process has."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from taskflow.base.errors import BadInput
from taskflow.hosting.host import Host
from taskflow.hosting.locating import APP_VARIABLE, default_name, import_app
from taskflow.hosting.variables import Settings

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
        adopt_named(default_name())
    assert _host is not None
    return _host


def settings() -> Settings:
    return current_host().settings()


def dashboard_link(page: str = "") -> str:
    """Only a path, unless the settings say where the app is."""
    home = current_host().dashboard_path
    return (settings().app_url or "") + (home.rstrip("/") + page if page else home)


def adopt_named(name: str | None) -> None:
    found = import_app(name) if name else Host()
    host = found if isinstance(found, Host) else getattr(found, "extensions", {}).get("taskflow")
    if not isinstance(host, Host):
        raise BadInput(
            f"{APP_VARIABLE} names an app that has no TaskFlow. In Flask, call TaskFlow(app, db) as it is made. "
            "For an ASGI app, name the TaskFlow itself, as in shop.app:taskflow."
        )
    if host is not found:
        host.serve(found)
    elif host is not _host:
        adopt(host)
