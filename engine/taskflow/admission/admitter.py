"""A worker's Admit stage: which gates to try, and when. A job with a long line slows no other."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from taskflow.admission.gates import MAX_LINES, Gates, jobs_at_gates, sharing_limits_with
from taskflow.admission.reconcile import gate_older_runs, hold_stranded
from taskflow.admission.rekeying import rekey_counted, rekey_line
from taskflow.admission.screening import Screener
from taskflow.database import reading, transaction
from taskflow.database.errors import affects_every_row
from taskflow.hosting import settings
from taskflow.jobs.definition import Job, known_jobs
from taskflow.ledger.bookmarks import Lane, bookmarks, move_bookmarks
from taskflow.ledger.claims import Claim, Ending, Outcome
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.watermarks import forget_watermarks, raise_watermarks

#: Whoever holds a job's lock may have counted before a run ended here, so its gates are tried again.
RETRY_SECONDS = 0.005
RETRIES = 40
#: Work that takes longer than this is followed by a rest in proportion.
QUICK_SECONDS = 0.01
MAX_REST_SECONDS = 3
#: The look for runs that lack their gate reads the whole backlog. In vain, it gets one part in so many of the time.
GATING_RESTS = 50


class Demand(NamedTuple):
    """How many runs of a job a process could start now, and how many it prefetches."""

    free: int = 0
    pace: int = 0
    #: Whether it is taking them from their lines itself.
    is_bypassed: bool = False


@dataclass(eq=False)
class _Group:
    gates: Gates
    is_pending: bool = False
    look_at: float = 0
    admit_at: float = 0
    #: When a batch will have waited long enough.
    opens_at: float = math.inf
    retries: int = 0
    #: At the last look, the lanes that had runs at a gate, and whether there were suspects.
    seen: tuple[set[Lane], bool] | None = None
    #: Whether the last look found more lines than it keeps.
    has_more: bool = False
    #: Whether all that counts against its limits is known to have keys of today's form.
    converted: bool = False


class Admitter:
    def __init__(self, weights: Mapping[str, int], demand: Callable[[Job[...]], Demand] = lambda _: Demand()) -> None:
        """`weights` are those of the worker's queues."""
        self._weights, self._demand = weights, demand
        self._workers = 1
        self._ended: set[tuple[str, str, str | None, str | None, str | None, str]] = set()
        self._claimed: set[str] = set()
        self._groups: dict[str, _Group] = {}
        self._reconcile_at = self._gate_at = 0.0
        #: Whether every queued run has been checked for a missing gate, and not only those that are due.
        self._has_checked_all = False
        self._windowed = {name for name, job in known_jobs().items() if job.policies.has_a_window}
        self.screener = Screener()

    def note_an_end(self, claim: Claim, outcome: Outcome | None) -> bool:
        """From any thread: a run has given up its places. Returns whether another may now be let in."""
        if not claim.gate or self._may_rest(claim.job):
            return False
        has_had_no_place = claim.members and known_jobs()[claim.job].policies.is_only_batched
        if has_had_no_place and outcome and outcome.ending is Ending.DONE and not outcome.of_each:
            return False
        self._ended.add((claim.job, claim.gate, claim.rate_key, claim.keys, claim.order_key, claim.queue))
        return True

    def note_claims(self, claims: Iterable[Claim]) -> bool:
        """From any thread. Returns whether that makes room."""
        windowed = self._windowed and self._windowed.intersection(each.job for each in claims)
        self._claimed.update(jobs := [each for each in windowed if not self._is_bypassed(each)])
        return bool(jobs)

    def due_at(self) -> float:
        if self.screener:
            return 0
        return min((it.admit_at if it.is_pending else it.opens_at for it in self._groups.values()), default=math.inf)

    def look(self) -> None:
        """Find the lines. That takes a step for each, so while it rests, the same ones are tried."""
        marks = bookmarks()
        waiting = {each for each in marks.due_lanes() if each.awaits_limit}, marks.any_suspects
        with reading() as db:
            if marks.dead_rows_are_many:
                raise_watermarks(db, known_jobs())
            else:
                forget_watermarks()
            if any(self._demand(known_jobs()[each]).pace for each in self._windowed):
                self._workers = len(live_processes(db, WORKER)) or 1
            for group in dict.fromkeys(map(self._group_of, jobs_at_gates(db))):
                began, may_rest = time.monotonic(), all(map(self._may_rest, group.gates.jobs))
                if may_rest and group.seen == waiting and began < group.look_at + MAX_REST_SECONDS:
                    continue  # it would find little that the claims do not
                if began >= group.look_at:
                    group.gates.look(db)
                    group.seen = waiting
                    group.look_at, group.has_more = _rested(began, 20), len(group.gates.fronts) >= MAX_LINES
                group.gates.forget_what_is_full()
                group.is_pending = group.gates.may_admit()

    def admit(self, offer: Callable[[list[Message]], None]) -> None:
        self.screener.screen()
        self._take_notes()
        failure = None
        for group in dict.fromkeys(self._groups.values()):
            if time.monotonic() >= group.opens_at:
                group.gates.note_claims()
                group.is_pending, group.opens_at = True, math.inf
            if group.is_pending and time.monotonic() >= group.admit_at:
                try:
                    offer(self._admit(group))
                except Exception as error:
                    if affects_every_row(error):
                        raise
                    failure = error
        if failure:
            raise failure

    def reconcile(self) -> None:
        if time.monotonic() >= self._reconcile_at:
            self._reconcile_at = time.monotonic() + settings().lease_seconds / 3
            move_bookmarks()  # past what has been let in since the sweep
            hold_stranded()
            self._gate_older_runs()

    def _gate_older_runs(self) -> None:
        began, only_due = time.monotonic(), self._has_checked_all
        if only_due and began < self._gate_at:
            return
        if gate_older_runs(only_due=only_due):
            self._reconcile_at = 0.0
        else:
            self._has_checked_all = True
            self._gate_at = began + GATING_RESTS * (time.monotonic() - began) * only_due

    def _is_bypassed(self, job: str) -> bool:
        return self._demand(known_jobs()[job]).is_bypassed

    def _may_rest(self, job: str) -> bool:
        """Fair runs are taken from all of a job's lines, but batches from only one."""
        return self._is_bypassed(job) and not known_jobs()[job].policies.batch

    def _take_notes(self) -> None:
        concerned = set()
        while self._ended:
            concerned.add(group := self._group_of((ended := self._ended.pop())[0]))
            group.gates.note_an_end(*ended)
        while self._claimed:
            concerned.add(self._group_of(self._claimed.pop()))
        for group in concerned:
            group.gates.note_claims()
            group.is_pending = True

    def _group_of(self, job: str) -> _Group:
        if job not in self._groups:
            gates = Gates(sharing_limits_with(known_jobs()[job]), self._weights)
            self._groups |= dict.fromkeys(gates.jobs, _Group(gates))
        return self._groups[job]

    def _admit(self, group: _Group) -> list[Message]:
        gates, group.is_pending, began = group.gates, False, time.monotonic()
        group.converted = group.converted or all([rekey_counted(job) for job in gates.jobs.values()])  # noqa: C419
        self._has_checked_all &= group.converted  # which may be waiting for a delayed run's key
        if not (group.converted and gates.may_admit()):
            return []  # until the next look
        # Twice what the workers prefetch, if the others go at this one's pace. Less would run dry between two rounds.
        demand = max(it.free + 2 * self._workers * it.pace for it in map(self._demand, gates.jobs.values()))
        with transaction() as db:
            admitted = gates.admit(db, demand)
        if admitted is None:
            group.retries += 1
            group.admit_at, group.is_pending = began + RETRY_SECONDS, bool(group.retries % RETRIES)
            return []
        group.retries, group.admit_at = 0, 0 if admitted else _rested(began, 5)
        group.is_pending = gates.may_admit()
        if gates.opens_in is not None:
            group.opens_at = min(group.opens_at, time.monotonic() + gates.opens_in)
        if group.has_more and not gates.fronts:
            group.look_at = 0
        while gates.outdated:
            rekey_line(gates.jobs[(run := gates.outdated.pop()).job], run)
            group.converted, group.look_at = False, 0
        return admitted


def _rested(began: float, times: int) -> float:
    now = time.monotonic()
    return now + min(times * (now - began - QUICK_SECONDS), MAX_REST_SECONDS)
