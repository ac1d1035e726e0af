"""Dispatches, signals and jobs beside the uncommitted changes of an app's session."""

import asyncio
import logging
import re
import sys
from contextlib import suppress

import pytest
from flask import Flask
from sqlalchemy import create_engine, event, func, insert, select, text, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow import Skip, current_run, job, result_of, send_signal
from taskflow.base.errors import BadInput, Refused
from taskflow.database import belonging, engine, reading, transaction
from taskflow.flask import TaskFlow
from taskflow.hosting.keys import generate_key
from taskflow.ledger.workflow_tables import signals
from taskflow.schedule import operations, schedule
from tests.support.ledger import all_runs, attempts, count_runs, run, work_off

pytestmark = pytest.mark.usefixtures("as_outside_pytest")


@pytest.fixture
def shop(make_shop, database):
    """On a ledger that is migrated already, with one order."""
    made = make_shop(engine().url.render_as_string(hide_password=False))
    with made.app.app_context():
        made.db.session.add(made.Order())
        made.db.session.commit()
    made.session = made.db.session
    return made


def ways_to_write(shop):
    session, Order = shop.session, shop.Order
    return {
        "new": lambda: session.add(Order()),
        "changed": lambda: setattr(session.get_one(Order, 1), "shipped", Order.shipped + 1),
        "flushed": lambda: (session.add(Order()), session.flush()),
        "statement": lambda: session.execute(insert(Order).returning(Order.id)).all(),
        "text": lambda: session.execute(text('/* by hand */ UPDATE "order" SET shipped = 1')),
    }


def ways_not_to_write(shop):
    session, Order = shop.session, shop.Order

    def undone():
        with suppress(KeyError), session.begin_nested():
            session.execute(insert(Order))
            raise KeyError

    def failed():
        with suppress(DBAPIError):
            session.execute(text("SELECT nothing"))

    return {
        "read": lambda: session.get_one(Order, 1),
        "locked": lambda: session.get_one(Order, 1, with_for_update=True),
        "failed": failed,
        "committed": lambda: (session.add(Order()), session.commit()),
        "matched nothing": lambda: session.execute(update(Order).where(Order.id == 0).values(shipped=1)),
        "undone": undone,
    }


def skip():
    raise Skip


def orders(shop):
    with shop.app.app_context():
        return shop.session.query(shop.Order).count()


def test_dispatch_shares_the_fate_of_any_uncommitted_write(shop):
    work = job("work")(lambda: None)
    for name, write in ways_to_write(shop).items():
        for end, kept in ((shop.session.rollback, 0), (shop.session.commit, 1)):
            before = count_runs()
            with shop.app.app_context():
                write()
                work.dispatch()
                end()
            assert count_runs() - before == kept, name


def test_so_does_all_else_that_queues_or_wakes_a_run(no_entries, shop):
    work = job("work")(lambda: None)
    schedule.job(work).hourly().name("hourly")
    waiting = work.dispatch()
    for end, expected in ((shop.session.rollback, (1, 0, 0)), (shop.session.commit, (6, 1, 1))):
        with shop.app.app_context():
            shop.session.add(shop.Order())
            work.using().dispatch_many([{}, {}])
            work.send()
            work.using(unique="key").dispatch()
            operations.trigger("hourly")
            operations.add("added", work, "0 * * * *")
            operations.pause("added")
            assert send_signal(waiting, "paid")
            assert len(shop.session.new) == 1
            end()
        with reading() as db:
            signalled = db.scalar(select(func.count()).select_from(signals))
        paused = [each for each in operations.list_entries() if each.added and each.paused]
        assert (count_runs(), signalled, len(paused)) == expected


def test_dispatch_of_a_view_without_writes_commits_at_once(shop, database):
    work = job("work")(lambda: None)
    for name, read in ways_not_to_write(shop).items():
        with shop.app.app_context():
            before = count_runs()
            read()
            work.dispatch()
            if database == "sqlite" and name in ("matched nothing", "undone"):
                shop.session.commit()  # they have taken the write lock, so it has joined
            assert count_runs() - before == 1, name


def test_dispatch_goes_with_its_savepoint(shop):
    work = job("work")(lambda: None)
    with shop.app.app_context():
        shop.session.add(shop.Order())
        with suppress(KeyError), shop.session.begin_nested():
            work.using(queue="undone").dispatch()
            raise KeyError
        with shop.session.begin_nested():
            work.dispatch()
        shop.session.commit()
    assert [each.queue for each in all_runs()] == ["default"]


def test_dispatch_that_nobody_commits_is_logged(shop, caplog):
    work = job("work")(lambda: None)
    for end in (shop.session.commit, shop.session.rollback, lambda: None):
        with shop.app.app_context():
            shop.session.add(shop.Order())
            run_id = work.dispatch()
            with pytest.raises(RuntimeError, match="Commit it first"):
                result_of(run_id)
            end()
    [warning] = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert warning.startswith("A dispatch of work was dropped, because the app's session was never committed.")


def test_apps_own_listeners_see_new_rows_and_may_dispatch(shop):
    seen, follow = [], job("follow")(lambda: None)

    @job("work")
    def work() -> None:
        shop.session.add(shop.Order())
        with current_run().completing():
            pass

    event.listen(shop.session, "before_commit", lambda db: seen.append(len(db.new)))
    with shop.app.app_context():
        event.listen(shop.Order, "after_insert", lambda *_: follow.dispatch(), once=True)
        event.listen(shop.session, "after_commit", lambda _: follow.dispatch(), once=True)
        shop.session.add(shop.Order())
        assert work.using(unique="key").dispatch() == work.using(unique="key").dispatch()
        shop.session.commit()
    work_off()
    assert (seen, [each.state for each in all_runs()]) == ([1, 1], ["done"] * 3)


def test_at_once_outlives_any_open_transaction_unless_sqlite_is_locked(shop, database):
    work = job("work")(lambda: None).using(at_once=True)
    with shop.app.app_context():
        shop.session.add(shop.Order())
        first = work.dispatch()
    with suppress(KeyError), transaction() as db:
        work.dispatch_many([{}, {}])
        assert send_signal(first, "paid", at_once=True)
        db.execute(insert(shop.Order))
        if database == "sqlite":
            with pytest.raises(Refused, match=r"cannot commit at once.*one write lock"):
                work.dispatch()
        else:
            work.dispatch_many([{}, {}])
        raise KeyError
    assert (count_runs(), orders(shop), send_signal(first, "paid")) == (3 if database == "sqlite" else 5, 1, False)


def test_at_once_does_not_wait_for_ever_for_its_own_caller(postgres, monkeypatch):
    monkeypatch.setattr(belonging, "LOCK_SECONDS", 0.01)
    work = job("work")(lambda: None)
    with transaction():
        work.using(unique="key").dispatch()
        with pytest.raises(Refused, match="caller's own open transaction"):
            work.using(unique="key", at_once=True).dispatch()
    assert count_runs() == 1


def test_writes_that_a_dispatch_cannot_join_are_no_reason_to_go_ahead(shop):
    work = job("work")(lambda: None)
    with shop.app.app_context():
        with shop.db.engine.begin() as connection:
            connection.execute(insert(shop.Order))
            with pytest.raises(Refused, match="write through a Session"):
                work.dispatch()
        shop.session.execute(insert(shop.Audit))
        with pytest.raises(BadInput, match=r"another bind.*at_once=True"):
            work.dispatch()
        with Session(shop.db.engine) as other:
            other.add(shop.Order())
            with pytest.raises(Refused, match="several sessions"):
                work.dispatch()
    assert count_runs() == 0


def test_dashboard_does_not_join_what_the_apps_hooks_have_changed(make_shop):
    shop = make_shop(may_operate=lambda: shop.db.session.add(shop.Order()) or True)
    client, run_id = shop.app.test_client(), job("work")(lambda: None).dispatch()
    csrf = re.search(r'name="csrf" value="(.+?)"', client.get(f"/ops/runs/{run_id}").text)[1]
    client.post(f"/ops/runs/{run_id}/signal", data={"csrf": csrf, "name": "paid", "value": ""})
    assert not send_signal(run_id, "paid")


def test_job_that_leaves_changes_fails_and_one_that_leaves_none_is_done(shop):
    ways = ways_to_write(shop) | {"other bind": lambda: shop.session.execute(insert(shop.Audit))}
    ways |= {
        "exit": lambda: (ways["new"](), sys.exit()),
        "wait": lambda: (ways["new"](), current_run().sleep("nap", 9)),
    }
    harmless = ways_not_to_write(shop)
    ways["skip"] = lambda: (ways["new"](), skip())
    ways["caught"] = lambda: (ways["flushed"](), harmless["failed"]())

    @job("plain")
    def plain(way: str) -> None:
        (ways | harmless)[way]()

    @job("coroutine")
    async def coroutine() -> None:
        ways["flushed"]()

    lossy = {way: plain.dispatch(way) for way in ways} | {"async": coroutine.dispatch()}
    fine = {way: plain.dispatch(way) for way in harmless}
    work_off()
    for way, run_id in lossy.items():
        assert (run(run_id).state, len(attempts(run_id))) == ("failed", 1), way
        assert "changes that were not committed" in run(run_id).reason
    assert {way: run(run_id).state for way, run_id in fine.items()} == dict.fromkeys(fine, "done")


def test_app_may_commit_as_its_context_ends(make_shop):
    shop = make_shop()
    shop.app.teardown_appcontext(lambda _: shop.db.session.commit())
    run_id = job("work")(lambda: shop.db.session.add(shop.Order())).dispatch()
    work_off()
    with shop.app.app_context():
        assert (run(run_id).state, shop.db.session.query(shop.Order).count()) == ("done", 1)


def test_bare_completing_commits_the_apps_session_exactly_once(shop):
    @job("work", backoff=0)
    async def work() -> None:
        with current_run().completing() as db:
            shop.session.add(shop.Order())
            db.execute(insert(shop.Order))
            assert current_run().attempt == 2

    run_id = work.dispatch()
    work_off()
    assert (run(run_id).state, orders(shop)) == ("done", 3)


def test_commit_inside_completing_or_a_commit_step_fails_the_run_whatever_it_catches(shop):
    went_on = []

    def write(db, caught=()):
        db.add(shop.Order())
        with suppress(caught), db.begin_nested():
            db.commit()

    def complete(caught=()):
        with current_run().completing():
            write(shop.session, caught)

    ways = {
        "completing": complete,
        "caught inside": lambda: complete(BaseException),
        "step": lambda: current_run().commit("write", write),
        "caught in a step": lambda: current_run().commit("write", lambda db: write(db, BaseException)),
    }

    @job("plain")
    def plain(way: str) -> None:
        with suppress(Exception):
            ways[way]()
        went_on.append(way)

    @job("coroutine")
    async def coroutine() -> None:
        await asyncio.gather(current_run().commit("write", write), return_exceptions=True)

    @job("catches-all")
    def catches_all() -> None:
        with suppress(BaseException):
            complete()
        with suppress(BaseException), current_run().completing():
            pass

    ids = [*map(plain.dispatch, ways), coroutine.dispatch(), catches_all.dispatch()]
    work_off()
    assert [(run(each).state, len(attempts(each))) for each in ids] == [("failed", 1)] * 6
    assert all("commit() was called inside" in run(each).reason for each in ids)
    assert (orders(shop), went_on) == (1, [])


def test_savepoint_inside_completing_is_no_commit(shop):
    @job("work")
    def work():
        with current_run().completing() as db, db.begin_nested(), transaction():
            db.add(shop.Order())

    run_id = work.dispatch()
    work_off()
    assert (run(run_id).state, orders(shop)) == ("done", 2)


def test_sessions_of_a_plain_engine_are_found_too(shop):
    theirs, app, kept = create_engine(engine().url), Flask("plain"), []
    app.config["TASKFLOW_KEY"] = generate_key()
    TaskFlow(app, theirs)
    follow = job("follow")(lambda: None)

    @job("work")
    def work(way: str) -> None:
        kept.append(db := Session(theirs))
        if way != "begun inside":
            db.add(shop.Order())
        if way != "forgotten":
            with current_run().completing():
                db.add(shop.Order())

    async def beside_a_task_that_writes():
        async def write():
            db.add(shop.Order())

        with Session(theirs) as db:
            await asyncio.create_task(write())
            follow.dispatch()

    with app.app_context():
        with Session(theirs) as db:
            db.add(shop.Order())
            follow.dispatch()
        assert count_runs() == 0
        asyncio.run(beside_a_task_that_writes())
        for way in ("forgotten", "completing", "begun inside"):
            work.dispatch(way)
    work_off()
    assert ([each.state for each in all_runs()], orders(shop)) == (["done", "failed", "done", "failed"], 3)
    assert not kept[0].new
    theirs.dispose()
