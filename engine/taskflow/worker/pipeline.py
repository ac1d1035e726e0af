"""A run's life in a worker, from top to bottom: Admit, Claim, Run, Complete.

Admit has a service loop to itself. Another one claims, and stores what has ended in the same commit. The rest happens
in whichever thread a runner calls from.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping

from taskflow.admission.admitter import Admitter, Demand
from taskflow.admission.order import pass_turns
from taskflow.admission.starting import start
from taskflow.base.locks import BriefLock
from taskflow.database import reading, transaction
from taskflow.database.errors import affects_every_row
from taskflow.database.service_loop import ServiceLoop
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.definition import Job
from taskflow.ledger.announcing import Queued
from taskflow.ledger.bookmarks import Recheck, note_queued
from taskflow.ledger.claiming import held_by, release
from taskflow.ledger.claims import Claim, not_started
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.start_window import START_SECONDS, StartWindow
from taskflow.ledger.tables import DONE, Cause
from taskflow.ledger.transitions import mark_stopped
from taskflow.ledger.waking import BATCH
from taskflow.worker.claimer import Claimer, Claiming
from taskflow.worker.completer import Completer, store
from taskflow.worker.monitor import Monitor
from taskflow.worker.prefetch import AHEAD_SECONDS, Prefetch
from taskflow.worker.room import Room
from taskflow.worker.runners.choosing import Runners
from taskflow.worker.scope import Scope
from taskflow.worker.start_check import StartCheck
from taskflow.worker.sweeper import Sweeper
from taskflow.worker.waker import Waker

REST_SECONDS = 0.25
AUDIT_SECONDS = 10


class Pipeline:
    def __init__(
        self,
        scope: Scope,
        sweeper: Sweeper,
        claimer: Claimer,
        prefetch: Prefetch,
        runners: Runners,
        monitor: Monitor,
        *,
        may_claim: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.admitting = ServiceLoop("look for runs that may start", plan_once=True)
        self.claiming = ServiceLoop("claim runs or store their outcomes", plan_once=True)
        self.sweeper, self.waker, self.admitter = sweeper, Waker(), Admitter(scope.weights, self._demand)
        self.claimer, self.prefetch = claimer, prefetch
        self.runners, self.monitor = runners, monitor
        runners.on_room = self.claiming.wake
        claimer.bypass.on_close = self.hurry
        self.completer = Completer(self._follow_up, clock)
        #: 0 after a failure that may have left something behind.
        self.audit_at, self._audits = 0.0, Recheck()
        self._window = StartWindow(monitor.lease, clock, monitor.loop.wake)
        self._scope, self._may_claim, self._clock = scope, may_claim, clock
        #: The attempts that hold a place, by whether it is one for async runs.
        self._running: dict[bool, set[Attempt]] = {False: set(), True: set()}
        #: Held while a run is neither among the prefetched, nor among those that have a thread.
        self._moving = BriefLock()
        #: The runs of the last round that have let in the next of their lines.
        self._passed_on: Collection[int] = ()
        #: Whether a place has come free since the last round began, with few runs prefetched.
        self._has_run_low = False
        self._is_in_a_round = False

    # Admit: find the runs that may start, and tell the claimers of every worker.

    def admit(self) -> float:
        """One round. Returns how long it may rest."""
        self._offer_woken(self.waker.follow_up())
        self.admitter.admit(self._offer)
        if time.monotonic() >= self.sweeper.due_at():
            backlog = self.sweeper.sweep()
            self.claimer.suspects.are_waiting = backlog.any_suspects
            self.notice(backlog.ready)
            self._offer_woken(self.waker.sweep())
            if backlog.any_at_gates:
                self.admitter.look()
                self.admitter.admit(self._offer)
            self.admitter.reconcile()
        return max(min(each.due_at() for each in (self.sweeper, self.waker, self.admitter)) - time.monotonic(), 0)

    def hurry(self) -> None:
        """From any thread: there is something for a sweep to find."""
        self.sweeper.hurried = True
        self.admitting.wake()

    def notice(self, queues: Mapping[str, Iterable[int]]) -> None:
        """From any thread: these queues have runs of these priorities to start."""
        if self.claimer.notice(queues):
            self.claiming.wake()

    def _demand(self, job: Job[...]) -> Demand:
        if self.claimer.bypass.is_in_use(job.name):
            return Demand(is_bypassed=True)
        places = self._scope.async_runs if job.is_async else self._scope.threads
        return Demand(max(places - len(self._running[job.is_async]), 0), self.prefetch.pace_of(job.name))

    def _offer_woken(self, woken: Queued) -> None:
        self._offer([Message(run.id, run.queue, run.run_at, run.priority) for run in woken if not run.awaits_limit])
        self.sweeper.hurried |= len(woken) >= BATCH or any(run.awaits_limit for run in woken)

    def _offer(self, messages: list[Message]) -> None:
        self.sweeper.redis.publish(messages, notify=True)
        note_queued(messages)
        for queue, priority in {(message.queue, message.priority) for message in messages}:
            self.notice({queue: [priority]})

    # Claim: one run for each free thread or place on the loop, and a few more while jobs are short.

    def claim(self) -> float:
        """One round. Returns how long it may rest."""
        self._is_in_a_round, self._has_run_low = True, False
        try:
            rest = self._claim()
        finally:
            self._is_in_a_round = False
        # Only now can it be told whether this round has brought enough.
        return 0 if self._has_run_low and self.prefetch.is_low() else rest

    def _claim(self) -> float:
        self.completer.store_those_apart()
        self._release(every=not self._may_claim())
        self._window.seconds()  # so that an idle worker's narrows too
        if not self.audit_at or (time.monotonic() >= self.audit_at and self._audits.is_due()):
            self._audit()
        # In this order, a free thread is never given a run before the outcome of its last one is stored.
        busy, ended = self._busy(), self.completer.batch()
        if left := self.completer.left_out_of(ended):
            counted = {(claim.run_id, claim.token) for claim in busy}
            busy += [each.claim for each in left if (each.id, each.claim.token) not in counted]
        # Only its end shows whether a process's first batch was short.
        self.claimer.bypass.note_turns(each.claim for each in ended if each.claim.members)
        room = Room(self._scope, busy, self.runners.async_room())
        claiming = self.claimer.choose(room) if self._may_claim() else None
        started = self._exchange(ended, claiming) if ended or claiming else []
        while self._run_prefetched():
            pass
        wants_more = self.prefetch.is_low() or any(map(self._leaves_room, started))
        if left or (claiming and self.claimer.has_more() and wants_more):
            return 0
        return AHEAD_SECONDS if self.prefetch else REST_SECONDS

    def _exchange(self, ended: list[Attempt], claiming: Claiming | None) -> list[Claim]:
        """One commit stores what has ended and claims what is next. Returns those that have started."""
        try:
            with self.prefetch.filling() as hold:
                with transaction() as db:
                    states = store(db, ended)
                    done = (
                        it.claim for it, state in zip(ended, states, strict=True) if state == DONE and not it.stored
                    )
                    following = pass_turns(db, done)
                    asked_at, window = self._clock(), self._window.seconds()
                    at_once, prefetched = claiming(db, not ended) if claiming else ([], [])
                    at_once = start(db, claimed := at_once, self.monitor.lease.id)
                    hold(prefetched, asked_at)
                begun = self._begin(at_once, asked_at, window)  # before a prefetched run can take one's place
        except Exception as error:
            self.audit_at = 0  # it may have committed claims whose answer never arrived
            if not ended or affects_every_row(error):
                raise
            self.completer.set_apart(ended)
            self.claiming.wake()
            return []
        self.claimer.bypass.note_turns(at_once + prefetched)
        if newcomers := self.claimer.bypass.take_newcomers():
            with self._moving:
                self.prefetch.put_first(newcomers)
        if self.admitter.note_claims(claimed + prefetched):
            self.admitting.wake()
        for attempt in begun:
            self.runners.start(attempt, self._on_free)
        self._offer(list(following.values()))
        self._passed_on = following.keys()
        for attempt, state in zip(ended, states, strict=True):
            self.completer.stored(attempt, state)
        return at_once

    def _release(self, *, every: bool) -> None:
        """Put back the prefetched runs that have waited too long for a thread, or else every one."""
        with self.prefetch.giving_up(every=every) as claims:
            if claims:
                audit_at, self.audit_at = self.audit_at, 0  # for whatever this leaves behind
                with transaction() as db:
                    self.audit_at = audit_at if release(db, claims) else 0

    def _audit(self) -> None:
        """Let go of what the ledger holds in this process's name, and this process knows nothing of."""
        claims = (*self._busy(), *(each.claim for each in self.completer.attempts()))
        known = {(it.run_id, it.token) for claim in claims for it in claim.batch}
        with reading() as db:
            started, prefetched, stopping = held_by(db, self.monitor.lease.id)
        for claim in (each for each in started if (each.run_id, each.token) not in known):
            Attempt(claim, self._on_end).end(not_started("the connection broke as it was claimed"))
        prefetched, is_clean = [each for each in prefetched if (each.run_id, each.token) not in known], True
        if prefetched or stopping - known:
            with transaction() as db:
                is_clean = release(db, prefetched)
                mark_stopped(db, stopping - known)
        self._audits.note(found=not self.audit_at)  # a commit whose answer was lost may yet come
        self.audit_at = time.monotonic() + AUDIT_SECONDS if is_clean else 0

    def _busy(self) -> list[Claim]:
        with self._moving:
            return [attempt.claim for attempt in self.monitor.attempts] + self.prefetch.claims()

    # Run: a runner executes each attempt, while the monitor watches for its timeout or a cancel.

    def _begin(self, claims: list[Claim], asked_at: float, window: float) -> list[Attempt]:
        attempts = []
        for claim in claims:
            check = StartCheck(claim, asked_at, window, self._window, self._clock)
            attempts.append(attempt := Attempt(claim, self._on_end, may_start=check))
            self._running[self._scope.is_async(claim)].add(attempt)
        if attempts:
            self.monitor.add(*attempts)
        return attempts

    def _fits(self, claim: Claim) -> bool:
        if self._scope.is_async(claim):
            return len(self._running[True]) < self._scope.async_runs and self.runners.async_room() > 0
        return len(self._running[False]) < self._scope.threads

    def _run_prefetched(self) -> bool:
        with self._moving:
            if not (held := self._may_claim() and self.prefetch.take(self._fits)):
                return False
            claim, asked_at = held
            # Never a wider window, which would reach past the time at which the keeper releases it.
            [attempt] = self._begin([claim], asked_at, START_SECONDS)
        self.runners.start(attempt, self._on_free)
        return True

    def _on_free(self, attempt: Attempt) -> None:
        self.prefetch.note(attempt)
        self._running[self._scope.is_async(attempt.claim)].discard(attempt)
        # First, so that no round takes this place for free. Behind the next run may be one of the other kind.
        while self._run_prefetched() and self._scope.async_jobs and self.prefetch.has_one(self._fits):
            pass
        self.monitor.remove(attempt)
        if self.prefetch.is_low():
            self._has_run_low = True
            if not self._is_in_a_round:
                self.claiming.wake()
        elif self._leaves_room(attempt.claim):
            self.claiming.wake()

    def _leaves_room(self, claim: Claim) -> bool:
        """For another like it, which cannot be prefetched. What is prefetched may be of the other kind."""
        return bool(self._scope.async_jobs) and self._fits(claim) and not self.prefetch.may_hold(claim)

    # Complete: the outcome waits for the next round of claims. Once it is stored, what waited for it may go on.

    def _on_end(self, attempt: Attempt) -> None:
        self.completer.add(attempt)
        if attempt.interrupted:  # its thread may not be free for a while
            self.claiming.wake()

    def _follow_up(self, attempt: Attempt) -> None:
        """It may have made room at a gate, ended a workflow's wait, or queued a hook."""
        ended = attempt.claim
        makes_room = attempt.id not in self._passed_on and self.admitter.note_an_end(ended, attempt.outcome)
        if attempt.outcome and attempt.outcome.cause is Cause.MISFIT:
            self.admitter.screener.note(ended.job, ended.run_id)
        if self.waker.note(attempt) or makes_room or self.admitter.screener:
            self.admitting.wake()
        if not self.sweeper.redis.works and (ended.hooks or (attempt.outcome and attempt.outcome.wait.gathering)):
            self.hurry()
