"""The runner for `isolated=True` and for suspects: a child process for each attempt. It stops one by killing it."""

import json
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import psutil

from taskflow.base.descriptors import readable
from taskflow.base.errors import Interrupted, Suspended
from taskflow.database import cause_of
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.claims import Ending, Outcome, lost_with_others, not_started
from taskflow.ledger.tables import Cause
from taskflow.worker.keeper.descendants import descendants, kill_all
from taskflow.worker.keeper.verdict import how_it_ended
from taskflow.worker.runners import OnFree
from taskflow.worker.runners.child import Ended, Mask, MayStart, News, Ready
from taskflow.worker.runners.fork_server import Exit
from taskflow.worker.runners.forking import Forker
from taskflow.worker.start_check import StartCheck

log = BackgroundLog("taskflow.runs")
TICK_SECONDS = 0.25
#: How long the app may take to load for a child. The attempt's own time starts after that.
LOAD_SECONDS = 600
#: How long a child may go on once its job has returned.
EXIT_SECONDS = 10


class ChildRunner:
    def __init__(self, forker: Forker) -> None:
        self.forker = forker
        self.attempts: set[Attempt] = set()

    def start(self, attempt: Attempt, on_free: OnFree) -> None:
        attempt.start_its_clock(after=LOAD_SECONDS)
        self.attempts.add(attempt)
        try:
            threading.Thread(target=self._see_through, args=(attempt, on_free), name="child", daemon=True).start()
        except RuntimeError as error:  # at a container's limit on processes
            self._free(attempt, on_free, error)

    def _see_through(self, attempt: Attempt, on_free: OnFree) -> None:
        try:
            with ExitStack() as stack, attempt.output:
                _Relay(attempt, self.forker, stack).run()
        except Exception as error:
            self._free(attempt, on_free, error)
        else:
            self._free(attempt, on_free)

    def _free(self, attempt: Attempt, on_free: OnFree, error: Exception | None = None) -> None:
        if error:
            unstarted = not_started(f"no process could be started for it: {cause_of(error)}")
            lost = Outcome(Ending.LOST, "The worker lost touch with its process", cause_of(error), cause=Cause.LOST)
            attempt.end(lost, if_unstarted=replace(unstarted, delay=1))
        self.attempts.discard(attempt)
        on_free(attempt)


class _Relay:
    """The worker's side of one child. It keeps the attempt as the child last described it."""

    def __init__(self, attempt: Attempt, forker: Forker, stack: ExitStack) -> None:
        self._attempt, self._forker = attempt, forker
        self._job = known_jobs()[attempt.claim.job]
        self._process: psutil.Process | None = None
        self._ended: Ended | None = None
        self._exit: Exit | None = None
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
            while self._is_there() and not (self._ended and not self._ended.still_running):
                self._listen()
        attempt.end(self._outcome())
        give_up = time.monotonic() + EXIT_SECONDS
        while self._is_there() and time.monotonic() < give_up:
            self._listen()
        if self._is_there():
            log.warning(
                "Its process is ended, although the job has left threads running.", extra={"run_id": attempt.id}
            )

    def _is_there(self) -> bool:
        """One that is not ready when its attempt ends will find nobody to give it a claim."""
        if self._exit or (self._attempt.outcome and not self._process):
            if not self._exit and self._attempt.age > LOAD_SECONDS:
                self._forker.close()
            return False
        if self._forker.is_alive():
            return True
        kill_all([*descendants(self._process), self._process] if self._process else [])
        return False

    def _listen(self) -> None:
        ready = readable(self._watched, TICK_SECONDS)
        if self._channel.fileno() in ready:  # first, for its last words
            try:
                self._hear(self._channel.recv())
            except (EOFError, OSError):
                self._watched.remove(self._channel.fileno())
        elif ready and (answer := self._line.recv(1000)):
            self._exit = Exit(*json.loads(answer))

    def _hear(self, message: Any) -> None:
        attempt = self._attempt
        match message:
            case Ready(pid):
                with suppress(psutil.NoSuchProcess):
                    self._process = psutil.Process(pid)
                attempt.start_its_clock()
                self._start_check.renew()
                self._channel.send(attempt.claim)
            case MayStart():
                self._channel.send(self._start_by())
            case Mask(passwords):
                attempt.output.mask(passwords)
                self._channel.send(None)
            case News():
                attempt.claim = attempt.claim._replace(failures=message.failures, trace=message.trace)
                attempt.progress, attempt.stored, attempt.mirrored = message.progress, message.stored, message.standing
            case Ended():
                self._ended = message
                if message.still_running:  # as when a step has passed its timeout
                    attempt.end(message.outcome)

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
        if self._ended:
            return self._ended.outcome
        if self._exit and self._exit.memory:
            used, limit = (f"{each / 1e6:,.0f} MB" for each in (self._exit.memory, self._job.max_memory or 0))
            reason = f"The attempt passed its max_memory of {limit}, and was killed at {used}."
            return Outcome(Ending.FAILED, reason, cause=Cause.MEMORY)
        if self._exit:
            reason = f"The attempt was lost: its own process {how_it_ended(self._exit.code)}."
            return Outcome(Ending.LOST, reason, cause=Cause.LOST, suspect=True)
        if not self._attempt.has_started:
            return not_started("its worker's fork server had ended")
        return lost_with_others(self._attempt.claim, "The attempt was lost with the worker's fork server.")


def _pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    one, other = socket.socketpair()
    for each in (one, other):
        each.setblocking(True)  # whatever default timeout the app has set
    return ours.enter_context(one), theirs.enter_context(other)
