"""Many attempts that end at once, and claims that never start."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from sqlalchemy import Engine, event, func, make_url, select

from taskflow import job
from taskflow.database import reading, transaction
from taskflow.database.postgresql import postgresql_engine
from taskflow.database.schema import db_now
from taskflow.ledger.claims import Ending, FailedStep, Outcome, not_started
from taskflow.ledger.limit_tables import starts
from taskflow.ledger.outcomes import Ended, end_attempts
from taskflow.ledger.tables import runs
from taskflow.ledger.workflow_tables import steps
from taskflow.worker import completer
from tests.support.jobs import poison, quick
from tests.support.ledger import all_runs, attempts, change, claim, count_runs, end, run

BROKEN, LATE = Outcome(Ending.PERMANENT, "Broken"), not_started("it was late")


@contextmanager
def statements():
    seen = []

    def note(*call):
        seen.append(call[2])

    event.listen(Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        event.remove(Engine, "before_cursor_execute", note)


def taken(worker):
    """The attempts of a new round, by run id."""
    before = worker.monitor.attempts
    worker.take()
    return sorted(worker.monitor.attempts - before, key=lambda each: each.id)


def finish(worker, attempt, outcome):
    attempt.end(outcome)
    worker.pipeline._on_free(attempt)


def test_statements_do_not_grow_with_the_number_of_endings(database, parts):
    def cost(number):
        poison.using().dispatch_many([{}] * 3 * number)
        mine = taken(worker)
        for failed, unstarted, cancelled in zip(mine[::3], mine[1::3], mine[2::3], strict=True):
            finish(worker, failed, BROKEN)
            change(unstarted.id, queue="other")
            finish(worker, unstarted, LATE)
            end(cancelled.claim._replace(hooks=None), Ending.CANCELLED, "Stop", still_running=True)
            cancelled.output.write("last words")
            cancelled.may_return = True
            finish(worker, cancelled, Outcome(Ending.CANCELLED, "Stop"))
        with statements() as seen:
            worker.store()
        for hook in (hook for each in mine[::3] for hook in all_runs(hook_of=each.id)):
            change(hook.id, queue="other")
        return len(seen)

    worker = parts(threads=20, queues=[poison.queue_name])
    assert cost(2) >= cost(5)
    assert (count_runs(runs.c.state == "running"), count_runs(runs.c.hook_of.is_not(None))) == (0, 7)


def test_steps_that_time_out_together_are_kept_in_one_statement(database):
    claims = list(map(claim, quick.using().dispatch_many([{}] * 3)))
    step = FailedStep({"name": "slow", "kind": "step", "after": 0}, took=1, backoff=None)
    with statements() as seen, transaction() as db:
        end_attempts(db, [Ended(each, replace(BROKEN, failed_step=step)) for each in claims])
        assert db.scalar(select(func.count()).select_from(steps)) == 3
    assert sum("INTO taskflow_steps" in each for each in seen) == 1


def test_psycopg2_sends_many_rows_in_one_trip():
    assert postgresql_engine(make_url("postgresql+psycopg2://"), None).dialect.executemany_mode.name.endswith("BATCH")


def test_batch_takes_finished_work_first_and_the_rest_keep_their_places(parts, monkeypatch):
    monkeypatch.setattr(completer, "BATCH", 2)
    ids, worker = quick.using().dispatch_many([{}] * 10), parts(threads=5)
    for attempt, outcome in zip(taken(worker), [BROKEN] * 3 + [Outcome(Ending.DONE)] * 2, strict=True):
        finish(worker, attempt, outcome)
    assert list(worker.take()) == ids[5:7]
    assert [run(each).state for each in ids[:5]] == ["running"] * 3 + ["done"] * 2


def test_one_bad_row_does_not_have_its_whole_batch_stored_row_by_row(parts):
    quick.using().dispatch_many([{}] * 64)
    worker = parts(threads=64)
    for number, attempt in enumerate(taken(worker)):
        finish(worker, attempt, Outcome(Ending.DONE) if number else Outcome(Ending.SKIPPED))  # which needs a reason
    worker.store()
    with statements() as seen:
        worker.store()
    assert (count_runs(runs.c.state == "done"), count_runs(runs.c.state == "failed")) == (63, 1)
    assert len(seen) < 64


def test_claim_that_never_started_gives_back_its_own_start_and_waits_first_at_its_gate(database, parts):
    work, worker = job("work", rate="2/minute")(lambda: None), parts()
    ids = work.using().dispatch_many([{}] * 3)
    late, _ = taken(worker)
    finish(worker, late, LATE)
    worker.store()
    with reading() as db:
        assert db.scalars(select(starts.c.claim).where(starts.c.counts_until > db_now())).all() == [f"{ids[1]}/1"]
    assert count_runs(runs.c.awaits_limit) == 2
    assert list(worker.take()) == ids[:1]


@pytest.mark.parametrize("of_an_entry", [False, True])
def test_retry_that_never_started_uses_up_no_attempt(database, parts, of_an_entry):
    run_id, worker = quick.dispatch(), parts()
    end(claim(run_id), Ending.HANDED_BACK, "Postponed")
    before = run(run_id)
    [attempt] = taken(worker)
    attempt.claim = attempt.claim._replace(schedule="nightly" if of_an_entry else None)
    finish(worker, attempt, LATE)
    worker.store()
    after = run(run_id)
    assert (after.state, after.attempt, after.started_at, len(attempts(run_id))) == ("queued", 1, before.started_at, 1)


def test_unstarted_claim_whose_debounce_key_is_taken_keeps_its_attempt_alone(database, parts):
    ids, worker = quick.using().dispatch_many([{}] * 2), parts()
    for run_id in ids:
        change(run_id, debounce_key=str(run_id))
    mine = taken(worker)
    change(quick.dispatch(), debounce_key=str(ids[0]))
    for attempt in mine:
        finish(worker, attempt, LATE)
    worker.store()
    assert [(run(each).state, run(each).attempt) for each in ids] == [("queued", 1), ("queued", 0)]
