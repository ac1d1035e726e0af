"""Pruning the history, and the heartbeat."""

from taskflow.base.errors import Skip
from taskflow.database import long_transactions
from taskflow.hosting import current_host, settings
from taskflow.hosting.webhooks import request
from taskflow.jobs.definition import job
from taskflow.ledger.retention import prune_history

STATEMENT_SECONDS = 300


@job("history:prune")
def prune() -> None:
    """Delete the runs, and the failures, that are older than the settings keep them."""
    days = settings().history_days
    longer = max(days, settings().failed_history_days)
    with long_transactions(STATEMENT_SECONDS):
        deleted = {"runs": prune_history(days=days, failed_days=longer)}
        # The host's records are kept as long as a failed run, whose retry may ask them what was done.
        deleted |= current_host().prune(longer)
    print(f"Deleted {' and '.join(f'{count:,} {what}' for what, count in deleted.items())}.")


@job("monitor:ping", timeout=30)
def ping() -> None:
    """Request the heartbeat URL, which shows that a beat, the database and a worker are all alive."""
    if not (url := settings().heartbeat_url):
        raise Skip(f"{settings().variable('heartbeat_url')} is not set.")
    request(url)
