"""The task service as the engine's host."""

import importlib
import importlib.util
import os
import sys
import zoneinfo
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from sqlalchemy import Engine, select
from sqlalchemy.orm import Session

from shared.discovery import import_all
from shared.environment.guard import guard, refusal_listeners
from shared.environment.local_use import refuse_deployed_database
from shared.mail.of_the_engine import send_for_the_engine
from shared.mail.sending import outbox
from shared.settings import Settings, settings
from shared.storage.output import write_output
from shared.users.tables import User
from taskflow import Refused, enter_process
from taskflow.hosting import Host
from taskflow.hosting.keys import generate_key
from workers.extension import ServiceExtension

#: Where `make:job` writes when TaskFlow is installed rather than checked out.
USER_PACKAGE = "taskflow_jobs"


class Service(ServiceExtension, Host):
    settings_class = Settings
    slow_queues = ("exports",)
    send_mail = staticmethod(send_for_the_engine)

    def settings(self) -> Settings:
        return settings()

    def load(self) -> None:
        refuse_deployed_database()
        enter_process()  # every process of the service is TaskFlow's own, a script too
        zoneinfo.reset_tzpath([])  # so jobs, their arguments and pendulum read `tzdata`, as the engine does
        import_all("workers.jobs")
        importlib.import_module("workers.schedule")
        if importlib.util.find_spec(USER_PACKAGE):
            import_all(USER_PACKAGE)

    def prepare_engine(self, engine: Engine) -> None:
        guard(engine)

    def prepare_daemon(self) -> None:
        refusal_listeners.append(_exit_at_once)

    def write_file(self, path: str, chunks: Iterable[bytes], append: bool) -> None:
        write_output(path, chunks, append)

    def alert_addresses(self, db: Session) -> Sequence[str]:
        return db.scalars(select(User.email).where(User.admin, User.active).order_by(User.id)).all()

    @contextmanager
    def testing(self, folder: Path) -> Iterator[None]:
        """Whatever the environment and `.env` say, since either may be production's."""
        from unittest import mock

        settings.cache_clear()
        outbox.clear()
        apart = {"DATABASE_URL": f"sqlite:///{folder}/test.db", "STORAGE_URL": f"{folder}/files"}
        quiet = {"APP_ENV": "testing", "APP_KEY": generate_key(), "MAIL_URL": "memory://"}
        # A space counts as not set, and keeps `.env` from setting it.
        unset = dict.fromkeys(["REDIS_URL", "QUEUE_CONNECTION", "ALERT_WEBHOOK_URL", "HEARTBEAT_URL"], " ")
        try:
            with mock.patch.dict(os.environ, apart | quiet | unset):
                yield
        finally:
            settings.cache_clear()
            # Or the end of the tests would connect to it once more, when its settings are gone.
            for each in folder.glob("test.db*"):
                each.unlink(missing_ok=True)


def _exit_at_once(refusal: Refused) -> NoReturn:
    """The database was away at start, or has been deployed since. An orderly stop would need to write to it."""
    print(f"Error: {refusal}", file=sys.__stderr__, flush=True)
    os._exit(2)


service = Service()
