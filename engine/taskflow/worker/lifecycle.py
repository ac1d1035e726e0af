"""The middleware that ties a Dramatiq worker process to the ledger, and decides when the process ends."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import dramatiq
from dramatiq.worker import WorkerThread

from taskflow import broker
from taskflow.base.errors import BadInput, Refused
from taskflow.hosting.logs.background import BackgroundLog, flush_log
from taskflow.jobs.attempt import UNWIND_SECONDS
from taskflow.jobs.broker import LEDGER, OwnMiddleware
from taskflow.worker.lifespan import Lifespan
from taskflow.worker.process import WorkerProcess
from taskflow.worker.runners.choosing import Runners
from taskflow.worker.runners.folder import Folder
from taskflow.worker.runners.forking import Forker
from taskflow.worker.runners.threads import ThreadRunner
from taskflow.worker.scope import Scope
from taskflow.worker.signals import handle_signals
from taskflow.worker.supervisor import News, Role
from taskflow.worker.until_empty import stop_when_empty

log = BackgroundLog(__name__)
#: How long Dramatiq and its middleware may take to stop, once no job is left.
STOP_SECONDS = 8
_REPLACED = "A new process takes over, and this one ends with its last job."


class Lifecycle(OwnMiddleware):
    def __init__(
        self, role: Role, forker: Forker, folder: Folder, stop_dramatiq: Callable[[int, FrameType | None], Any]
    ) -> None:
        self._role, self._forker, self._folder = role, forker, folder
        self._stop_dramatiq = stop_dramatiq
        self._lifespan = Lifespan()
        self._signalled = self._retiring = False
        self._empty_since: float | None = None
        self._leaving = threading.Lock()
        self._left = threading.Event()

    def before_worker_boot(self, _broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        # Dramatiq would apply --queues to the one queue that it sees; the claimer applies it to the real ones.
        try:
            scope = Scope(worker.worker_threads, worker.consumer_whitelist or ())
        except BadInput as error:
            print(f"Error: {error}", file=sys.stderr)
            raise SystemExit(2) from None
        worker.consumer_whitelist = None
        self._forker.prepare(at_once=bool(scope.isolated_jobs))
        self._enter_lifespan()  # only now, since what it opens is no hazard to a fork that has been made already
        broker.consumer = threads = ThreadRunner(lambda message: worker.consumers[LEDGER].handle_message(message))
        self._process = WorkerProcess(self._role, scope, Runners(scope, threads, self._forker, self._folder))
        handle_signals(self._on_signal)
        self._role.tell(News.BOOTED)
        if self._role.replaces:
            log.error("%s This process replaces it.", self._role.replaces)
        self._process.monitor.start(on_tick=self._decide)
        self._process.start()
        stop_when_empty(self._process)

    def after_worker_thread_boot(self, _broker: dramatiq.Broker, thread: Any) -> None:
        if isinstance(thread, WorkerThread):
            thread.process_message = self._process.runners.threads.work  # type: ignore[method-assign]

    def before_worker_shutdown(self, _broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        self._process.drain()
        self._leave_at = time.monotonic() + self._role.shutdown_seconds

    def after_worker_shutdown(self, _broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        """Dramatiq has waited only for its own threads."""
        while self._process.monitor.attempts and time.monotonic() < self._leave_at:
            time.sleep(0.05)
        self._leave()

    def _enter_lifespan(self) -> None:
        try:
            self._lifespan.enter()
        except Refused as error:
            print(f"Error: {error}", file=sys.stderr)
            flush_log()
            os._exit(2)  # it may have left threads, for which Python would wait

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """A signal to the process group arrives twice, and Dramatiq would kill the jobs on the second."""
        self._process.drain()
        if not self._signalled:
            self._signalled = True
            self._stop_dramatiq(number, frame)

    def _decide(self) -> None:
        """Ten times a second, in a thread that waits for no lock, log or database."""
        process = self._process
        process.tend()
        if self._role.orphaned and not self._signalled:
            os.kill(os.getpid(), signal.SIGTERM)
        elif not self._retiring and self._signalled:
            self._retire()
        elif not self._retiring and (size := process.outgrown()):
            log.warning("%s %s", size, _REPLACED)
            self._retire()
        elif not self._retiring and (news := process.outdated()):
            log.info("%s %s", news, _REPLACED)
            self._retire()
        elif not self._retiring and (cause := self._lifespan.trouble() or process.cause_to_retire()):
            log.error("%s %s", cause, _REPLACED)
            self._retire()
        if self._retiring:
            self._end_once_empty()

    def _retire(self) -> None:
        self._retiring = True
        self._process.drain()
        self._role.tell(News.RETIRING)

    def _end_once_empty(self) -> None:
        attempts = self._process.monitor.attempts
        if len(self._process.stuck_for(UNWIND_SECONDS)) < len(attempts):
            self._empty_since = None
            return
        self._empty_since = self._empty_since or time.monotonic()
        if not self._signalled:
            os.kill(os.getpid(), signal.SIGTERM)
        # Dramatiq would wait out its whole grace period for a stuck thread, and for ever for a stuck log.
        if (attempts or time.monotonic() - self._empty_since > STOP_SECONDS) and not self._leaving.locked():
            threading.Thread(target=self._leave_and_exit, name="leaving", daemon=True).start()

    def _leave_and_exit(self) -> None:
        self._leave()
        os._exit(0)

    def _leave(self) -> None:
        """If this never returns, the keeper or the supervisor kills the process."""
        if self._leaving.acquire(blocking=False):
            try:
                if not self._process.monitor.attempts:
                    self._process.runners.loop.helpers.close()
                self._process.leave(self._lifespan.leave)
            finally:
                self._left.set()
        self._left.wait()
