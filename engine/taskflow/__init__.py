"""Jobs whose runs commit with your own changes, never go missing, and can always explain themselves."""

from importlib import import_module

from taskflow.admission.explaining import explain_waits
from taskflow.base.errors import BadInput as BadInput
from taskflow.base.errors import Forbidden as Forbidden
from taskflow.base.errors import Interrupted as Interrupted
from taskflow.base.errors import NotFound as NotFound
from taskflow.base.errors import PartsFailed as PartsFailed
from taskflow.base.errors import Permanent as Permanent
from taskflow.base.errors import Postpone as Postpone
from taskflow.base.errors import Refused as Refused
from taskflow.base.errors import RunFailed as RunFailed
from taskflow.base.errors import Skip as Skip
from taskflow.history import waits_at_gates
from taskflow.hosting import Host as Host
from taskflow.hosting import adopt as adopt
from taskflow.hosting.under_test import keep_tests_apart
from taskflow.jobs.async_run import current_async_run as current_async_run
from taskflow.jobs.attempt import current_attempt as current_attempt
from taskflow.jobs.attempt import running_attempt as running_attempt
from taskflow.jobs.broker import broker as broker
from taskflow.jobs.current_run import current_run as current_run
from taskflow.jobs.definition import Job as Job
from taskflow.jobs.definition import job as job
from taskflow.jobs.executor import entry_preparation
from taskflow.jobs.middleware import tell_of_new_runs
from taskflow.jobs.policies import Limit as Limit
from taskflow.jobs.workflow.parts import Part as Part
from taskflow.ledger.announcing import sync_driver
from taskflow.ledger.requests import enqueue_middleware
from taskflow.ledger.signals import asend_signal as asend_signal
from taskflow.ledger.signals import send_signal as send_signal
from taskflow.operations.results import aresult_of as aresult_of
from taskflow.operations.results import result_of as result_of
from taskflow.schedule.loading import enter_process as enter_process
from taskflow.schedule.loading import load as load
from taskflow.schedule.preparing import prepare_for_entry
from taskflow.worker.inline import run_each_in_caller

# What the lower layers need from those above them.
sync_driver.call = run_each_in_caller
enqueue_middleware.call = tell_of_new_runs
waits_at_gates.call = explain_waits
entry_preparation.call = prepare_for_entry
keep_tests_apart.call = lambda: import_module("taskflow.testing").keep_tests_apart()  # it is slow to import
