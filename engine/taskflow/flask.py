"""The engine in a Flask app."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol
from urllib.parse import urlsplit
from weakref import ref

from flask import Flask, has_app_context
from flask.ctx import AppContext
from flask.globals import app_ctx
from sqlalchemy import Engine, event
from sqlalchemy.orm import Session, scoped_session

from taskflow import dashboard
from taskflow.base.errors import Refused
from taskflow.database.belonging import refuse_to_wait_for_the_engine
from taskflow.database.host_engine import address_of, follow_by_thread, prepare_host_engine
from taskflow.database.host_work import follow_transactions
from taskflow.hosting import EngineMail, Host, Settings, adopt
from taskflow.hosting.current import adopted_host, is_kept
from taskflow.hosting.logs import enable_loggers

_APP = "taskflow.app"


class FlaskSQLAlchemy(Protocol):
    @property
    def engine(self) -> Engine: ...

    @property
    def engines(self) -> Mapping[str | None, Engine]: ...

    @property
    def session(self) -> Any: ...


@dataclass(eq=False)
class _App:
    """What `init_app` has found out. With an app factory, one `TaskFlow` may have several."""

    db: FlaskSQLAlchemy | Engine | None
    engine: Engine | None
    settings: Settings
    under_test: bool

    @cached_property
    def database(self) -> object:
        """Equal for two apps that surely have the same ledger."""
        return self.settings.database_url, self.engine and address_of(self.engine)


class TaskFlow(Host):
    """Its settings come from the app's config, and then from the environment. For more, override `Host`'s methods."""

    app: Flask
    _served: _App
    #: Whether it is only by chance that the process serves this app, and not one with another database.
    _in_doubt = False

    def __init__(
        self,
        app: Flask | None = None,
        db: FlaskSQLAlchemy | Engine | None = None,
        *,
        modules: Sequence[str] = (),
        may_operate: Callable[[], object] | None = None,
        send_mail: Callable[[str, EngineMail], None] | None = None,
        slow_queues: Sequence[str] = (),
        dashboard_path: str | None = None,
    ) -> None:
        super().__init__(modules=modules, send_mail=send_mail, slow_queues=slow_queues, dashboard_path=dashboard_path)
        self._may_operate = may_operate
        self._db = db
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, db: FlaskSQLAlchemy | Engine | None = None) -> None:
        """For an app factory. Call it after `db.init_app`. A process serves the app that did this last."""
        self._db = db or self._db
        app.extensions.update({_APP: (new := self._prepare(app)), "taskflow": self})
        if not is_kept():
            last = adopted_host()
            rival = last if isinstance(last, TaskFlow) and not new.under_test else None
            in_doubt = rival is not None and (rival._in_doubt or rival._served.database != new.database)
            self.serve(app)
            self._in_doubt = in_doubt
        enable_loggers()
        if "alembic" in sys.modules:  # it is slow to import, and its commands have done so before they load the app
            importlib.import_module("taskflow.migrations.of_the_app")
        self.mount_dashboard(app)

    def serve(self, app: Flask) -> None:
        """Have the process serve this app, which has been through `init_app`."""
        self._in_doubt = False
        if adopted_host() is not self or self.app is not app or self._served is not app.extensions[_APP]:
            self.app, self._served = app, (served := app.extensions[_APP])
            self.engine, self._settings, self.under_test = served.engine, served.settings, served.under_test
            adopt(self)

    def mount_dashboard(self, app: Flask) -> None:
        """Override it to give `taskflow.dashboard.mount` pages of your own."""
        dashboard.mount(app, may_operate=self._may_operate)

    def context(self) -> AbstractContextManager[object]:
        context = self.app.app_context()
        # Setting SERVER_NAME instead would change which requests the app answers.
        if context.url_adapter is None and (address := self.settings().app_url):
            url = urlsplit(address)
            root = url.path or self.app.config["APPLICATION_ROOT"]
            context.url_adapter = self.app.url_map.bind(url.netloc.rpartition("@")[2], root, url_scheme=url.scheme)
        return context

    def session(self) -> Session | None:
        sessions = self._sessions()
        return sessions() if sessions is not None and sessions.registry.has() else None

    def open_session(self) -> Session | None:
        sessions = self._sessions()
        return self.session() or (None if sessions is None else sessions())

    def scope(self) -> dict[str, Any] | None:
        return vars(context.g).setdefault("_taskflow", {}) if (context := _app_context()) else None

    def check_caller(self, *, dispatching: bool = False) -> None:
        theirs = context.app.extensions.get(_APP) if (context := _app_context()) else None
        if theirs is None:
            if dispatching and self._in_doubt:
                raise Refused(
                    "This process has made apps with different databases, and this code runs in the context of none. "
                    'Use `with app.app_context():`, or choose one with `app.extensions["taskflow"].serve(app)`.'
                )
        elif theirs is not self._served and theirs.database != self._served.database:
            raise Refused(
                f"TaskFlow serves one database in a process, here that of the app {self.app.name!r}, and this code "
                "runs in an app that has another. Give each app processes of its own."
            )

    def _prepare(self, app: Flask) -> _App:
        reader = copy(self)  # since this one may go on serving another app
        with app.app_context():
            reader.engine = self._db if isinstance(self._db, Engine | None) else self._db.engine
            binds = [] if isinstance(self._db, Engine | None) else list(self._db.engines.values())
        settings = reader._read_settings(app.config)
        if reader.engine:
            prepare_host_engine(reader.engine, partial(_enter, ref(app)))
            follow_by_thread(reader.engine)
            if reader.engine.dialect.name == "sqlite":
                event.listen(reader.engine, "before_cursor_execute", refuse_to_wait_for_the_engine)
        for each in binds:
            follow_transactions(each)
        return _App(self._db, reader.engine, settings, reader.under_test)

    def _sessions(self) -> scoped_session[Session] | None:
        if (context := _app_context()) is None:
            return None
        db = context.app.extensions.get(_APP, self._served).db
        return None if isinstance(db, Engine | None) else db.session


def _enter(app: ref[Flask]) -> None:
    """The context is dropped and never popped, since the app's teardown could end the caller's session."""
    if living := app():
        living.app_context().push()


def _app_context() -> AppContext | None:
    return app_ctx._get_current_object() if has_app_context() else None  # type: ignore[attr-defined]
