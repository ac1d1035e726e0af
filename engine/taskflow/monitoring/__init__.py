"""Knowing whether the whole is healthy: findings, alerts, metrics and the doctor."""

from taskflow.jobs.tracing import is_tracing, mark_failed, span
from taskflow.ledger.leases import WORKER, live_processes

__all__ = ["METRICS_CONTENT_TYPE", "WORKER", "is_tracing", "live_processes", "mark_failed", "span"]

#: Of `exposition()`. Each release of prometheus-client has its own names for it.
METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
