"""A project's own tests, under Django's runner and under pytest-django."""

import sys
from pathlib import Path

import pytest

from taskflow.hosting import settings
from tests.support.django_project import database_of, write_project
from tests.support.ledger import count_runs

JOBS = """
    import asyncio, time
    from django.db import transaction
    from shop.models import Order
    from taskflow import current_run, job
    from taskflow.schedule import schedule

    @job("ship")
    def ship(order: int) -> str:
        with current_run().completing():
            Order.objects.filter(pk=order).update(shipped=1)
        return "shipped"

    @job("hooked")
    def hooked():
        with transaction.atomic():
            transaction.on_commit(Order.objects.create)

    @job("flow")
    async def flow():
        run = current_run()
        pk = await run.commit("add", lambda db: Order.objects.create().pk)
        await run.sleep("rest", 3600)
        await run.call("ship", ship.part(pk))
        async with run.completing():
            await Order.objects.acreate(shipped=await Order.objects.acount() + 1)

    @job("slow", timeout=0.1, tries=1)
    def slow():
        while True:
            time.sleep(0.01)

    schedule.call(Order.objects.create).name("hourly").hourly()
"""
CASES = """
    from contextlib import suppress
    from asgiref.sync import sync_to_async
    from django.db import connection, transaction
    from django.test import SimpleTestCase, TestCase, TransactionTestCase
    from shop.jobs import *
    from taskflow import Refused, aresult_of, result_of
    from taskflow.testing import LedgerMixin

    class Cases(LedgerMixin):
        def test_sees_and_runs_what_it_dispatched(self):
            with suppress(KeyError), transaction.atomic():
                ship.dispatch(99)
                raise KeyError
            with transaction.atomic():
                run_id = ship.dispatch(pk := Order.objects.create().pk)
                self.assertRaises(Refused, self.ledger.work)
            self.assertEqual(self.ledger.dispatched(ship), [{"order": pk}])
            self.ledger.work()
            self.assertEqual((result_of(run_id), Order.objects.get().shipped), ("shipped", 1))

        def test_hooks_and_timeouts(self):
            hooked.dispatch(), slow.dispatch()
            with self.assertRaisesRegex(AssertionError, "timed out"):
                self.ledger.work()
            self.assertEqual(Order.objects.count(), 1)

        def test_time(self):
            self.ledger.advance(hours=1)
            self.assertEqual(Order.objects.count(), 1)

        async def test_async_workflow(self):
            run_id = await flow.adispatch()
            await sync_to_async(self.ledger.work)(replay=True)
            await sync_to_async(self.ledger.advance)(hours=1)
            await aresult_of(run_id)
            self.assertEqual([each.shipped async for each in Order.objects.filter(shipped__gt=0).order_by("pk")][0], 1)
            self.assertEqual(await Order.objects.filter(shipped__gt=1).acount(), 1)

    class RolledBack(Cases, TestCase): pass
    class Committed(Cases, TransactionTestCase): pass

    class WithoutLedger(TestCase):
        def test_may_dispatch(self):
            self.assertGreater(ship.using(at_once=True).dispatch(1), 0)

    class CommittedWithoutLedger(TransactionTestCase):
        def test_leaves_no_run_to_the_next(self):
            with connection.cursor() as cursor:
                cursor.execute("SELECT 1 FROM taskflow_runs")
                self.assertEqual(cursor.fetchall(), [])
            ship.dispatch(1)

        test_the_next = test_leaves_no_run_to_the_next

    class WithoutDatabase(SimpleTestCase):
        def test_is_refused(self):
            self.assertRaisesRegex(Exception, "not allowed", ship.dispatch, 1)
"""
FUNCTIONS = """
    import pytest
    from shop.jobs import *

    def test_fixture_asks_for_the_database(ledger):
        ship.dispatch(Order.objects.create().pk)
        ledger.work()
        assert Order.objects.get().shipped

    def test_with_real_commits(ledger, transactional_db):
        assert ledger.runs() == []
        hooked.dispatch()
        assert [each.state for each in ledger.work()] == ["done"]

    def test_without_the_mark():
        with pytest.raises(RuntimeError, match="Database access not allowed"):
            ship.dispatch(1)
"""
PLAIN = """
    import unittest
    from shop.jobs import ship

    class Plain(unittest.TestCase):
        def test_is_refused(self):
            self.assertRaisesRegex(Exception, "may be a real one", ship.dispatch, 1)
"""


@pytest.fixture
def variables(database, site):
    """The project's real database is the one that this process looks at."""
    files = {"shop/jobs.py": JOBS, "test_cases.py": CASES, "test_functions.py": FUNCTIONS, "plain.py": PLAIN}
    yield write_project(database_of(settings().database_url), files, TASKFLOW_REDIS_URL="redis://127.0.0.1:1")
    assert count_runs() == 0


def test_under_djangos_runner(site, variables):
    result = site.run(sys.executable, "-m", "manage", "test", "test_cases", **variables)
    assert ("Ran 12 tests" in result.stderr, "Redis" in result.stderr, result.returncode) == (True, False, 0), (
        result.stderr
    )


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_under_pytest(site, variables):
    words = ("-p", "django", "--ds", "shop.settings", "--no-migrations", "test_functions.py", "test_cases.py")
    result = site.run(sys.executable, "-m", "pytest", *words, "-k", "not Committed", **variables)
    assert "9 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_suite_for_which_django_makes_no_database(site, variables):
    result = site.run(sys.executable, "-m", "manage", "test", "plain", **variables)
    assert ("Ran 1 test" in result.stderr, result.returncode) == (True, 0), result


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_suite_that_plain_unittest_runs(site, variables):
    Path("alone.py").write_text("import django\ndjango.setup()\nfrom plain import Plain\n")
    result = site.run(sys.executable, "-m", "unittest", "alone", **variables, DJANGO_SETTINGS_MODULE="shop.settings")
    assert ("Ran 1 test" in result.stderr, result.returncode) == (True, 0), result
