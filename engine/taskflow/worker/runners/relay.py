"""The worker's side of one child. It keeps the attempt as the child last described it."""

import json
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import psutil
from sqlalchemy.exc import SQLAlchemyError

from taskflow.admission.starting import limited_jobs
from taskflow.base.descriptors import readable
from taskflow.base.errors import Interrupted, Refused, Suspended
from taskflow.database import on_postgresql
from taskflow.database.bounded import bounded_transaction
from taskflow.database.other_sessions import end_transactions
from taskflow.database.service_loop import FailureLog
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.claims import Ending, Outcome, cut_short, lost_with_others, not_started
from taskflow.ledger.tables import Cause
from taskflow.ledger.transitions import backoff_after
from taskflow.schedule.output_files import give_up_output
from taskflow.worker.keeper.descendants import descendants, kill_all
from taskflow.worker.keeper.verdict import how_it_ended
from taskflow.worker.runners.fork_server import LOAD_SECONDS, Exit
from taskflow.worker.runners.forking import Forker
from taskflow.worker.runners.messages import Ended, IfOverdue, Mask, MayStart, News, Ready
from taskflow.worker.start_check import StartCheck

log = BackgroundLog("taskflow.runs")
TICK_SECONDS = 0.25
#: How long a child may go on once its job has returned.
EXIT_SECONDS = 10
#: How long a run waits that no child could start.
RETRY_SECONDS = 5


class Relay:
    def __init__(self, attempt: Attempt, forker: Forker, stack: ExitStack, failures: FailureLog) -> None:
        self._attempt, self._forker, self._failures = attempt, forker, failures
        self._job = known_jobs()[attempt.claim.job]
        self._waits_for_the_server = forker.is_loading
        self._ready: Ready | None = None
        self._process: psutil.Process | None = None
        self._if_overdue: Outcome | None = None
        self._ended: Ended | None = None
        self._exit: Exit | None = None
        self._is_there = True
        attempt.may_return = self._job.signature.may_return
        with ExitStack() as theirs:
            (ours, channel), (self._line, line) = (_pair(stack, theirs) for _ in range(2))
            self._channel = stack.enter_context(Connection(ours.detach()))
            forker.order(self._job.max_memory, channel.fileno(), attempt.output.pipe(), line.fileno())
        self._watched = [self._channel.fileno(), self._line.fileno()]
        stack.callback(self._stop)

    def run(self) -> None:
        attempt = self._attempt
        with suppress(Interrupted), attempt.stopped_by(self._stop):
            while self._is_there and not (self._ended and not self._ended.still_running):
                self._listen()
            if self._ready and not self._is_there:
                _clean_up_after(attempt, self._ready.connection_name)
        attempt.end(self._outcome())
        give_up = time.monotonic() + EXIT_SECONDS
        while self._is_there and time.monotonic() < give_up:
            self._listen()
        if self._is_there:
            log.warning("Its process is ended, with the threads that the job has left.", extra={"run_id": attempt.id})

    def _listen(self) -> None:
        ready = readable(self._watched, TICK_SECONDS)
        if self._channel.fileno() in ready:  # first, for its last words
            try:
                self._hear(self._channel.recv())
            except (EOFError, OSError):
                self._watched.remove(self._channel.fileno())
        elif ready and (answer := self._line.recv(1000)):
            self._exit, self._is_there = Exit(*json.loads(answer)), False
        elif not self._forker.is_alive():
            kill_all([*descendants(self._process), self._process] if self._process else [])
            self._is_there = False
        elif self._attempt.outcome and not self._ready:  # it will find nobody to give it a claim
            self._is_there = False
            if self._attempt.age > LOAD_SECONDS:
                self._forker.close()

    def _hear(self, message: Any) -> None:
        attempt = self._attempt
        match message:
            case Ready():
                self._welcome(message)
            case MayStart():
                self._channel.send(self._start_by())
            case Mask(passwords):
                attempt.output.mask(passwords)
                self._channel.send(None)
            case News():
                attempt.claim = attempt.claim._replace(failures=message.failures, trace=message.trace)
                attempt.progress, attempt.stored = message.progress, message.stored
                attempt.has_undos_elsewhere = message.has_undos
            case IfOverdue(outcome):
                self._if_overdue = outcome
            case Ended():
                self._ended = message
                if message.still_running:  # for a timeout
                    attempt.end(message.outcome)

    def _welcome(self, ready: Ready) -> None:
        attempt, self._ready, self._forker.is_loading = self._attempt, ready, False
        self._failures.succeeded()
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(ready.pid)
        attempt.start_its_clock(after=LOAD_SECONDS)  # the child and its server keep the attempt's own time
        is_late = time.monotonic() > self._start_check.until
        if is_late and self._waits_for_the_server and self._job.name in limited_jobs(counting_starts=True):
            attempt.end(not_started("its place under its rate passed while the app was loaded for it"))
        self._start_check.renew()
        self._channel.send(None if attempt.outcome else attempt.claim)

    @property
    def _start_check(self) -> StartCheck:
        assert isinstance(self._attempt.may_start, StartCheck)
        return self._attempt.may_start

    def _start_by(self) -> float | None:
        with suppress(Suspended, Interrupted):
            self._attempt.begin(may_wait=True, is_next=True)
            return self._start_check.until
        return None

    def _stop(self) -> None:
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def _outcome(self) -> Outcome:
        claim, gone = self._attempt.claim, self._exit
        if self._ended:
            # If the files have changed under this worker, it would take such a run again at once.
            has_other_code = self._ended.misfit_shape not in (None, self._job.signature.shape)
            return replace(self._ended.outcome, delay=RETRY_SECONDS) if has_other_code else self._ended.outcome
        if not gone:
            reason = "The attempt was lost with the worker's fork server."
            if not self._attempt.has_started:
                return not_started("its worker's fork server had ended")
            return lost_with_others(claim, reason) if claim.suspect else cut_short(claim, reason, suspect=True)
        if gone.memory:
            used, limit = (f"{each / 1e6:,.0f} MB" for each in (gone.memory, self._job.max_memory or 0))
            reason = f"The attempt passed its max_memory of {limit}, and was killed at {used}."
            return Outcome(Ending.FAILED, reason, cause=Cause.MEMORY)
        if gone.is_overdue and self._if_overdue:
            return self._if_overdue
        if not self._ready:
            self._failures.failed(error := Refused(f"its process {how_it_ended(gone.code)} as it loaded the app"))
            return replace(not_started(str(error)), delay=RETRY_SECONDS)
        # A suspect has had no say in its isolation, and goes on at once as after any lost worker.
        backoff = backoff_after(claim.failures + 1, claim.backoff) if self._job.isolated else 0
        reason = f"The attempt was lost: its own process {how_it_ended(gone.code)}."
        return Outcome(Ending.LOST, reason, cause=Cause.LOST, suspect=True, delay=backoff)


def _clean_up_after(attempt: Attempt, connection_name: str) -> None:
    """For a child that was killed or has crashed."""
    if on_postgresql() or attempt.claim.schedule:
        with suppress(SQLAlchemyError), bounded_transaction() as db:
            end_transactions(db, of=[connection_name])  # or a statement would go on, and keep its locks
            if attempt.claim.schedule:
                give_up_output(db, attempt)


def _pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    one, other = socket.socketpair()
    for each in (one, other):
        each.setblocking(True)  # whatever default timeout the app has set
    return ours.enter_context(one), theirs.enter_context(other)
