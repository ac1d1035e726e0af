"""What runs in an attempt's own process. It keeps the worker up to date, since it may die at any moment."""

import atexit
import faulthandler
import math
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import dramatiq

from taskflow.base.descriptors import readable
from taskflow.base.errors import Refused
from taskflow.base.forks import ForkEndsHere
from taskflow.database.naming import connection_name
from taskflow.hosting.logs.background import flush_log
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.broker import broker
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.middleware import process
from taskflow.jobs.output import MirroredOutput
from taskflow.jobs.tracing import flush_telemetry
from taskflow.ledger.claims import Claim, Ending, Outcome, not_started
from taskflow.ledger.messages.publisher import flush_publisher
from taskflow.ledger.tables import Cause
from taskflow.worker.connections import excuse_waits
from taskflow.worker.keeper.descendants import adopt_orphans
from taskflow.worker.lifespan import Lifespan
from taskflow.worker.runners.fork_server import LOAD_SECONDS, Order, ignore_stop_signals
from taskflow.worker.runners.messages import Ended, IfOverdue, Mask, MayStart, News, Ready

TICK_SECONDS = 0.1
#: Its default is to be ignored, so a job is unlikely to have a use for it.
_WAKE = signal.SIGURG
_UNKNOWN_JOB = replace(not_started("the code has changed since its worker started, and lacks the job"), delay=5)


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._connection, self._lock = Connection(descriptor), threading.RLock()

    def tell(self, message: object) -> None:
        with self._lock, suppress(OSError):  # the worker has given this attempt up
            self._connection.send(message)

    def ask(self, message: object) -> Any:
        """The worker answers, or closes its end, or else its keeper kills both."""
        self.tell(message)
        with suppress(EOFError, OSError):
            return self._connection.recv()

    def close(self) -> None:
        self._connection.close()
        self._lock = threading.RLock()


class _OwnAttempt(Attempt):
    """It enforces its own timeouts, since a job in the worker's process may keep the worker from that."""

    _told: News | None = None

    def __init__(self, claim: Claim, channel: _Channel, order: Order) -> None:
        super().__init__(claim, self._tell_of_its_end, may_start=self._is_in_time)
        self.output = MirroredOutput(order.output, lambda passwords: channel.ask(Mask(passwords)))
        self.owned_at = self._start_by = -math.inf
        self.start_its_clock(after=LOAD_SECONDS)
        self._channel, self._deadline, self._telling = channel, order.deadline, threading.RLock()
        self._told = self._news()

    def __setattr__(self, name: str, value: object) -> None:
        """What mirrors a commit cannot wait for the next tick."""
        super().__setattr__(name, value)
        if name in ("claim", "stored") and self._told:
            self.tell_news()

    def note_deadline(self) -> None:
        with self._telling:
            due, outcome = self.first_deadline()
            self._channel.tell(IfOverdue(outcome()))
            self._deadline[0] = math.inf if self.outcome else due

    def tell_news(self) -> None:
        with self._telling:
            if (news := self._news()) != self._told:
                self._told = news
                self._channel.tell(news)

    def _news(self) -> News:
        return News(self.progress, self.claim.failures, self.claim.trace, self.stored, self.has_undos)

    def _is_in_time(self, may_wait: bool) -> bool:
        if may_wait and time.monotonic() > self._start_by:
            self._start_by = self._channel.ask(MayStart()) or -math.inf
            self.start_its_clock()  # only now, since a job in the worker's process may have kept the answer
            self.note_deadline()
        return time.monotonic() <= self._start_by

    def _tell_of_its_end(self, _attempt: Attempt) -> None:
        assert self.outcome is not None
        self.tell_news()
        shape = known_jobs()[self.claim.job].signature.shape if self.outcome.cause is Cause.MISFIT else None
        self._channel.tell(Ended(replace(self.outcome, report=None), self.interrupted, shape))
        if not self.interrupted:
            self._deadline[0] = math.inf


def execute_order(order: Order, worker: dramatiq.Worker, *, shares_the_app: bool) -> NoReturn:
    """To Dramatiq's middleware, this is the whole life of a worker with one thread."""
    try:
        _prepare(order)
        if shares_the_app:
            _part_from_the_other_children()
        channel = _Channel(order.channel)
        os.register_at_fork(after_in_child=channel.close)
        # Its own, since clients and pools cannot cross a fork. To the worker, that is a part of loading the app.
        with Lifespan(), ForkEndsHere():
            if claim := channel.ask(Ready(os.getpid(), connection_name())):
                broker.emit_after("worker_boot", worker)
                broker.emit_after("worker_thread_boot", threading.current_thread())
                _execute(_OwnAttempt(claim, channel, order), order.line)
        if claim:
            with ForkEndsHere():
                _wind_up(worker)
    except Refused as error:
        print(f"Error: {error}", file=sys.stderr)
        os._exit(2)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _prepare(order: Order) -> None:
    ignore_stop_signals()
    signal.signal(_WAKE, lambda *_: None)
    faulthandler.enable(order.output, all_threads=False)
    adopt_orphans()


def _part_from_the_other_children() -> None:
    # The app's clean-up would remove what the next child needs, such as a temporary folder.
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registered_with_atexit = False
    for each in list(finalize._registry):
        each.atexit = False
    if numpy_random := sys.modules.get("numpy.random"):  # Python seeds only its own anew
        numpy_random.seed()


def _execute(attempt: _OwnAttempt, line: int) -> None:
    if attempt.claim.job not in known_jobs():
        attempt.end(_UNKNOWN_JOB)
        return
    attempt.note_deadline()
    threading.Thread(target=_watch, args=(attempt, line), name="monitor", daemon=True).start()
    copy_context().run(process, attempt)


def _watch(attempt: _OwnAttempt, line: int) -> None:
    while not attempt.outcome:
        if readable([line], TICK_SECONDS):
            attempt.end(Outcome(Ending.CANCELLED, "The worker has ended the attempt."))
        if excuse_waits(time.monotonic()):
            attempt.note_deadline()
        attempt.end_if_overdue(time.monotonic())
        attempt.tell_news()
    if attempt.was_thrown_into:  # which reaches a system call only when that returns
        signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)


def _wind_up(worker: dramatiq.Worker) -> None:
    """As a script would: the threads, processes and `atexit` functions that the job has left get their turn."""
    broker.emit_before("worker_thread_shutdown", threading.current_thread())
    broker.emit_before("worker_shutdown", worker)
    broker.emit_after("worker_shutdown", worker)
    threading._shutdown()  # type: ignore[attr-defined]
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_publisher()
    flush_telemetry()
    flush_log()
