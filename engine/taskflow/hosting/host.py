"""What an app supplies for the engine to run in it. Every answer has a default, which needs only settings."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from taskflow.base.errors import BadInput
from taskflow.base.tasks import in_a_thread
from taskflow.hosting.extension import Extension
from taskflow.hosting.mail import EngineMail
from taskflow.hosting.transactions import Transactions
from taskflow.hosting.under_test import notice_unittest
from taskflow.hosting.variables import Settings

T = TypeVar("T")
_TEST_KEY = secrets.token_urlsafe(32)


class Host(Extension):
    """An adapter for a framework overrides `context`, `session` and `scope`, sets `engine`, and calls `adopt`."""

    #: The modules that define jobs and entries.
    modules: Sequence[str] = ()
    #: The app's own SQLAlchemy engine, whose database the ledger shares. Without one, the settings name it.
    engine: Engine | None = None
    #: For an app whose transactions are not SQLAlchemy's.
    transactions: Transactions | None = None
    #: A worker with several threads keeps one from these queues, whose runs are long.
    slow_queues: Sequence[str] = ()
    dashboard_path = "/ops"
    #: Takes an address and the mail. It raises to be tried again, or raises `Permanent` not to be.
    send_mail: Callable[[str, EngineMail], object] | None = None

    settings_class: type[Settings] = Settings
    _settings: Settings | None = None

    #: Set by `taskflow.testing`, for as long as the tests run.
    test_folder: ClassVar[Path | None] = None
    under_test = False
    #: A worker sets it to its own, since a job may change the working folder.
    folder = Path()

    def __init__(
        self,
        *,
        modules: Sequence[str] = (),
        send_mail: Callable[[str, EngineMail], object] | None = None,
        slow_queues: Sequence[str] = (),
        dashboard_path: str | None = None,
    ) -> None:
        """What is left out stays as the class has it."""
        if isinstance(modules, str) or isinstance(slow_queues, str):
            raise BadInput('`modules` and `slow_queues` are lists, as in modules=["shop.jobs"].')
        self.modules = modules or self.modules
        self.send_mail = send_mail or self.send_mail
        self.slow_queues = slow_queues or self.slow_queues
        self.dashboard_path = "/" + (self.dashboard_path if dashboard_path is None else dashboard_path).strip("/ ")
        if self.dashboard_path == "/":
            raise BadInput("`dashboard_path` needs a path of its own, such as /ops.")

    def settings(self) -> Settings:
        self._settings = self._settings or self._read_settings()
        return self._settings

    def _read_settings(self, *overrides: Mapping[str, Any]) -> Settings:
        notice_unittest()
        self.under_test = Host.test_folder is not None
        if Host.test_folder:
            return self._test_settings(Host.test_folder, *overrides)
        found = self.settings_class.read(os.environ, *overrides)
        if not self.engine:
            found.required_database_url()
        return found

    def _test_settings(self, folder: Path, *overrides: Mapping[str, Any]) -> Settings:
        key, url = map(self.settings_class.variable, ("app_key", "database_url"))
        apart = {} if self.engine else {url: f"sqlite:///{folder}/ledger.db"}
        return quiet(self.settings_class.read({key: _TEST_KEY}, os.environ, apart, *overrides))

    def serve(self, app: Any) -> None:
        """Have the process serve this app, of those that the host has been given."""
        raise NotImplementedError

    def load(self) -> None:
        """Called once, before `modules` are imported."""

    def prepare_engine(self, engine: Engine) -> None:
        """Called with each engine that TaskFlow makes for itself, so that the host can listen to it."""

    def prepare_daemon(self) -> None:
        """Called in each worker and beat, once everything is loaded."""

    def context(self) -> AbstractContextManager[object]:
        """Entered around each call of the host's code, in whichever thread makes it."""
        return nullcontext()

    def lifespan(self) -> AbstractAsyncContextManager[object] | None:
        """Entered on the event loop of each process that runs jobs, before its first, and left after its last."""
        return None

    async def in_a_thread(self, function: Callable[[], T], *, of: str) -> T:
        """For async code, call what blocks and may use the app's connections. Each kind `of` work has its threads."""
        return await in_a_thread(function, of=of)

    def session(self) -> Session | None:
        """The session that the host's code in this thread is using, if any."""
        return None

    def open_session(self) -> Session | None:
        """The session that it would use, made now if need be."""
        return self.session()

    def scope(self) -> dict[str, Any] | None:
        """A place for notes that lasts as long as the present request or `context`, if there is one."""
        return None

    def check_caller(self, *, dispatching: bool = False) -> None:
        """Raise `Refused` if the calling code may belong to another app, whose ledger this is not."""

    def write_file(self, path: str, chunks: Iterable[bytes], append: bool) -> None:
        """For `send_output_to` and `append_output_to`. Writing in place keeps a file's mode and links."""
        (target := self.folder / path).parent.mkdir(0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if append else os.O_TRUNC)
        with os.fdopen(os.open(target, flags, 0o600), "wb") as file:
            file.writelines(chunks)

    def alert_addresses(self, db: Session) -> Sequence[str]:
        """Who gets alerts when the settings name nobody."""
        return ()

    @contextmanager
    def testing(self, folder: Path) -> Iterator[None]:
        """Have one test reach no server and no real ledger, and execute nothing by itself."""
        real = self._settings, self.under_test
        apart = {} if self.engine else {"database_url": f"sqlite:///{folder}/ledger.db"}
        given = quiet(self._settings or self._test_settings(folder))
        self._settings, self.under_test = given.model_copy(update={"queue_connection": "database"} | apart), True
        try:
            yield
        finally:
            self._settings, self.under_test = real


def quiet(given: Settings) -> Settings:
    """For tests, which are to reach no server."""
    driver = "sync" if given.queue_connection == "sync" else "database"
    unset = dict.fromkeys(["redis_url", "heartbeat_url", "alert_webhook_url"])
    return given.model_copy(update={"app_env": "testing", "queue_connection": driver} | unset)
