"""The engine's host in a Django project."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import django
from asgiref.sync import sync_to_async
from django.apps import apps
from django.conf import settings
from django.core import mail
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.signals import connection_created
from django.urls import NoReverseMatch, get_script_prefix, reverse
from django.utils.encoding import iri_to_uri
from django.utils.module_loading import autodiscover_modules, import_string
from sqlalchemy import Engine
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.base.tasks import running_loop
from taskflow.django import contexts
from taskflow.django.connections import (
    is_in_memory,
    ledger_connection,
    make_engine,
    prepare_connection,
    tests_are_running,
)
from taskflow.django.transactions import DjangoTransactions, watch_writes
from taskflow.django.variables import DjangoSettings, read_settings
from taskflow.hosting import EngineMail, Host, Settings, adopt
from taskflow.hosting.current import adopted_host
from taskflow.hosting.host import quiet
from taskflow.hosting.logs import enable_loggers
from taskflow.hosting.under_test import notice_unittest

T = TypeVar("T")
MAIL_SECONDS = 30


class TaskFlow(Host):
    """For more, name a subclass in TASKFLOW_HOST."""

    settings_class = DjangoSettings

    def __init__(self) -> None:
        super().__init__(slow_queues=getattr(settings, "TASKFLOW_SLOW_QUEUES", ()))
        notice_unittest()
        del self.dashboard_path  # the URLconf has it
        self.transactions = DjangoTransactions(self)
        self._in_memory = is_in_memory(ledger_connection())
        self._read_in_tests = False
        setting_changed.connect(self._forget_settings)

    @cached_property
    def engine(self) -> Engine:  # type: ignore[override]
        return make_engine()

    @cached_property
    def dashboard_path(self) -> str:  # type: ignore[override]
        try:
            root = iri_to_uri(get_script_prefix())  # only a request's thread knows it, so TASKFLOW_URL has it
            return "/" + reverse("taskflow:index").removeprefix(root)
        except (NoReverseMatch, AttributeError):  # it is not mounted, or the project has no URLconf
            return Host.dashboard_path

    @property
    def under_test(self) -> bool:  # type: ignore[override]
        """Django's runner starts only after this is made. No other process could reach a database in memory."""
        return self._in_memory or Host.test_folder is not None or tests_are_running()

    def settings(self) -> Settings:
        if self._settings is None or self._read_in_tests != self.under_test:
            self._read_in_tests = self.under_test
            found = read_settings(self.settings_class, in_tests=self._read_in_tests)
            self._settings = quiet(found) if self._read_in_tests else found
        return self._settings

    @contextmanager
    def testing(self, folder: Path) -> Iterator[None]:
        self._settings = self.settings().model_copy(update={"queue_connection": "database"})
        try:
            yield
        finally:
            self._settings = None

    def load(self) -> None:
        autodiscover_modules("jobs")

    def prepare_daemon(self) -> None:
        connections.close_all()  # loading may have opened some, which no job's end would close in this thread

    def context(self) -> AbstractContextManager[object]:
        return contexts.as_a_request(under_test=self.under_test)

    def scope(self) -> dict[str, Any] | None:
        return contexts.scope.get()

    async def in_a_thread(self, function: Callable[[], T], *, of: str) -> T:
        return await sync_to_async(function)()

    def check_caller(self, *, dispatching: bool = False) -> None:
        if dispatching and running_loop() and not os.environ.get("DJANGO_ALLOW_ASYNC_UNSAFE"):
            raise Refused(
                "Async code cannot reach Django's transaction by a plain call. Await adispatch() or asend_signal(), "
                "or use sync_to_async()."
            )

    def alert_addresses(self, db: Session) -> Sequence[str]:
        return [each if isinstance(each, str) else each[1] for each in settings.ADMINS]

    def send_mail(self, address: str, message: EngineMail) -> None:
        backend: Any = mail.mailers.default if hasattr(mail, "mailers") else mail.get_connection()
        if getattr(backend, "timeout", MAIL_SECONDS) is None:
            backend.timeout = MAIL_SECONDS
        subject = " ".join(message.subject.split())
        backend.send_messages([mail.EmailMessage(subject, message.text, settings.SERVER_EMAIL, [address])])

    def _forget_settings(self, setting: str, **_: Any) -> None:
        if setting.startswith(("TASKFLOW_", "SECRET_KEY")) or setting == "TIME_ZONE":
            self._settings = None


def install() -> Host:
    """Make the project's host the process's, unless it is so already."""
    if not isinstance(host := adopted_host(), TaskFlow):
        host = import_string(getattr(settings, "TASKFLOW_HOST", f"{__name__}.TaskFlow"))()
        adopt(host)
        connection_created.connect(prepare_connection)
        connection_created.connect(watch_writes)
        enable_loggers()
    return host


def set_up() -> Host:
    """For a process that `taskflow` has started."""
    if not apps.loading:
        django.setup()
    return install()
