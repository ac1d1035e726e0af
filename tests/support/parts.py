"""A worker's pipeline with no threads, so that a test takes each step itself. Its clock moves only when told to."""

import math
from types import SimpleNamespace
from unittest.mock import patch

from taskflow.admission import admitter
from taskflow.jobs.middleware import process
from taskflow.ledger import watermarks
from taskflow.ledger.leases import WORKER, Lease
from taskflow.worker.claimer import Claimer
from taskflow.worker.keeper.unstarted import Unstarted
from taskflow.worker.monitor import Monitor
from taskflow.worker.pipeline import Pipeline
from taskflow.worker.prefetch import Prefetch
from taskflow.worker.redis_link import RedisLink
from taskflow.worker.runners.threads import ThreadRunner
from taskflow.worker.scope import Scope
from taskflow.worker.sweeper import Sweeper


class Parts:
    def __init__(self, threads=4, queues=(), *, prefetch=0):
        self.now, self.may_claim = 1000.0, True
        #: Called between a round's claims and its commit.
        self.before_commit = lambda: None
        scope, self.redis = Scope(threads, queues), RedisLink(self.clock)
        self.lease = Lease(WORKER, scope.details() | {"queues": None})
        self.lease.renew()
        self.told, self.delivered = [], []
        self.monitor = Monitor(self.lease, SimpleNamespace(tell=lambda **news: self.told.append(news)), may_kill=True)
        self.unstarted = Unstarted(self.clock)
        self.prefetch = Prefetch(self.unstarted, most=prefetch, short_seconds=math.inf, clock=self.clock)
        self.sweeper = Sweeper(scope, self.redis)
        self.runner = ThreadRunner(self.delivered.append)
        runners = SimpleNamespace(start=self.runner.start, async_room=lambda: 1000)
        self.claimer = Claimer(self.lease.id, scope, self.redis, self.prefetch)
        self._choose_as_it_does, self.claimer.choose = self.claimer.choose, self._choose
        stages = (self.sweeper, self.claimer, self.prefetch, runners, self.monitor)
        self.pipeline = Pipeline(scope, *stages, may_claim=lambda: self.may_claim, clock=self.clock)

    def clock(self):
        return self.now

    def stand_still(self, seconds=2000):
        """As when a job has the GIL."""
        self.now += seconds

    def sweep(self):
        self.sweeper._due_at = self.sweeper._rested_at = self.sweeper._refill_at = 0
        self.pipeline.waker._gatherers_at = self.pipeline.waker._held_at = 0
        for of_job in self.pipeline.admitter._groups.values():
            of_job.look_at = of_job.admit_at = 0
        for of_a_kind in watermarks._marks().values():
            of_a_kind.due_at = 0
        # However slow the machine, the admitter takes no rest between its two tries.
        with self.pipeline.admitting.pool.in_use(), patch.object(admitter, "QUICK_SECONDS", math.inf):
            self.pipeline.admit()

    def round(self):
        self.pipeline.claiming.perform(self.pipeline.claim)

    def take(self):
        """A sweep and one round of claims. Returns the messages that Dramatiq would get, by run id."""
        self.sweep()
        self.round()
        return self.handed_over()

    def store(self):
        """A round that claims nothing."""
        self.may_claim = False
        self.round()
        self.may_claim = True

    def handed_over(self):
        messages, self.delivered[:] = self.delivered.copy(), []
        return {each.options["run_id"]: each for each in messages}

    def execute(self, *messages):
        """As one of Dramatiq's threads does, but without going on to a prefetched run."""
        for message in messages:
            process(*message.args)
            self.runner.free(*message.args)

    def settle(self):
        """Enough rounds to store what can be stored."""
        self.take()
        self.take()

    def _choose(self, room):
        def claim(db, alone):
            claimed = claiming(db, alone)
            self.before_commit()
            return claimed

        return (claiming := self._choose_as_it_does(room)) and claim
