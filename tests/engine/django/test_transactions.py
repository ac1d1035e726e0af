"""What joins Django's transactions, and what a job's writes commit with."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, connection, connections, transaction
from django.db.transaction import atomic
from django.utils.functional import SimpleLazyObject

from taskflow import NotFound, Refused, RunFailed, aresult_of, asend_signal, current_run, job, result_of, send_signal
from taskflow import database as ledger
from taskflow.hosting import current_host
from taskflow.operations import control
from tests.support.ledger import all_runs, change, count_runs, one_attempt, output, run, work_off


class Abandoned(Exception):
    pass


def fail():
    raise Abandoned


@pytest.fixture
def ship(shop):
    @job("orders:ship")
    def ship(order: int) -> int:
        return shop.Order.objects.filter(pk=order).update(shipped=1)

    return ship


@pytest.mark.parametrize("options", [{}, {"unique": "a", "tags": ["b"]}, {"debounce": "a", "delay": 5, "expires": 9}])
def test_dispatch_is_in_the_very_transaction_with_its_savepoints(shop, ship, options):
    with atomic():
        with suppress(Abandoned), atomic():
            ship.using(**options).dispatch(1)
            raise Abandoned
        with atomic():
            kept = ship.using(**options).dispatch(2)
        with connection.cursor() as cursor:
            cursor.execute("SELECT id FROM taskflow_runs")
            assert cursor.fetchall() == [(kept,)]
        assert count_runs() == 0
    assert [each.id for each in all_runs()] == [kept]


def test_run_outlives_a_crash_before_the_hooks_of_its_commit(shop, ship):
    with suppress(Abandoned), atomic():
        transaction.on_commit(fail)
        run_id = ship.dispatch(shop.Order.objects.create().pk)
    work_off()
    assert result_of(run_id) == 1


def test_error_that_is_caught_costs_the_block_nothing(shop):
    with atomic():
        shop.Order.objects.create()
        with pytest.raises(NotFound):
            send_signal(99, "paid")
    assert shop.Order.objects.count() == 1


def test_dispatch_into_a_block_that_must_roll_back_is_refused(shop, ship):
    with atomic():
        shop.Order.objects.create(pk=1)
        with suppress(IntegrityError):
            shop.Order.objects.create(pk=1)
        with pytest.raises(Refused, match="can no longer commit"):
            ship.dispatch(1)


def test_failed_dispatch_that_is_caught_runs_no_hook_of_a_commit(postgres, make_project):
    make_project()
    committed, ship = [], job("orders:ship")(lambda: None)
    with atomic():
        transaction.on_commit(lambda: committed.append(True))
        connection.cursor().execute("DROP TABLE taskflow_runs CASCADE")
        with pytest.raises(Exception, match="does not exist"):
            ship.dispatch()
    assert committed == []


def test_dispatch_joins_a_transaction_that_is_managed_by_hand(shop, ship):
    transaction.set_autocommit(False)
    ship.dispatch(1)
    transaction.rollback()
    kept = ship.dispatch(2)
    transaction.commit()
    transaction.set_autocommit(True)
    assert [each.id for each in all_runs()] == [kept]


def test_dispatch_while_rows_are_being_read(shop, ship):
    shop.Order.objects.bulk_create(shop.Order() for _ in range(5))
    with atomic():
        for order in shop.Order.objects.iterator(chunk_size=2):
            ship.dispatch(order.pk)
    assert count_runs() == 5


def test_writes_to_another_database_cannot_commit_with_a_run(shop, ship):
    with atomic("audit"), atomic():
        shop.Order.objects.using("audit").count()
        with suppress(Abandoned), atomic("audit"):
            shop.Order.objects.using("audit").create()
            with pytest.raises(Refused, match="the database 'audit'"):
                ship.dispatch(1)
            raise Abandoned
        ship.dispatch(2)
    assert count_runs() == 1


def test_times_are_right_in_a_project_without_zones(database, make_project):
    make_project(default={"TIME_ZONE": None}, USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    ship, at = job("orders:ship")(lambda: None), datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    with atomic():
        run_id = ship.using(debounce="a", at=at, expires=60).dispatch()
    assert (run(run_id).run_at, run(run_id).expires_at) == (at, at + timedelta(seconds=60))


def test_async_code_joins_the_transaction_that_it_is_called_in(shop, ship):
    async def view():
        with pytest.raises(Refused, match="Await adispatch"):
            ship.dispatch(1)
        await asend_signal(run_id := await ship.adispatch(1), "paid")
        with pytest.raises(RuntimeError, match="inside a transaction"):
            await aresult_of(run_id)

    with suppress(Abandoned), atomic():
        async_to_sync(view)()
        raise Abandoned
    assert count_runs() == 0


def test_model_is_refused_with_the_advice_to_pass_its_key(make_project):
    shop = make_project()
    order, anything = shop.Order.objects.create(), job("orders:any")(lambda order: None)
    for given in (order, [order], {"a": order}, SimpleLazyObject(lambda: order), shop.Order.objects.all()):
        with pytest.raises(TypeError, match=r"order takes no (model Order|QuerySet).*Pass its primary key"):
            anything.dispatch(given)

    @job("orders:typed")
    def typed(orders: list[shop.Order]): ...

    with pytest.raises(TypeError, match="orders takes no model Order"):
        typed.signature.check()


def test_block_that_another_thread_has_abandoned_leaves_this_threads_alone(postgres, make_project):
    shop, abandoned = make_project(), current_host().transactions.atomic()
    with ThreadPoolExecutor(1) as other:
        other.submit(abandoned.__enter__).result()
        other.submit(connections.close_all).result()
    with atomic():
        shop.Order.objects.create()
        del abandoned
    assert shop.Order.objects.count() == 1


@pytest.mark.processes
class TestJobs:
    def test_hook_that_raises_after_completing_is_shown_with_the_run(self, shop):
        @job("orders:add")
        def add() -> None:
            with current_run().completing():
                transaction.on_commit(fail)

        one_attempt(run_id := add.dispatch())
        assert (run(run_id).state, "Abandoned" in output(run_id)) == ("done", True)

    def test_step_that_gives_a_model_is_told_to_give_its_key(self, shop):
        one_attempt(run_id := job("orders:flow")(lambda: current_run().step("a", shop.Order.objects.create)).dispatch())
        with pytest.raises(RunFailed, match=r"holds a model Order.*primary key"):
            result_of(run_id)

    def test_run_is_cancelled_though_its_hook_fails_in_the_orm(self, shop, ship):
        @ship.on_cancel
        def hook(db, order):
            shop.Order.objects.create(pk=order)
            transaction.on_commit(fail)
            shop.Order.objects.create(pk=order)

        run_id = ship.dispatch(1)
        with ledger.transaction() as db:
            assert "IntegrityError" in control.cancel(db, run_id)
        assert (run(run_id).state, shop.Order.objects.count()) == ("cancelled", 0)

    def test_completing_keeps_no_write_of_an_attempt_that_has_lost_its_run(self, shop):
        @job("orders:add")
        def add():
            if current_run().attempt == 1:
                change(current_run().id, token=99, state="queued")
            with current_run().completing():
                shop.Order.objects.create()

        one_attempt(run_id := add.dispatch())
        assert shop.Order.objects.count() == 0
        one_attempt(run_id)
        assert (shop.Order.objects.count(), run(run_id).state) == (1, "done")

    def test_completing_is_not_done_if_django_rolls_it_back(self, shop):
        @job("orders:add", tries=1)
        def add():
            with current_run().completing():
                shop.Order.objects.create(pk=1)
                with suppress(IntegrityError):
                    shop.Order.objects.create(pk=1)

        one_attempt(run_id := add.dispatch())
        assert (shop.Order.objects.count(), run(run_id).state) == (0, "failed")

    def test_commit_step_writes_once_and_gets_a_deferred_constraints_error(self, shop, ship):
        def add(_db):
            ship.dispatch((order := shop.Order.objects.create()).pk)
            return order.pk

        @job("orders:flow")
        def flow() -> str:
            current_run().commit("add", add)
            try:
                current_run().commit("orphan", lambda _db: shop.Line.objects.create(order_id=99).pk)
            except IntegrityError:
                current_run().wait_for("go")
                return "caught"

        one_attempt(run_id := flow.dispatch())
        send_signal(run_id, "go")
        work_off()
        assert result_of(run_id) == "caught"
        assert [each.shipped for each in shop.Order.objects.all()] == [1]

    def test_commit_step_is_done_again_when_its_connection_is_lost(self, postgres, make_project):
        shop, calls = make_project(), []

        def add(_db):
            calls.append(shop.Order.objects.create())
            if len(calls) == 1:
                connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")

        one_attempt(run_id := job("orders:flow", tries=1)(lambda: current_run().commit("add", add)).dispatch())
        assert (run(run_id).state, len(calls), shop.Order.objects.count()) == ("done", 2, 1)

    def test_step_inside_atomic_is_refused_since_a_wait_would_take_its_writes_back(self, shop):
        flow = job("orders:flow")(atomic(lambda: current_run().step("add", lambda: shop.Order.objects.create().pk)))
        one_attempt(run_id := flow.dispatch())
        assert (run(run_id).state, shop.Order.objects.count()) == ("failed", 0)
        assert "inside a transaction" in run(run_id).reason

    def test_step_inside_an_async_completing_is_refused_too(self, postgres, make_project):
        shop = make_project()

        @job("orders:flow")
        async def flow():
            async with current_run().completing():
                await current_run().step("add", shop.Order.objects.acount)

        one_attempt(run_id := flow.dispatch())
        assert (run(run_id).state, "inside a transaction" in str(run(run_id).reason)) == ("failed", True)

    def test_cursor_moves_with_the_block_that_it_is_in(self, shop):
        @job("orders:loop")
        def loop():
            cursor = current_run().cursor("at", start=0)
            for number in range(cursor.value, 3):
                with atomic():
                    shop.Order.objects.create()
                    cursor.move(number + 1)
                    if (number, current_run().attempt) == (1, 1):
                        raise Abandoned

        run_id = loop.dispatch()
        work_off()
        assert (run(run_id).state, shop.Order.objects.count()) == ("done", 3)

    def test_hook_of_a_cancel_writes_in_the_operators_transaction(self, shop, ship):
        ship.on_cancel(lambda db, order: shop.Order.objects.create(pk=order))
        first, second = ship.dispatch(1), ship.dispatch(2)
        with suppress(Abandoned), ledger.transaction() as db:
            control.cancel(db, first)
            raise Abandoned
        with ledger.transaction() as db:
            assert control.cancel(db, second) is None
        assert [each.pk for each in shop.Order.objects.all()] == [2]

    def test_async_jobs_each_have_a_connection_which_is_closed_at_their_end(self, shop):
        used = []

        def add(_db):
            used.append(connections["default"])
            return shop.Order.objects.create().pk

        @job("orders:add")
        async def flow():
            await asyncio.gather(shop.Order.objects.acreate(), current_run().commit("add", add))

        flow.using().dispatch_many([{}, {}])
        work_off()
        assert (shop.Order.objects.count(), len(set(used))) == (4, 2)
        assert [each.connection for each in used] == [None, None]
