"""What operators read of runs, and do to them. Commands, pages and routes each call one function here."""

from taskflow.base.options import signal_name as signal_name
from taskflow.base.plurals import plural as plural
from taskflow.jobs.definition import find_job as find_job
from taskflow.jobs.definition import known_jobs as known_jobs
from taskflow.jobs.definition import public_jobs as public_jobs
from taskflow.jobs.flags import arguments_from as arguments_from
from taskflow.ledger.messages.publisher import flush_publisher as flush_publisher
from taskflow.ledger.signals import Receipt as Receipt
from taskflow.ledger.signals import deliver_signal as deliver_signal
from taskflow.ledger.transitions import lock_run as lock_run
from taskflow.operations.control import cancel as cancel
from taskflow.operations.run_values import shown_result as shown_result
from taskflow.operations.text_tables import text_table as text_table
