"""OpenTelemetry spans for dispatches, attempts and steps, by the conventions for messaging.

Whoever sets up an SDK has imported OpenTelemetry. Until then this imports none of it, and makes no span.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from taskflow.base.errors import Postpone, Skip
from taskflow.ledger.claims import Claim, Ending, Outcome
from taskflow.ledger.requests import Request

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer, TracerProvider

FLUSH_SECONDS = 2
_UNTRACED = nullcontext()
#: A run keeps these W3C headers, with a space between them. Baggage may hold anything, so it is left out.
_HEADERS = ("traceparent", "tracestate")
#: As much as W3C asks everyone to pass on. A caller may send far more, and every run of the trace would store it.
MAX_TRACESTATE = 512
_FAILURES = (Ending.FAILED, Ending.PERMANENT)


class Attempted(Protocol):
    claim: Claim
    outcome: Outcome | None


def is_tracing() -> bool:
    return _provider() is not None


def trace_dispatch(requests: Sequence[Request], record: Callable[[Sequence[Request]], list[int]]) -> list[int]:
    """Call `record` in a span, with requests that carry that span's context."""
    if not requests or not is_tracing():
        return record(requests)
    queue, job = (_shared_by(requests, field) for field in ("queue", "job"))
    attributes = _messaging("send", queue, job)
    if len(requests) > 1:
        attributes["messaging.batch.message_count"] = len(requests)
    with span(f"send {queue}" if queue else "send", "PRODUCER", attributes) as sending:
        trace = _stored_form(sending)
        ids = record([replace(each, trace=trace) for each in requests])
        if len(ids) == 1:
            sending.set_attribute("messaging.message.id", str(ids[0]))
        return ids


def trace_attempt(attempt: Attempted) -> AbstractContextManager[None]:
    """The attempt's outcome must be settled inside the block."""
    return _attempt_span(attempt) if is_tracing() else _UNTRACED


def trace_step(claim: Claim, name: str) -> AbstractContextManager[object]:
    if not (claim.trace and is_tracing()):  # a traced attempt has given its claim one
        return _UNTRACED
    return span(f"step {name}", "INTERNAL", {"taskflow.job": claim.job, "taskflow.step": name})


def flush_telemetry() -> None:
    """For a process that exits without its `atexit` functions. An SDK may wait longer than it is asked to."""
    if flush := getattr(_provider(), "force_flush", None):
        thread = threading.Thread(target=flush, args=(FLUSH_SECONDS * 1000,), name="flush spans", daemon=True)
        thread.start()
        thread.join(FLUSH_SECONDS)
    if sentry := sys.modules.get("sentry_sdk"):
        sentry.flush(FLUSH_SECONDS)


@contextmanager
def span(name: str, kind: str, attributes: dict[str, Any], **options: Any) -> Iterator["Span"]:
    """The current span for a block. Of an exception it takes only the type, since the text may quote arguments."""
    from opentelemetry.trace import SpanKind

    discreet = {"record_exception": False, "set_status_on_exception": False, **options}
    with _tracer(_provider()).start_as_current_span(name, kind=SpanKind[kind], attributes=attributes, **discreet) as it:
        try:
            yield it
        except (Skip, Postpone):
            raise
        except Exception as error:
            mark_failed(it, type(error).__name__)
            raise


def mark_failed(failed: "Span", error_type: str) -> None:
    from opentelemetry.trace import StatusCode

    failed.set_attribute("error.type", error_type)
    failed.set_status(StatusCode.ERROR)


@contextmanager
def _attempt_span(attempt: Attempted) -> Iterator[None]:
    from opentelemetry.trace import Link, get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    claim = attempt.claim
    attributes = _messaging("process", claim.queue, claim.job)
    attributes |= {"messaging.message.id": str(claim.run_id), "taskflow.attempt": claim.attempt}
    origin: dict[str, Any] = {}
    if claim.trace:
        parent = TraceContextTextMapPropagator().extract(dict(zip(_HEADERS, claim.trace.split(" ", 1), strict=False)))
        origin = {"context": parent, "links": [Link(get_current_span(parent).get_span_context())]}
    with span(f"process {claim.queue}", "CONSUMER", attributes, **origin) as processing:
        # If nothing traced its dispatch, its later attempts and its hooks join this one.
        attempt.claim = claim._replace(trace=claim.trace or _stored_form(processing))
        try:
            yield
        finally:
            if outcome := attempt.outcome:
                processing.set_attribute("taskflow.ending", outcome.ending.value)
                if outcome.ending in _FAILURES:
                    mark_failed(processing, str(outcome.cause or "_OTHER"))  # or the exception's type, just after


def _provider() -> "TracerProvider | None":
    api: Any = sys.modules.get("opentelemetry.trace")
    # The last name that the module defines, which another thread may still be importing.
    if not hasattr(api, "__all__"):
        return None
    provider: TracerProvider = api.get_tracer_provider()
    return None if isinstance(provider, (api.ProxyTracerProvider, api.NoOpTracerProvider)) else provider


@cache
def _tracer(provider: "TracerProvider") -> "Tracer":
    return provider.get_tracer("taskflow")


def _stored_form(of: "Span") -> str | None:
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, set_span_in_context(of))
    if len(state := headers.get("tracestate", "")) > MAX_TRACESTATE:
        headers["tracestate"] = state[: MAX_TRACESTATE + 1].rpartition(",")[0]
    return " ".join(headers[name] for name in _HEADERS if headers.get(name)) or None


def _messaging(operation: str, queue: str | None, job: str | None) -> dict[str, Any]:
    attributes = {
        "messaging.system": "taskflow",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
        "taskflow.job": job,
    }
    return {name: value for name, value in attributes.items() if value}


def _shared_by(requests: Sequence[Request], field: str) -> str | None:
    values = {getattr(each, field) for each in requests}
    return values.pop() if len(values) == 1 else None
