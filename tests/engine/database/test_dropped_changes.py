"""Changes that a job closes away, and dispatches from the corners of a transaction."""

from contextlib import suppress

import pytest
from sqlalchemy import event, insert, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow import current_run, job
from taskflow.base.errors import Refused
from taskflow.database import engine
from taskflow.testing import Ledger
from tests.support.ledger import count_runs, run, work_off

pytestmark = pytest.mark.usefixtures("as_outside_pytest")


@pytest.fixture
def shop(make_shop, database):
    made = make_shop(engine().url.render_as_string(hide_password=False))
    made.session = made.db.session
    with made.app.app_context():
        made.session.add(made.Order())
        made.session.commit()
    return made


def ending_of(function):
    run_id = job(function.__name__)(function).dispatch()
    work_off()
    return run(run_id)


def test_job_that_closes_its_changes_away_fails(shop):
    session, Order = shop.session, shop.Order

    def in_a_context_of_its_own():
        with shop.app.app_context():
            session.add(Order())

    def in_a_session_of_its_own():
        with Session(shop.db.engine) as own:
            own.get_one(Order, 1).shipped = 1

    def on_a_connection():
        with shop.db.engine.connect() as connection:
            connection.execute(insert(Order))

    def before_it_removes_the_session():
        session.delete(session.get_one(Order, 1))
        session.remove()

    def through_the_driver():
        session.connection().connection.cursor().execute('UPDATE "order" SET shipped = 1')

    def in_a_session_on_an_idle_connection():
        with shop.db.engine.connect() as connection, Session(connection) as own:
            own.execute(insert(Order))

    def before_another_change_to_that_row():
        in_a_session_of_its_own()
        session.get_one(Order, 1).shipped = 2
        session.commit()

    def in_a_step():
        current_run().step("write", in_a_context_of_its_own)

    def in_completing():
        with current_run().completing():
            in_a_context_of_its_own()

    closing = (in_a_context_of_its_own, in_a_session_of_its_own, on_a_connection, before_it_removes_the_session)
    closing += (in_a_session_on_an_idle_connection, before_another_change_to_that_row)
    for way in (*closing, through_the_driver, in_a_step, in_completing):
        ended = ending_of(way)
        assert (ended.state, ended.attempt) == ("failed", 1), way.__name__
        assert "changes that were not committed" in ended.reason


def test_job_that_closes_a_session_and_loses_nothing_is_done(shop):
    session, Order = shop.session, shop.Order

    def rolled_back():
        with Session(shop.db.engine) as own:
            own.execute(insert(Order))
            own.rollback()

    def raised():
        with suppress(KeyError), shop.app.app_context():
            session.add(Order())
            raise KeyError

    def committed():
        with shop.app.app_context():
            session.add(Order())
            session.commit()

    def saved_later():
        session.add(order := Order())
        session.remove()
        session.add(order)
        session.commit()

    def committed_by_its_connection():
        with shop.db.engine.begin() as connection, Session(connection) as own:
            own.execute(insert(Order))

    def committed_by_one_of_its_binds():
        with shop.db.engine.begin() as connection, Session(binds={Order: connection}) as own:
            own.execute(insert(Order))

    def merged_later():
        with Session(shop.db.engine) as own:
            (changed := own.get_one(Order, 1)).shipped = 1
            own.add(new := Order(id=99))
        session.merge(changed)
        session.merge(new)
        session.commit()

    def committed_in_plain_sql():
        with shop.db.engine.connect() as connection:
            connection.execute(insert(Order))
            connection.execute(text("COMMIT"))
            connection.execute(text('DELETE FROM "order" WHERE id = 0'))

    saving = (committed, saved_later, committed_by_its_connection, committed_by_one_of_its_binds)
    for way in (rolled_back, raised, *saving, committed_in_plain_sql, merged_later):
        assert ending_of(way).state == "done", way.__name__
    with shop.app.app_context():
        assert session.query(Order).count() == 7


def test_listener_of_one_session_may_dispatch(shop):
    work = job("work")(lambda: None)
    for moment in ("after_flush", "before_commit"):
        with shop.app.app_context():
            event.listen(shop.session(), moment, lambda *_: work.dispatch(), once=True)
            shop.session.add(shop.Order())
            shop.session.commit()
    assert count_runs() == 2


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_dispatch_after_a_failed_statement_says_to_roll_back(shop):
    work = job("work")(lambda: None)
    with shop.app.app_context():
        shop.session.execute(insert(shop.Order))
        with suppress(DBAPIError):
            shop.session.execute(insert(shop.Order).values(id=1))
        with pytest.raises(Refused, match="Roll it back first"):
            work.dispatch()
        work.using(at_once=True).dispatch()
    assert count_runs() == 1


def test_ledger_does_not_pass_over_a_run_that_the_test_has_yet_to_commit(no_entries, shop, database):
    work, ledger = job("work")(lambda: None), Ledger()
    with shop.app.app_context():
        shop.session.execute(insert(shop.Order))
        if database == "sqlite":
            with pytest.raises(Refused, match="write lock"):
                ledger.work()
        work.dispatch()
        for execute in (ledger.work, ledger.advance):
            with pytest.raises(Refused, match="Commit the session first"):
                execute()
        shop.session.commit()
        assert len(ledger.work()) == 1


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_temporary_table_is_no_change_to_lose(shop):
    follow = job("follow")(lambda: None)

    def report():
        shop.session.execute(text("CREATE TEMP TABLE totals (id serial PRIMARY KEY, note text)"))
        shop.session.execute(text("INSERT INTO totals (note) VALUES ('a')"))
        shop.session.execute(text("SELECT * INTO TEMPORARY copied FROM totals; DROP TABLE copied"))
        follow.dispatch()

    def report_that_writes():
        report()
        shop.session.execute(insert(shop.Order))

    assert (ending_of(report).state, count_runs()) == ("done", 2)
    assert ending_of(report_that_writes).state == "failed"


def test_temporary_table_of_an_earlier_transaction_is_no_change_either(shop):
    follow = job("follow")(lambda: None)

    def report(then="SELECT 1"):
        with shop.db.engine.connect() as connection:
            connection.execute(text("CREATE TEMP TABLE IF NOT EXISTS Totals (amount integer)"))
            connection.commit()
            connection.execute(text("INSERT INTO totals VALUES (1), (2)"))
            follow.dispatch()
            connection.execute(text(then))

    def report_that_writes():
        report('INSERT INTO "order" (shipped) SELECT amount FROM totals')

    assert (ending_of(report).state, count_runs()) == ("done", 2)
    assert "not committed" in ending_of(report_that_writes).reason


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_lock_on_a_table_is_no_change(shop):
    @job("locking")
    def locking(then):
        shop.session.execute(text('LOCK TABLE "order"'))
        shop.session.execute(text(then))

    hidden = 'WITH gone AS (DELETE FROM "order" RETURNING id) SELECT * FROM gone'
    ids = [locking.dispatch(then) for then in ('SELECT * FROM "order" FOR UPDATE', 'TRUNCATE "order"', hidden)]
    work_off()
    assert [run(each).state for each in ids] == ["done", "failed", "failed"]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_apps_session_does_not_wait_for_the_lock_of_the_step_around_it(shop):
    def write(_db):
        shop.session.add(shop.Order())
        shop.session.commit()

    def flow():
        current_run().commit("write", write)

    assert "Write through the `db` that it gives" in ending_of(flow).reason
