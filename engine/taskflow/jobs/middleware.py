"""Dramatiq middleware sees each run as it is queued, and each attempt, whoever executes it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import dramatiq
from dramatiq.middleware import SkipMessage

from taskflow.base.tasks import Task
from taskflow.hosting.keys import Undecryptable, unseal
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.broker import LEDGER, OwnMiddleware, broker, sealed_options
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.requests import Recorded, Request

KEPT_FROM_STARTING = Outcome(Ending.SKIPPED, "Dramatiq middleware kept the job from starting.")


def message_for(attempt: Attempt) -> dramatiq.MessageProxy:
    claim = attempt.claim
    options = _opened(claim.message_options) | {"run_id": attempt.id, "queue": claim.queue}
    message_id = f"{attempt.id}.{attempt.attempt}"
    return dramatiq.MessageProxy(dramatiq.Message(LEDGER, claim.job, (attempt,), {}, options, message_id))


def process(attempt: Attempt) -> None:
    """Execute an attempt in the caller's thread, among the middleware. A failure is in its outcome."""
    for task in processing(attempt):
        task.join()


def processing(attempt: Attempt) -> Iterator[Task]:
    """The same, for a caller that waits for each task in its own way."""
    job: Any = broker.get_actor(attempt.claim.job)
    tasks = job.execute(attempt)
    if any(map(_sees_messages, map(type, broker.middleware))):
        tasks = _as_a_message(attempt, tasks)
    try:
        yield from tasks
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or not attempt.outcome:
            raise


@cache
def _sees_messages(middleware: type[dramatiq.Middleware]) -> bool:
    """Dramatiq's worker adds one too, which only hears of new queues."""
    return not (issubclass(middleware, OwnMiddleware) or middleware.__module__ == dramatiq.Worker.__module__)


def _as_a_message(attempt: Attempt, tasks: Iterator[Task]) -> Iterator[Task]:
    """With the calls of middleware that Dramatiq makes."""
    message = message_for(attempt)
    try:
        broker.emit_before("process_message", message)
        if not message.failed:
            yield from tasks
        broker.emit_after("process_message", message, result=None)
    except SkipMessage:
        broker.emit_after("skip_message", message)
    except BaseException as error:
        message.stuff_exception(error)
        broker.emit_after("process_message", message, exception=error)
        if isinstance(error, KeyboardInterrupt):
            raise
    finally:
        verb = "nack" if message.failed else "ack"
        broker.emit_before(verb, message)
        attempt.end(KEPT_FROM_STARTING)
        broker.emit_after(verb, message)
        message.clear_exception()  # whose traceback holds the message, and all that the job's frames do


def tell_of_new_runs(requests: Sequence[Request]) -> tuple[Sequence[Request], Recorded | None]:
    """What middleware adds to a message's options is kept for its attempts."""
    if not any(map(_watches_enqueues, broker.middleware)):
        return requests, None
    sent = [(_new_message(each), round(each.delay * 1000) or None) for each in requests]
    for message, delay in sent:
        broker.emit_before("enqueue", message, delay)

    def tell(ids: Sequence[int]) -> None:
        for (message, delay), run_id in zip(sent, ids, strict=True):
            broker.emit_after("enqueue", message.copy(options={"run_id": run_id}), delay)

    pairs = zip(requests, sent, strict=True)
    return [replace(request, message_options=sealed_options(message.options)) for request, (message, _) in pairs], tell


def _watches_enqueues(middleware: dramatiq.Middleware) -> bool:
    hooks = ("before_enqueue", "after_enqueue")
    return any(getattr(type(middleware), name) is not getattr(dramatiq.Middleware, name) for name in hooks)


def _new_message(request: Request) -> dramatiq.Message[Any]:
    arguments = {}
    with suppress(Exception):  # a hook's job may be unknown here, and its attempt will say what is wrong
        job: Any = broker.get_actor(request.job)
        arguments = job.signature.load(unseal(request.arguments or ""))
    return dramatiq.Message(request.queue, request.job, (), arguments, _opened(request.message_options))


def _opened(options: str | None) -> dict[str, Any]:
    with suppress(Undecryptable):  # then the arguments are too, which the attempt reports
        return dict(json.loads(unseal(options))) if options else {}
    return {}
