from sqlalchemy import text, update

from taskflow import Postpone, current_run, job
from taskflow.hosting import settings
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import one_attempt, run


def test_row_that_was_loaded_before_a_commit_step_shows_its_write(make_shop, as_outside_pytest):
    shop = make_shop()
    session = shop.db.session

    @job("flow")
    def flow():
        order = session.get_one(shop.Order, 1)
        add = update(shop.Order).values(shipped=shop.Order.shipped + 100)
        current_run().commit("add", lambda db: db.execute(add).rowcount)
        order.shipped += 1
        session.commit()

    with shop.app.app_context():
        session.add(shop.Order())
        session.commit()
        run_in_caller(flow.dispatch())
        assert session.get_one(shop.Order, 1).shipped == 101


def test_step_that_is_postponed_before_its_commit_does_not_fail_the_run(make_shop, as_outside_pytest):
    shop = make_shop()

    def add():
        shop.db.session.add(shop.Order())
        raise Postpone("429", seconds=60)

    run_in_caller(run_id := job("flow")(lambda: current_run().step("add", add)).dispatch())
    assert (run(run_id).state, run(run_id).failures) == ("queued", 0)


def test_step_is_recorded_although_the_apps_connection_was_cut_meanwhile(postgres, make_shop, as_outside_pytest):
    shop, called = make_shop(settings().database_url), []

    def charge(backend):
        called.append("charge")
        postgres.sql(f"SELECT pg_terminate_backend({backend}, 5000)")

    @job("flow", tries=1)
    def flow():
        current_run().step("charge", lambda: charge(shop.db.session.scalar(text("SELECT pg_backend_pid()"))))

    run_id = flow.dispatch()
    for _ in range(2):
        one_attempt(run_id)
    assert (run(run_id).state, called) == ("done", ["charge"])
