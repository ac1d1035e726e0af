"""A worker's parts with no threads, so that a test takes each step itself."""

from types import SimpleNamespace

from taskflow.jobs.definition import known_jobs
from taskflow.ledger.leases import WORKER, Lease
from taskflow.worker.ahead import Ahead
from taskflow.worker.consumer import LedgerConsumer
from taskflow.worker.feed import QueueFeed
from taskflow.worker.keeper.shelf import Shelf
from taskflow.worker.monitor import Monitor
from taskflow.worker.redis_link import RedisLink
from taskflow.worker.scope import Scope
from taskflow.worker.suspects import SuspectFeed
from taskflow.worker.sweeper import Sweeper
from taskflow.worker.unstored import Unstored


class Parts:
    def __init__(self, threads=4, queues=(), *, quarantine=False, ahead=0):
        scope, self.redis = Scope(threads, queues), RedisLink()
        details = {"threads": threads, "queues": None, "jobs": sorted(known_jobs()), "kept_from": scope.kept_from}
        self.lease = Lease(WORKER, details)
        self.lease.renew()
        self.told, self.asked_for_quarantine = [], False
        self.monitor = Monitor(self.lease, SimpleNamespace(tell=lambda **news: self.told.append(news)), may_kill=True)
        self.shelf = Shelf()
        self.ahead, self.delivered, self.may_claim = Ahead(self.shelf, ahead), [], True
        queue_feed = QueueFeed(self.lease.id, scope, self.redis, self.ahead)
        self.sweeper = Sweeper(
            scope,
            self.redis,
            on_work=queue_feed.turns.notice,
            on_suspects=lambda: setattr(self, "asked_for_quarantine", True),
        )
        self.unstored = Unstored(self.sweeper.follow_up)
        feed = SuspectFeed(self.lease.id, scope) if quarantine else queue_feed
        self.consumer = LedgerConsumer(
            self.monitor,
            feed,
            self.ahead,
            self.unstored,
            threads=threads,
            may_claim=lambda: self.may_claim,
            deliver=self.delivered.append,
        )

    def sweep(self):
        self.sweeper._due_at = self.sweeper._rested_at = self.sweeper._refill_at = 0
        for of_job in self.sweeper._gates._jobs.values():
            of_job.look_at = of_job.admit_at = 0
        with self.sweeper.loop.pool.in_use():
            self.sweeper.round()

    def take(self):
        """A sweep and one round of the consumer. Returns the messages that Dramatiq would get, by run id."""
        self.sweep()
        self.consumer.loop.wake()
        next(self.consumer)
        return self.handed_over()

    def handed_over(self):
        messages, self.delivered[:] = self.delivered.copy(), []
        return {each.options["run_id"]: each for each in messages}

    def execute(self, *messages):
        """As one of Dramatiq's threads does."""
        for message in messages:
            try:
                known_jobs()[message.actor_name](*message.args)
            except Exception:
                self.consumer.nack(message)
            else:
                self.consumer.ack(message)

    def settle(self):
        """Enough rounds to store what can be stored."""
        self.take()
        self.take()
