"""The runner for plain jobs, whose threads go from run to run."""

import decimal
from contextvars import ContextVar

import pytest

from taskflow import job
from taskflow.jobs import executor
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.claims import Ending
from taskflow.worker.runners import BROKEN
from taskflow.worker.runners.threads import ThreadRunner
from tests.support.ledger import claim


def in_a_row(*functions, at_once=1):
    """Each that ends starts the next. Returns their attempts, and how many messages were left for other threads."""
    jobs = [job(f"job-{number}")(each) for number, each in enumerate(functions)]
    attempts = [Attempt(claim(each.dispatch()), lambda _: None) for each in jobs]
    waiting, delivered = attempts[1:], []
    runner = ThreadRunner(delivered.append)

    def on_free(_ended):
        for _ in waiting[:at_once]:
            runner.start(waiting.pop(0), on_free)

    runner.start(attempts[0], on_free)
    runner.work(delivered.pop())
    return attempts, len(delivered)


def test_thread_takes_the_next_run_itself_and_leaves_it_nothing_of_the_last():
    variable, seen = ContextVar("variable", default=None), []

    def look_and_change():
        seen.append((variable.get(), decimal.getcontext().prec))
        variable.set("left behind")
        decimal.getcontext().prec = 3

    assert in_a_row(*[look_and_change] * 3)[1] == 0
    assert seen == [(None, decimal.getcontext().prec)] * 3


def test_thread_takes_only_one_of_the_runs_that_its_end_has_started():
    attempts, left = in_a_row(*[lambda: None] * 3, at_once=2)
    assert ([bool(each.outcome) for each in attempts], left) == ([True, True, False], 1)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit("No")])
def test_thread_goes_on_whatever_a_job_raises(error):
    def fail():
        raise error

    attempts, _ = in_a_row(fail, lambda: None)
    assert [each.outcome.ending for each in attempts] == [Ending.FAILED, Ending.DONE]


def test_thread_goes_on_when_the_engine_fails(monkeypatch):
    monkeypatch.setattr(executor, "trace_attempt", None)
    attempts, _ = in_a_row(lambda: None, lambda: None)
    assert [each.outcome.reason for each in attempts] == [BROKEN.reason] * 2
