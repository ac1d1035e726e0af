"""The engine in an ASGI app, such as one of FastAPI, Starlette, Litestar or Quart."""

import asyncio
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from taskflow.base.context_vars import Bound
from taskflow.base.errors import BadInput, Refused
from taskflow.base.tasks import running_loop
from taskflow.database.async_drivers import in_greenlet
from taskflow.database.async_engine import stand_in_for
from taskflow.database.belonging import refuse_to_wait_for_the_engine
from taskflow.database.host_engine import address_of, follow_by_thread, prepare_host_engine
from taskflow.database.host_work import follow_across_tasks
from taskflow.database.listening import listen_once
from taskflow.database.writes import through_its_driver
from taskflow.hosting import EngineMail, Host, adopt
from taskflow.hosting.asgi_lifespan import App, lifespan_of
from taskflow.hosting.current import adopted_host, is_kept
from taskflow.hosting.logs import enable_loggers

if TYPE_CHECKING:
    from starlette.requests import Request


class _Scope(NamedTuple):
    notes: dict[str, Any]
    #: The task or thread that it is for. One that a job's `context` has made is for all of the job's.
    owner: ref[Any] | None = None


_SESSIONS = "taskflow.sessions"
_scope: ContextVar[_Scope | None] = ContextVar("asgi_scope", default=None)


class TaskFlow(Host):
    """Its settings come from the environment. For more, override `Host`'s methods."""

    #: The app whose lifespan a worker runs. Assign it once the app is made.
    app: App | None = None
    #: Whether it is only by chance that the process serves this host, and not one with another database.
    _in_doubt = False

    def __init__(
        self,
        engine: AsyncEngine | Engine | None = None,
        *,
        modules: Sequence[str] = (),
        may_operate: "Callable[[Request], object] | None" = None,
        send_mail: Callable[[str, EngineMail], Any] | None = None,
        slow_queues: Sequence[str] = (),
        dashboard_path: str | None = None,
        lifespan: Callable[[], AbstractAsyncContextManager[object]] | None = None,
    ) -> None:
        super().__init__(modules=modules, send_mail=send_mail, slow_queues=slow_queues, dashboard_path=dashboard_path)
        if not isinstance(engine, AsyncEngine | Engine | None):
            raise BadInput(f"TaskFlow takes the app's AsyncEngine or Engine first, not a {type(engine).__name__}.")
        _check_lifespan(lifespan)
        self._may_operate, self._lifespan = may_operate, lifespan
        #: In a worker, what the lifespan of `app` has yielded, which a request finds in `request.state`.
        self.state: dict[str, Any] = {}
        self._async_engine = engine if isinstance(engine, AsyncEngine) else None
        if engine is not None:
            self.engine = _prepared(engine)
        self.settings()
        if not is_kept():
            last = adopted_host()
            rival = last if isinstance(last, TaskFlow) and not self.under_test else None
            self._in_doubt = rival is not None and (rival._in_doubt or rival._database != self._database)
            adopt(self)
        enable_loggers()
        if "alembic" in sys.modules:  # it is slow to import, and its commands have done so before they load the app
            importlib.import_module("taskflow.migrations.of_the_app")

    @cached_property
    def dashboard(self) -> App:
        """An ASGI app, to be mounted at `dashboard_path`."""
        from taskflow.dashboard.asgi import asgi_app

        return asgi_app(self._may_operate)

    def serve(self, app: App | None = None) -> None:
        """Have the process serve this host, of those that it has made, and a worker run the lifespan of this app."""
        self.app, self._in_doubt = app or self.app, False
        if adopted_host() is not self:
            adopt(self)

    def lifespan(self) -> AbstractAsyncContextManager[object] | None:
        if self._lifespan and self.app:
            raise BadInput("TaskFlow has both a `lifespan` and an `app`. Give it only one.")
        if self.app:
            return lifespan_of(self.app, self.state)
        return self._lifespan() if self._lifespan else None

    @contextmanager
    def context(self) -> Iterator[None]:
        with Bound(_scope, own := _Scope({})):
            try:
                yield
            finally:
                for made in own.notes.get(_SESSIONS, ()):  # which nobody else closes
                    with suppress(SQLAlchemyError, TimeoutError):
                        through_its_driver(made.sync_session, made.sync_session.rollback)

    def scope(self) -> dict[str, Any]:
        """No middleware tells where a request begins. So each task has its own, which starts as its maker's was."""
        owner = (running_loop() and asyncio.current_task()) or threading.current_thread()
        found = _scope.get()
        if found is None or (found.owner and found.owner() is not owner):
            inherited = found.notes if found and not _begins_a_request(owner) else {}
            _scope.set(found := _Scope({name: copy(note) for name, note in inherited.copy().items()}, ref(owner)))
        return found.notes

    def open_session(self) -> Session | None:
        """For a bare `async with completing()`."""
        if not (self._async_engine and in_greenlet()):
            return None
        session = AsyncSession(self._async_engine, expire_on_commit=False)
        self.scope().setdefault(_SESSIONS, []).append(session)
        return session.sync_session

    def check_caller(self, *, dispatching: bool = False) -> None:
        if dispatching and self._in_doubt:
            raise Refused(
                "This process has made several TaskFlow objects with different databases, and can serve only one. "
                "Give each app processes of its own, or choose one with `taskflow.serve()`."
            )

    @cached_property
    def _database(self) -> object:
        """Equal for two hosts that surely have the same ledger."""
        return self.settings().database_url, self.engine and address_of(self.engine)


def _prepared(given: AsyncEngine | Engine) -> Engine:
    engine = given.sync_engine if isinstance(given, AsyncEngine) else given
    prepare_host_engine(engine)
    follow_across_tasks(engine)
    if engine.dialect.name == "sqlite":
        listen_once(engine, "before_cursor_execute", refuse_to_wait_for_the_engine)
    if not engine.dialect.is_async:
        return engine
    follow_by_thread(engine)
    return stand_in_for(engine)


def _check_lifespan(lifespan: Any) -> None:
    try:
        if lifespan is not None:
            inspect.signature(lifespan).bind()
    except TypeError:
        raise BadInput(
            "`lifespan` takes a function of no arguments that returns an async context manager. "
            "For the app's own, write `taskflow.app = app` once the app is made."
        ) from None


def _begins_a_request(owner: object) -> bool:
    """Uvicorn may start one with the context variables of the last request on the same connection."""
    frame = getattr(owner.get_coro(), "cr_frame", None) if isinstance(owner, asyncio.Task) else None
    return frame is not None and frame.f_globals.get("__name__", "").startswith("uvicorn.protocols.")
