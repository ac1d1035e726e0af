"""The engine's settings in a Django project, whose own supply the defaults."""

import base64
import hmac
import os
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.encoding import force_bytes

from taskflow.base.errors import BadInput
from taskflow.hosting import Settings


class DjangoSettings(Settings):
    def key_variables(self) -> tuple[str, str]:
        is_djangos = self.app_key in _derived_keys()
        return ("SECRET_KEY", "SECRET_KEY_FALLBACKS") if is_djangos else super().key_variables()


def read_settings(kind: type[Settings], *, in_tests: bool) -> Settings:
    """From settings.py, and then from the environment."""
    try:
        derived = _derived_keys()
    except ImproperlyConfigured:  # it has no SECRET_KEY
        derived = []
    defaults = {"TASKFLOW_KEY": next(iter(derived), None), "TASKFLOW_SCHEDULE_TIMEZONE": settings.TIME_ZONE}
    given: dict[str, Any] = {name: getattr(settings, name) for name in kind.variables() if hasattr(settings, name)}
    found = kind.read(defaults, os.environ, given)
    if found.database_url and not in_tests:
        raise BadInput(
            "In Django, the ledger is in one of DATABASES, so that a run commits with the project's own changes. "
            "Unset TASKFLOW_DATABASE_URL. For another than `default`, give its alias as TASKFLOW_DATABASE."
        )
    # Also beside a TASKFLOW_KEY, or giving the project one would lose the runs that are waiting.
    previous = [each for each in dict.fromkeys([*found.app_previous_keys, *derived]) if each != found.app_key]
    return found.model_copy(update={"app_previous_keys": previous})


def _derived_keys() -> list[str]:
    secrets = (force_bytes(each) for each in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS))
    return [base64.urlsafe_b64encode(hmac.digest(each, b"taskflow", "sha256")).decode()[:43] for each in secrets]
