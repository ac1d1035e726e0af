"""Jobs whose runs commit with your own changes, never go missing, and can always explain themselves."""

from taskflow.base.errors import PartsFailed, Permanent, Postpone, RunFailed, Skip
from taskflow.hosting import Host, adopt
from taskflow.jobs.broker import broker
from taskflow.jobs.current_run import current_run
from taskflow.jobs.definition import Job, job
from taskflow.jobs.executor import entry_preparation
from taskflow.jobs.middleware import tell_of_new_runs
from taskflow.jobs.workflow.parts import Part
from taskflow.ledger.announcing import sync_driver
from taskflow.ledger.requests import enqueue_middleware
from taskflow.ledger.signals import send_signal
from taskflow.operations.results import result_of
from taskflow.schedule.loading import load
from taskflow.schedule.preparing import prepare_for_entry
from taskflow.worker.inline import run_each_in_caller

__all__ = [
    "Host",
    "Job",
    "Part",
    "PartsFailed",
    "Permanent",
    "Postpone",
    "RunFailed",
    "Skip",
    "adopt",
    "broker",
    "current_run",
    "job",
    "load",
    "result_of",
    "send_signal",
]

# What the lower layers need from those above them.
sync_driver.call = run_each_in_caller
enqueue_middleware.call = tell_of_new_runs
entry_preparation.call = prepare_for_entry
