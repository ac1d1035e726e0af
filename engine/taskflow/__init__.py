"""Jobs whose runs commit with your own changes, never go missing, and can always explain themselves."""

from taskflow.base.errors import PartsFailed, Permanent, Postpone, RunFailed, Skip
from taskflow.hosting import Host, adopt
from taskflow.jobs.broker import broker
from taskflow.jobs.current_run import current_run
from taskflow.jobs.definition import Job, job
from taskflow.jobs.workflow.parts import Part
from taskflow.ledger.announcing import drivers
from taskflow.ledger.signals import send_signal
from taskflow.operations.results import result_of
from taskflow.schedule.loading import load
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

# Handed to the ledger from here, since it lies below the code that executes runs.
drivers["sync"] = run_each_in_caller
