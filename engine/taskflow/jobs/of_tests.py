"""Runs that a test has dispatched. Its database may be a real one that nothing had used yet."""

from taskflow.base.errors import Skip
from taskflow.hosting import current_host
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.executor import before_job

#: Their `request_id`. A mark on the whole database would outlive the tests, and cover what real use writes later.
OF_A_TEST = "taskflow.testing"


def _skip_outside_tests(attempt: Attempt) -> None:
    if attempt.claim.request_id == OF_A_TEST and not current_host().under_test:
        raise Skip("A test dispatched this run, so only a test may execute it.")


before_job.insert(0, _skip_outside_tests)
