import json
import runpy
import signal
import sys
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased
from opentelemetry.trace import SpanKind, StatusCode

from api import tracing as api_tracing
from taskflow import Postpone, Skip, current_run, job, send_signal
from taskflow.database import transaction
from taskflow.jobs import tracing
from taskflow.ledger.requests import record
from taskflow.ledger.tables import runs
from tests.support.ledger import count_runs, dispatch_with, one_attempt, reaches, run, work_off
from tests.support.people import bearer, client, person
from tests.support.waiting import wait_for

SECRET = "hunter2"
TRACE_ID, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def spans(monkeypatch):
    """Gives the spans that have ended, in the order of their starts."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(ParentBased(ALWAYS_ON), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # its setter works once in a process
    return lambda: sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)


def tree(spans, parent=None):
    """Each span as a line, indented under its parent."""
    lines = []
    for span in (each for each in spans if (each.parent and each.parent.span_id) == parent):
        told = (span.attributes.get(name) for name in ("taskflow.job", "taskflow.ending", "error.type"))
        lines.append(", ".join([span.name, *filter(None, told)]))
        lines += [f"  {line}" for line in tree(spans, span.context.span_id)]
    return lines


def test_one_trace_holds_a_workflow_with_its_retries_suspensions_parts_and_hooks(database, spans):
    @job("pack", queue="packing")
    async def pack(item: str) -> None:
        await current_run().step("wrap", len, item)

    def charge(card):
        raise ValueError(f"{card} was refused")

    @job("fulfil", tries=2)
    def fulfil(card: str) -> None:
        current_run().step("load", len, card)
        current_run().gather("pack", [pack.part(card), pack.part(card)])
        current_run().step("charge", charge, card)

    fulfil.on_failure(lambda error: None)
    fulfil.dispatch(SECRET)
    work_off()

    assert tree(spans()) == [
        "send default, fulfil",
        "  process default, fulfil, suspended",
        "    step load, fulfil",
        "    send packing, pack",
        "      process packing, pack, done",
        "        step wrap, pack",
        "      process packing, pack, done",
        "        step wrap, pack",
        "  process default, fulfil, failed, ValueError",
        "    step charge, fulfil, ValueError",
        "  process default, fulfil, failed, ValueError",
        "    step charge, fulfil, ValueError",
        "  process default, fulfil:on_failure, done",
    ]
    assert len({span.context.trace_id for span in spans()}) == 1
    assert not any(SECRET in span.to_json() for span in spans())


def test_spans_follow_the_messaging_conventions(spans):
    ship = job("ship", queue="orders")(lambda: None)
    run_id = ship.dispatch()
    work_off()
    ship.using().dispatch_many([{}, {}, {}])

    sent, processed, batch = spans()
    both = {"messaging.system": "taskflow", "messaging.destination.name": "orders", "taskflow.job": "ship"}
    for span, kind, operation in ((sent, SpanKind.PRODUCER, "send"), (processed, SpanKind.CONSUMER, "process")):
        own = {"messaging.operation.name": operation, "messaging.operation.type": operation}
        assert (span.name, span.kind, span.status.status_code) == (f"{operation} orders", kind, StatusCode.UNSET)
        assert span.attributes.items() >= (both | own | {"messaging.message.id": str(run_id)}).items()
    assert [link.context.span_id for link in processed.links] == [sent.context.span_id]
    assert batch.attributes["messaging.batch.message_count"] == 3
    assert "messaging.message.id" not in batch.attributes


def test_run_that_no_dispatch_traced_stays_in_the_trace_of_its_first_attempt(spans):
    @job("nightly", tries=2)
    def nightly() -> None:
        raise OSError

    nightly.on_failure(lambda error: None)
    with transaction() as db:
        record(db, [nightly.request({})])  # as the beat does
    work_off()

    assert tree(spans()) == [
        "process default, nightly, failed, OSError",
        "  process default, nightly, failed, OSError",
        "  process default, nightly:on_failure, done",
    ]


def test_timeout_is_an_error_and_a_skip_a_postponement_or_a_wait_is_none(spans):
    @job("ends")
    def ends(how: str) -> None:
        while how == "never":
            pass
        if how == "wait":
            return current_run().wait_for("go")
        raise Skip(SECRET) if how == "skip" else Postpone(SECRET, seconds=60)

    for how in ("skip", "postpone", "wait"):
        one_attempt(run_id := ends.dispatch(how))
    send_signal(run_id, "go")
    one_attempt(run_id)
    one_attempt(dispatch_with(ends, {"how": "never"}, timeout=0.05))

    attempts = [span for span in spans() if span.kind is SpanKind.CONSUMER]
    told = [(span.attributes["taskflow.ending"], span.attributes.get("error.type")) for span in attempts]
    assert told == [*((each, None) for each in ("skipped", "handed back", "suspended", "done")), ("failed", "timeout")]
    assert [span.status.is_ok for span in attempts] == [True] * 4 + [False]
    assert not any(SECRET in span.to_json() for span in spans())


def test_request_is_named_by_its_route_and_its_callers_sampling_holds_for_the_run(spans):
    job("ship")(lambda: None)
    api = client(person(admin=True))
    api.get(f"/api/v1/runs/7?token={SECRET}")
    api.get("/healthz")
    unsampled = {"traceparent": f"00-{TRACE_ID}-{CALLER}-00"}
    made = api.post("/api/v1/runs", json={"job": "ship"}, headers=unsampled).json
    one_attempt(made["id"])

    [asked] = [span for span in spans() if span.attributes.get("taskflow.job") != "users:welcome"]
    assert asked.name.startswith("GET /api/v1/runs/<")
    assert asked.attributes["http.response.status_code"] == 404
    assert SECRET not in asked.to_json()
    assert run(made["id"]).state == "done"


def test_run_keeps_the_first_whole_entries_of_a_long_tracestate(spans):
    job("ship")(lambda: None)
    entries = [(f"vendor{number}", "x" * 200) for number in range(30)]
    headers = {"traceparent": f"00-{TRACE_ID}-{CALLER}-01", "tracestate": ",".join(map("=".join, entries))}
    one_attempt(client(person(admin=True)).post("/api/v1/runs", json={"job": "ship"}, headers=headers).json["id"])

    [processed] = [span for span in spans() if span.kind is SpanKind.CONSUMER]
    assert list(processed.context.trace_state.items()) == entries[:2]


def test_without_an_sdk_no_span_is_made_and_nothing_is_stored(monkeypatch):
    monkeypatch.setattr(tracing, "span", None)
    flow = job("flow")(lambda: current_run().step("one", int))
    made = client(person(admin=True)).post("/api/v1/runs", json={"job": flow.name}).json
    work_off()

    assert run(made["id"]).state == "done"
    assert count_runs(runs.c.trace.is_not(None)) == 0


def test_without_an_sdk_opentelemetry_is_not_imported(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("opentelemetry")]:
        monkeypatch.setitem(sys.modules, name, None)  # so that importing it fails
    for module in (tracing, api_tracing):
        runpy.run_path(module.__file__)
    flow = job("flow")(lambda: current_run().step("one", int))
    made = client(person(admin=True)).post("/api/v1/runs", json={"job": flow.name}).json
    work_off()

    assert run(made["id"]).state == "done"


def test_trace_crosses_forked_web_and_worker_processes_and_is_flushed_as_they_stop(site):
    traced = {"TASKFLOW_MODULES": "tests.support.traced,tests.support.jobs", "OTEL_BSP_SCHEDULE_DELAY": 600_000}
    worker = site.worker(wait=False, **traced)
    web = site.web("--workers", 1, **traced | {"OTEL_BSP_SCHEDULE_DELAY": 50})
    headers = {"traceparent": f"00-{TRACE_ID}-{CALLER}-01", "tracestate": "shop=1", **bearer(person(admin=True))}
    reaches(web.post("/api/v1/runs", json={"job": "history:prune"}, headers=headers).json()["id"], "done")
    worker.send_signal(signal.SIGTERM)
    worker.wait(60)

    def exported():
        lines = (line for path in Path().glob("spans-*") for line in path.read_text().splitlines())
        found = {span["name"]: span for span in map(json.loads, lines) if TRACE_ID in span["context"]["trace_id"]}
        return len(found) == 3 and found

    found, parent = wait_for(exported, what="the spans are exported"), f"0x{CALLER}"
    for name in ("POST /api/v1/runs", "send default", "process default"):
        assert found[name]["parent_id"] == parent
        assert "shop" in found[name]["context"]["trace_state"]
        parent = found[name]["context"]["span_id"]
