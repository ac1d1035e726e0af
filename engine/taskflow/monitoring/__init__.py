"""Knowing whether the whole is healthy: findings, alerts, metrics and the doctor."""

from taskflow.jobs.tracing import is_tracing, mark_failed, span
from taskflow.ledger.leases import WORKER, live_processes

__all__ = ["WORKER", "is_tracing", "live_processes", "mark_failed", "span"]
