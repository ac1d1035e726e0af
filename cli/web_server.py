"""gunicorn, configured for TaskFlow."""

import logging
import re
import resource
from typing import Any

import psutil
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from api.app import create_app
from cli.web_worker import WebWorker
from shared.settings import settings
from taskflow import BadInput
from taskflow.hosting import require_temporary_folder

CONNECTIONS = 1000
#: What requests get to finish after SIGTERM. Many hosts kill a process after 30.
SHUTDOWN_SECONDS = 20


class _SharedLog(Logger):  # type: ignore[misc]
    """Sends gunicorn's own lines through TaskFlow's log, so that all are in one format."""

    def setup(self, cfg: Any) -> None:
        self.loglevel = logging.getLogger().level
        self.error_log.propagate = True


class WebServer(BaseApplication):  # type: ignore[misc]
    def __init__(self, address: str, workers: int, threads: int, keep_alive: int) -> None:
        require_temporary_folder()  # for gunicorn's signs of life, and for large requests and answers
        self._options = {
            "bind": address,
            "workers": workers,
            "worker_class": WebWorker,
            "worker_connections": _possible_connections(),
            "threads": threads,
            "preload_app": True,
            "keepalive": keep_alive,
            "graceful_timeout": SHUTDOWN_SECONDS,
            "control_socket_disable": True,
            "logger_class": _SharedLog,
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        return create_app(self.cfg.threads)


def listening_address(given: str | None) -> str:
    """With the host and the port that it leaves out."""
    text = (given or "").strip()
    if text.count(":") > 1 and "[" not in text:
        text = f"[{text}]"
    found = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]*)(?::([0-9]{1,5}))?", text)
    if not found or found[1].isdigit() or not 0 < int(found[2] or 1) < 65536:
        raise BadInput(f"--bind takes an address such as 10.0.0.5, 127.0.0.1:8000, :8000 or [::], not {given!r}.")
    host = found[1] or ("0.0.0.0" if settings().deployed else "127.0.0.1")
    return f"{host}:{found[2] or settings().port}"


def _possible_connections() -> int:
    """A worker dies if it runs out of files. A connection may need two, and the jobs' modules may hold many."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed == resource.RLIM_INFINITY:
        return CONNECTIONS
    return min((allowed - psutil.Process().num_fds()) // 3, CONNECTIONS)
