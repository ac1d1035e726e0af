from sqlalchemy import update

from taskflow import Postpone, current_run, job
from taskflow.execution.inline import run_in_caller
from tests.support.ledger import run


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
