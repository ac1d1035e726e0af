"""No attempt sees the context that an earlier one, or its caller, has left."""

import sys
from pathlib import Path

import pytest

from taskflow import broker
from tests.support.ledger import output, reaches, work_off

JOBS = """
import decimal
from contextvars import ContextVar

import dramatiq
from taskflow import broker, job

tenant, given = ContextVar("tenant", default="nobody"), ContextVar("given", default=None)

class Giving(dramatiq.Middleware):
    def before_process_message(self, _broker, message):
        given.set(message.actor_name)

    def after_worker_thread_boot(self, _broker, _thread):
        decimal.getcontext()

broker.add_middleware(Giving())

def look_and_meddle():
    print(tenant.get(), decimal.getcontext().prec, given.get())
    tenant.set("acme")
    decimal.getcontext().prec = 3

plain = job("plain")(look_and_meddle)

@job("coroutine")
async def coroutine():
    look_and_meddle()
"""


@pytest.mark.parametrize("where", ["worker", "caller"])
def test_attempt_sees_only_what_middleware_has_set_for_it(site, monkeypatch, where):
    Path("meddling.py").write_text(JOBS)
    monkeypatch.setattr(broker, "middleware", broker.middleware[:])
    exec(JOBS, vars(jobs := type(sys)("meddling")))
    ids = [each.dispatch() for each in (jobs.plain, jobs.plain, jobs.coroutine, jobs.coroutine)]
    if where == "worker":
        site.worker(threads=1, wait=False, TASKFLOW_MODULES="meddling")
    else:
        jobs.tenant.set("the caller")
        work_off()
        assert jobs.tenant.get() == "the caller"
    seen = [output(reaches(each, "done").id) for each in ids]
    assert seen == ["nobody 28 plain\n"] * 2 + ["nobody 28 coroutine\n"] * 2
