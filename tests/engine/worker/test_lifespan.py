"""A lifespan that misbehaves."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest

from taskflow.base.errors import Refused
from taskflow.hosting import current_host
from taskflow.hosting.logs.background import flush_log
from taskflow.worker import lifespan
from taskflow.worker.lifespan import Lifespan
from tests.support.waiting import wait_for


@pytest.fixture
def given(monkeypatch):
    return lambda function: monkeypatch.setattr(current_host(), "lifespan", asynccontextmanager(function))


async def hang(cancelled):
    try:
        await asyncio.Event().wait()
    finally:
        cancelled.append(True)


def test_start_that_hangs_is_cancelled(given, monkeypatch):
    monkeypatch.setattr(lifespan, "START_SECONDS", 0.05)

    @given
    async def _():
        yield await hang([])

    with pytest.raises(Refused, match=r"has not started after 0\.05 s"):
        Lifespan().enter()


def test_start_that_exits_is_a_failure(given):
    @given
    async def _():
        yield sys.exit("no licence")

    with pytest.raises(Refused, match=r"could not start: SystemExit at .*: no licence"):
        Lifespan().enter()


def test_end_that_hangs_is_cancelled(given, monkeypatch, caplog):
    monkeypatch.setattr(lifespan, "STOP_SECONDS", 0.05)
    cancelled = []

    @given
    async def _():
        yield
        await hang(cancelled)

    with Lifespan():
        pass
    wait_for(lambda: cancelled and "has not ended after 0.05 s" in caplog.text)


def test_end_that_fails_is_logged_and_a_clean_one_is_not(given, caplog):
    faults = [None, OSError("the pool is stuck")]

    @given
    async def _():
        yield
        if fault := faults.pop(0):
            raise fault

    for _ in range(2):
        with Lifespan() as entered:
            assert entered.trouble() is None
    flush_log()
    [line] = wait_for(lambda: [each for each in caplog.messages if "lifespan" in each])
    assert "did not end cleanly: OSError" in line
