"""The dashboard: a Flask blueprint that a Flask app mounts, and a WSGI app around it for every other host.

Its names are imported when they are first used, since those hosts need no Flask until they serve a page.
"""

import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from taskflow.dashboard.access import error_page
    from taskflow.dashboard.confirming import Question, confirmed
    from taskflow.dashboard.forms import about_field, asked, back, check_form, csrf_token, own_page, page_cursor, posted
    from taskflow.dashboard.mounting import mount
    from taskflow.dashboard.pages import render
    from taskflow.monitoring.metrics import exposition
else:
    _MODULES = {
        "dashboard.access": ["error_page"],
        "dashboard.confirming": ["Question", "confirmed"],
        "dashboard.forms": [
            "about_field",
            "asked",
            "back",
            "check_form",
            "csrf_token",
            "own_page",
            "page_cursor",
            "posted",
        ],
        "dashboard.mounting": ["mount"],
        "dashboard.pages": ["render"],
        "monitoring.metrics": ["exposition"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"taskflow.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
