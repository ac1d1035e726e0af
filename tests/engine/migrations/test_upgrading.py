"""The states that 0.2.0 kept in a run's `cause`."""

import pytest

from shared.migrations import migrate
from taskflow import RunFailed, result_of
from taskflow.worker.rescue import rescue
from tests.support import jobs  # noqa: F401
from tests.support.ledger import attempts, run, work_off
from tests.support.release import on_second_release

THEIR_RUNS = """
    import json
    from taskflow.database import transaction
    from taskflow.ledger.claiming import claiming_locked
    from taskflow.ledger.tables import Cause
    from tests.support.jobs import quick
    from tests.support.ledger import claim, end

    started, prefetched, completed = ids = [quick.dispatch() for _ in range(3)]
    with transaction() as db:
        db.connection().execute(claiming_locked("gone"), {"ids": [started, prefetched], "at_once": [started]})
    end(claim(completed), cause=Cause.RETURNING)
    print(json.dumps(ids))
"""


@pytest.mark.processes
def test_runs_of_a_worker_that_was_killed_before_the_upgrade_go_on(empty_database):
    started, prefetched, completed = on_second_release(THEIR_RUNS)
    migrate()
    rescue()
    work_off()

    assert [(run(each).state, run(each).failures) for each in (started, prefetched)] == [("done", 1), ("done", 0)]
    assert [(each.attempt, each.ending) for each in attempts(prefetched)] == [(1, "handed back"), (2, "done")]
    with pytest.raises(RunFailed, match="lost its worker before it returned"):
        result_of(completed)
