"""The Dramatiq broker: it knows every job, and whatever is sent through it becomes a run."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import dramatiq

from taskflow.base.errors import BadInput
from taskflow.hosting.keys import seal

#: The one queue that Dramatiq sees. Its consumer serves all of TaskFlow's queues, which is what lets
#: a worker count its free threads across them.
LEDGER = "ledger"


def sealed_options(options: Mapping[str, Any]) -> str | None:
    return seal(json.dumps(options, default=str)) if options else None


class LedgerMessage(dramatiq.Message[Any]):
    """What `job.message()` makes. No other broker can send it, since that would leave its work without a run."""

    @classmethod
    def of(cls, message: dramatiq.Message[Any]) -> Self:
        # `group` and `pipeline` ask for the global broker, and Dramatiq would make one for a server on localhost.
        if sys.modules["dramatiq.broker"].global_broker is None:
            dramatiq.set_broker(broker)
        return cls(**message.asdict())

    def encode(self) -> bytes:
        raise BadInput(f"{self.actor_name} is a TaskFlow job, so only `taskflow.broker` can send its messages.")


class OwnMiddleware(dramatiq.Middleware):
    """The engine's, which looks at no message."""


class LedgerBroker(dramatiq.Broker):
    def __init__(self) -> None:
        # Dramatiq's default middleware would retry and time out behind the ledger's back.
        super().__init__(middleware=[])
        self.queues = {LEDGER: None}
        #: Set by a worker process as it boots.
        self.consumer: dramatiq.Consumer | None = None

    def declare_actor(self, actor: dramatiq.Actor[Any, Any]) -> None:
        if not hasattr(actor, "dispatch"):
            raise BadInput(
                f"{actor.fn.__module__}.{actor.fn.__name__} is a plain Dramatiq actor, so its work would have "
                f'no run. Write @job("{actor.actor_name}", queue="{actor.queue_name}") in place of '
                "@dramatiq.actor, with `from taskflow import job`."
            )
        super().declare_actor(actor)

    def declare_queue(self, queue_name: str) -> None:
        """A queue exists as soon as a run names it."""

    def enqueue(self, message: dramatiq.Message[Any], *, delay: int | None = None) -> dramatiq.Message[Any]:
        """What `actor.send` calls. The delay is in milliseconds, as everywhere in Dramatiq."""
        job: Any = self.get_actor(message.actor_name)
        if unknown := message.options.keys() - {name for each in self.middleware for name in each.actor_options}:
            raise BadInput(f"{job.name}: the Dramatiq option {min(unknown)} is not supported.")
        dispatcher = job.using(queue=message.queue_name, delay=(delay or 0) / 1000)
        given = replace(dispatcher, options={**dispatcher.options, "message_options": sealed_options(message.options)})
        return message.copy(options={"run_id": given.dispatch(*message.args, **message.kwargs)})

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 30000) -> dramatiq.Consumer:
        if self.consumer is None:
            raise RuntimeError("Start workers with `taskflow queue:work`.")
        return self.consumer


class _AnyOption(set[str]):
    """Lets `@dramatiq.actor(max_retries=3)` get as far as `declare_actor`, which says what to write."""

    def __rsub__(self, other: object) -> Any:
        return set()


broker = LedgerBroker()
broker.actor_options = _AnyOption()
