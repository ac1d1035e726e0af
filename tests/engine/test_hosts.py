"""The safe defaults, which hold alike in Flask, in Django and in an async app."""

import decimal
from contextlib import suppress
from contextvars import ContextVar

import pytest

from taskflow import Host, Refused, current_run, job
from taskflow.hosting import current_host, settings
from taskflow.hosting.keys import generate_key
from taskflow.migrations import for_tests
from tests.support.hosts import InAsgi, InDjango, InFlask
from tests.support.ledger import all_runs, attempts, change, count_runs, one_attempt, run, work_off

tenant = ContextVar("tenant", default=None)
pytestmark = pytest.mark.parametrize("kind", [InFlask, InDjango, InAsgi])


class Abandoned(Exception):
    pass


@pytest.fixture
def shop(kind, database, as_outside_pytest, monkeypatch):
    monkeypatch.setenv("TASKFLOW_KEY", generate_key())
    with kind().serving(settings().database_url) as serving:
        yield serving


@pytest.fixture
def ship():
    return job("ship")(lambda: None)


def test_dispatch_and_signal_commit_or_roll_back_with_the_views_writes(shop, ship):
    waiting = ship.dispatch()

    async def view():
        with suppress(Abandoned):
            async with shop.adding():
                await shop.dispatch(ship)
                assert await shop.signal(waiting, "paid")
                raise Abandoned
        assert (shop.orders(), count_runs()) == (0, 1)
        async with shop.adding():
            await shop.dispatch(ship)
            assert await shop.signal(waiting, "paid")  # which a second one would not
            assert count_runs() == 1

    shop.request(view)
    assert (shop.orders(), count_runs()) == (1, 2)


def test_dispatch_in_a_view_that_only_reads_commits_at_once(shop, ship):
    async def view():
        await shop.read()
        await shop.dispatch(ship)
        assert count_runs() == 1

    shop.request(view)


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_at_once_outlives_a_rollback(shop, ship):
    async def view():
        with suppress(Abandoned):
            async with shop.adding():
                await shop.dispatch(ship, at_once=True)
                raise Abandoned

    shop.request(view)
    assert (shop.orders(), count_runs()) == (0, 1)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_at_once_does_not_wait_for_its_callers_write_lock(shop, ship):
    async def view():
        async with shop.adding():
            await shop.dispatch(ship)
            with pytest.raises(Refused, match="write lock"):
                await shop.dispatch(ship, at_once=True)

    shop.request(view)
    assert (shop.orders(), count_runs()) == (1, 1)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_only_true_opens_the_dashboard(shop):
    statuses = []
    for shop.answer in (True, 1, False, None, "yes", object(), 2):
        statuses.append(shop.dashboard_status())
    assert statuses == [200, 200, 403, 403, 403, 403, 403]


def test_test_writes_nothing_to_a_database_in_real_use(shop, ship, monkeypatch, tmp_path):
    real = ship.dispatch()
    monkeypatch.setattr(Host, "test_folder", tmp_path)
    if not current_host().under_test:  # it has read its settings already
        monkeypatch.setattr(current_host(), "under_test", True)
    for_tests.check_again()

    async def view():
        with pytest.raises(Refused, match="may be a real one"):
            await shop.dispatch(ship)

    shop.request(view)
    monkeypatch.setattr(Host, "test_folder", None)
    assert [each.id for each in all_runs()] == [real]


@pytest.mark.processes
class TestJobs:
    def test_job_that_forgets_to_commit_fails_and_says_so(self, shop):
        async def forgetful():
            await shop.add_and_forget()

        one_attempt(run_id := shop.job(forgetful).dispatch())
        assert (run(run_id).state, shop.orders()) == ("failed", 0)
        assert "Commit them, or roll them back" in attempts(run_id)[0].traceback

    def test_completing_writes_exactly_once(self, shop):
        async def add():
            if current_run().attempt == 1:
                change(current_run().id, token=99, state="queued")  # as when it was given up for dead
            await shop.add_while_completing()

        run_id = shop.job(add).dispatch()
        one_attempt(run_id)
        assert shop.orders() == 0
        one_attempt(run_id)
        assert (run(run_id).state, shop.orders()) == ("done", 1)

    @pytest.mark.parametrize("database", ["sqlite"], indirect=True)
    def test_each_attempt_starts_from_a_clean_context(self, shop):
        seen = []

        async def careless():
            seen.append((tenant.get(), decimal.getcontext().prec))
            tenant.set("acme")
            decimal.getcontext().prec = 2

        shop.job(careless).using().dispatch_many([{}, {}])
        work_off()
        assert seen == [(None, 28)] * 2
