"""Many outcomes in one call."""

from taskflow.database import transaction
from taskflow.database.schema import db_now
from taskflow.ledger.claims import Ending, Outcome, Report
from taskflow.ledger.outcomes import Ended, end_attempts
from taskflow.ledger.tables import runs
from tests.support.jobs import poison, quick
from tests.support.ledger import all_runs, attempts, claim, count_runs, end, output, run


def test_each_of_many_outcomes_is_its_own_and_is_fenced(database):
    ids = [*quick.using().dispatch_many([{}] * 4), poison.dispatch()]
    retried, postponed, stale, done, hooked = map(claim, ids)
    end(stale, Ending.HANDED_BACK, "Taken away")
    successor = claim(stale.run_id)
    endings = [
        Ended(retried, Outcome(Ending.FAILED, "KeyError", report=Report("printed"))),
        Ended(postponed, Outcome(Ending.HANDED_BACK, "Postponed", delay=600)),
        Ended(stale, Outcome(Ending.PERMANENT, "Too late")),
        Ended(done, Outcome(Ending.DONE)),
        Ended(hooked, Outcome(Ending.PERMANENT, "Broken")),
    ]
    with transaction() as db:
        assert end_attempts(db, endings) == ["queued", "queued", None, "done", "failed"]
    assert [run(each).failures for each in ids] == [1, 0, 0, 0, 1]
    assert (output(ids[0]), attempts(ids[0])[0].reason, len(all_runs(hook_of=ids[4]))) == ("printed", "KeyError", 1)
    assert [count_runs(runs.c.run_at > db_now(seconds)) for seconds in (0.5, 500)] == [2, 1]
    assert end(successor) == "done"
