"""The engine in a Django project. List `taskflow.django` in INSTALLED_APPS."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from taskflow.django.backend import Backend as Backend


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from taskflow.django.backend import Backend  # only Django 6 has `django.tasks`

    return Backend
