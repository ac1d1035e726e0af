"""Prometheus metrics. All are read from the database, so every web process gives the same, whole answer."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from taskflow import clock
from taskflow.database import reading
from taskflow.hosting import current_host
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.endings import OUTCOMES, SHARED_JOBS, counted_as
from taskflow.ledger.leases import BEAT, WORKER, live_processes
from taskflow.ledger.pauses import MAINTENANCE, has_pause
from taskflow.ledger.tables import CANCELLED, DONE, FAILED
from taskflow.ledger.tallies import TalliesBehind
from taskflow.monitoring.findings import current_findings
from taskflow.monitoring.job_figures import Figures, Lengths, figures_by_job
from taskflow.monitoring.summaries import ended_within, queue_statuses
from taskflow.schedule import schedule

FINDING_KEYS = (
    *("beat", "workers", "unknown-jobs", "misfits", "stalled", "lost", "quarantine", "upkeep", "stuck", "clock"),
    *("database", "redis", "webhook", "failures", "blocked", "renamed", "held", "undo", "order"),
    *("vacuum", "autovacuum"),
)
#: In seconds. Each is a bound of the tallies too, so the counts are exact.
BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 600, 1800, 3600, 21600)


class _Metrics(Collector):
    def collect(self) -> list[Metric]:
        return [*_of_the_ledger(), *_of_jobs()]


def exposition() -> bytes:
    return generate_latest(_Metrics())


def _of_the_ledger() -> Iterator[Metric]:
    now, found = clock.now(), {finding.key for finding in current_findings()}
    with reading() as db:
        queues = queue_statuses(db)
        workers, beats = live_processes(db, WORKER), live_processes(db, BEAT)
        ended = {state: ended_within(db, state, timedelta(minutes=5)) for state in (DONE, FAILED, CANCELLED)}
        of_host = list(current_host().gauges(db))
        maintenance = has_pause(db, MAINTENANCE)
    by_state = {
        (each.queue, state): getattr(each, state)
        for each in queues
        for state in ("waiting", "delayed", "running", "suspended", "failed")
    }
    keys = (*FINDING_KEYS, *current_host().finding_keys, *found)
    waits = {(each.queue,): max((now - (each.oldest or now)).total_seconds(), 0) for each in queues}
    yield _gauge("queue_runs", "Runs in each queue.", by_state, "queue", "state")
    yield _gauge("queue_oldest_wait_seconds", "How long the oldest due run has waited.", waits, "queue")
    yield _gauge("queue_workers", "Worker processes that serve it.", {(q.queue,): q.workers for q in queues}, "queue")
    yield _gauge("queue_paused", "Whether it is paused.", {(q.queue,): q.paused for q in queues}, "queue")
    yield _gauge(
        "runs_ended_5m", "Runs that ended in the last five minutes.", {(s,): n for s, n in ended.items()}, "state"
    )
    yield _gauge("finding", "Whether this needs attention.", {(key,): key in found for key in keys}, "key")
    yield _gauge("workers", "Live worker processes.", {(): len(workers)})
    yield _gauge("worker_threads", "Their threads.", {(): sum(each.details["threads"] for each in workers)})
    largest = max((each.details.get("memory", 0) for each in workers), default=0)
    yield _gauge("largest_worker_bytes", "The resident memory of the largest of them.", {(): largest})
    yield _gauge("beats", "Live beats.", {(): len(beats)})
    yield from (_gauge(name, meaning, {(): value}) for name, meaning, value in of_host)
    yield _gauge("maintenance", "Whether maintenance mode is on.", {(): maintenance})


def _of_jobs() -> Iterator[Metric]:
    """The label is `job_name`, because Prometheus gives every sample a `job` of its own."""
    try:
        # A counter that first appears at 1 shows no increase, so a job's first failure would raise no alert.
        jobs = sorted(({name: Figures() for name in _names()} | figures_by_job(clock.now())).items())
        behind = False
    except TalliesBehind:
        jobs, behind = [], True
    yield _gauge("job_metrics_behind", "Whether too many runs are uncounted to give these.", {(): behind})
    ended = CounterMetricFamily("taskflow_job_runs", "Runs that have ended.", labels=["job_name", "state"])
    for name, figures in jobs:
        for state in OUTCOMES:
            ended.add_metric([name, state], figures.outcomes[state])
    yield ended
    failed = CounterMetricFamily(
        "taskflow_job_failed_attempts", "Also those that are tried again.", labels=["job_name"]
    )
    for name, figures in jobs:
        failed.add_metric([name], figures.failed_attempts)
    yield failed
    waits, runs = {name: each.wait for name, each in jobs}, {name: each.run for name, each in jobs}
    yield _histogram("job_wait_seconds", "From when a run's last attempt was due to its start.", waits)
    yield _histogram("job_run_seconds", "How long a run's last attempt took.", runs)


def _names() -> list[str]:
    of_entries = (counted_as(entry.job.name, name) for name, entry in schedule.entries().items())
    return [*known_jobs().keys() - SHARED_JOBS, *of_entries]


def _histogram(name: str, meaning: str, by_job: Mapping[str, Lengths]) -> Metric:
    family = HistogramMetricFamily(f"taskflow_{name}", meaning, labels=["job_name"])
    for job, lengths in by_job.items():
        buckets = [(str(float(bound)), lengths.up_to(bound)) for bound in BUCKETS]
        family.add_metric([job], [*buckets, ("+Inf", lengths.runs)], lengths.seconds)
    return family


def _gauge(name: str, meaning: str, samples: Mapping[Any, float], *labels: str) -> Metric:
    family = GaugeMetricFamily(f"taskflow_{name}", meaning, labels=labels)
    for values, sample in samples.items():
        family.add_metric(values, sample)
    return family
