"""A worker's Admit stage: which gates to try, and when. A job with a long line slows no other."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sqlalchemy import ColumnElement

from taskflow.admission.bare_keys import convert_counted, convert_waiting
from taskflow.admission.gates import BATCH, BareKeys, admit, jobs_at_gates, open_gates
from taskflow.admission.limits import Limits
from taskflow.admission.reconcile import gate_older_runs, hold_stranded
from taskflow.admission.screening import Screener
from taskflow.database import reading, transaction
from taskflow.database.errors import affects_every_row
from taskflow.hosting import settings
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.messages.redis_queues import Message

#: Whoever holds a job's lock may have counted before a run ended here, so its gates are tried again.
RETRY_SECONDS = 0.01
RETRIES = 20
#: Work that takes longer than this is followed by a rest in proportion.
QUICK_SECONDS = 0.02
MAX_REST_SECONDS = 3


@dataclass
class _OfJob:
    #: Those to try next.
    gates: set[str] = field(default_factory=set)
    #: What the last look found. It takes a scan, so while that rests, the same gates are tried.
    open: list[str] = field(default_factory=list)
    look_at: float = 0
    admit_at: float = 0
    retries: int = 0
    #: Whether all that counts against its limits is known to have keys of today's form.
    converted: bool = False


class Admitter:
    def __init__(self, served: ColumnElement[bool], weights: Mapping[str, int]) -> None:
        """Of the worker's queues."""
        self._served, self._weights = served, weights
        self._freed: set[tuple[str, str]] = set()
        self._jobs: dict[str, _OfJob] = defaultdict(_OfJob)
        self._reconcile_at = 0.0
        self.screener = Screener()

    def note(self, job: str, gate: str) -> None:
        """From any thread: a run has given up its place."""
        self._freed.add((job, gate))

    def due_at(self) -> float:
        if self.screener:
            return 0
        return min((each.admit_at for each in self._jobs.values() if each.gates), default=math.inf)

    def look(self) -> None:
        """Find the gates at which runs wait although there is room."""
        with reading() as db:
            for job in jobs_at_gates(db):
                if not Limits(db, job, ()).room_at(""):  # then no gate has room, which spares a scan
                    continue
                state = self._jobs[job.name]
                if (began := time.monotonic()) >= state.look_at:
                    state.open = open_gates(db, job, self._served)
                    state.look_at = _rested(began, 20)
                state.gates.update(state.open)

    def admit(self, offer: Callable[[list[Message]], None]) -> None:
        self.screener.screen()
        while self._freed:
            job, gate = self._freed.pop()
            self._jobs[job].gates.add(gate)
        failure = None
        for name, state in self._jobs.items():
            if state.gates and time.monotonic() >= state.admit_at:
                try:
                    offer(self._admit(name, state))
                except Exception as error:
                    if affects_every_row(error):
                        raise
                    failure = error
        if failure:
            raise failure

    def reconcile(self) -> None:
        if time.monotonic() >= self._reconcile_at:
            self._reconcile_at = time.monotonic() + settings().lease_seconds / 3
            hold_stranded()
            if gate_older_runs():
                self._reconcile_at = 0.0

    def _admit(self, name: str, state: _OfJob) -> list[Message]:
        gates, state.gates, began = state.gates, set(), time.monotonic()
        job = known_jobs()[name]
        state.converted = state.converted or convert_counted(job)
        if not state.converted:
            return []  # the next look finds these gates again
        try:
            with transaction() as db:
                admitted = admit(db, job, gates, self._served, self._weights)
        except BareKeys:
            convert_waiting(job)
            state.converted, state.look_at = False, 0
            return []
        if admitted is None:
            state.retries += 1
            state.admit_at = began + RETRY_SECONDS
            state.gates = gates if state.retries % RETRIES else set()
            return []
        state.retries, state.admit_at = 0, 0 if admitted else _rested(began, 5)
        if len(admitted) >= BATCH:
            state.look_at = 0  # other gates may be waiting behind these
        return admitted


def _rested(began: float, times: int) -> float:
    now = time.monotonic()
    return now + min(times * (now - began - QUICK_SECONDS), MAX_REST_SECONDS)
