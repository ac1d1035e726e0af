import pytest
from sqlalchemy.exc import IntegrityError

from shared.migrations import migrate
from taskflow.database import reading
from taskflow.ledger.backlog import any_run, may_start
from taskflow.ledger.tables import runs
from tests.support.ledger import attempts, change
from tests.support.release import on_first_release
from workers.jobs.remind import remind


@pytest.mark.processes
def test_migration_frees_a_run_that_was_held_with_no_gate_and_keeps_the_rest(empty_database):
    on_first_release("""
        from shared.database import transaction
        from shared.queue import control, ledger
        from shared.schedule import operations
        from workers.jobs.remind import remind

        with transaction() as db:
            running = ledger.claim(db, operations.trigger("tasks:remind"), "a worker")
        operations.clear_cache()
        with transaction() as db:
            ledger.end_attempt(db, running._replace(backoff=[0]), ledger.Outcome(ledger.Ending.FAILED, "KeyError"))
            control.cancel(db, remind.dispatch())
            control.forget(db, 2)
    """)
    migrate()

    with reading() as db:
        assert any_run(db, runs.c.id == 1, may_start(["tasks:remind"]))
    assert ([each.reason for each in attempts(1)], remind.dispatch()) == (["KeyError"], 3)
    with pytest.raises(IntegrityError, match="runs_awaits_limit_check"):
        change(1, awaits_limit=True)
