import click
import pytest
from sqlalchemy import Engine, event

from taskflow import current_run, job
from taskflow.history import RunFilter
from taskflow.ledger.claims import Ending
from taskflow.ledger.requests import hook
from taskflow.operations import bulk
from tests.support.ledger import admit, all_runs, change, claim, end, run
from tests.support.parts import Parts


@pytest.fixture
def mail():
    return job("mail", tags=["to"])(lambda to=1: None)


def states():
    return [each.state for each in all_runs()]


def test_it_shows_the_live_runs_that_match_and_asks_first(database, taskflow, mail):
    done, running, *_ = [mail.dispatch(to) for to in (1, 1, 1, 2)]
    end(claim(done))
    change(running, state="running", worker="lost")
    asked = taskflow("queue:cancel", "--job", "MAIL", "--tag", "to:1", answer="n", code=1)
    assert ("mail | running | 1" in asked, "Cancel 2 runs" in asked, "give --yes" in asked) == (True, True, True)
    assert states() == ["done", "running", "queued", "queued"]
    assert "Cancelled 1 run." in taskflow("queue:cancel", "--tag", "to:1", "--state", "Queued", answer="y")
    assert "No live run matches" in taskflow("queue:cancel", "--tag", "to:3")
    assert states() == ["done", "running", "cancelled", "queued"]
    assert run(3).reason == "Cancelled by an operator."


def test_only_the_counted_runs_that_still_match_are_cancelled(taskflow, mail, monkeypatch):
    first, _ = mail.dispatch(), mail.dispatch()
    monkeypatch.setattr(click, "confirm", lambda _: (claim(first), mail.dispatch()))
    assert "Cancelled 1 run.\n1 had changed already" in taskflow("queue:cancel", "--state", "queued")
    assert states() == ["running", "cancelled", "queued"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "Give the ids of runs, or filters"),
        (["1", "--job", "mail"], "but not both"),
        (["--state", "failed"], "A failed run has ended"),
        (["--job", " "], "--job needs a value"),
    ],
)
def test_mistakes_cancel_nothing(taskflow, mail, words, said):
    mail.dispatch()
    assert said in taskflow("queue:cancel", "--yes", *words, code=2)
    assert states() == ["queued"]


@pytest.mark.parametrize("policy", [{"order_key": "account"}, {"concurrency": 1}])
def test_no_run_gets_to_start_because_the_one_before_it_was_cancelled(database, monkeypatch, policy):
    monkeypatch.setattr(bulk, "BATCH", 1)
    apply = job("apply", **policy)(lambda account: None)
    ids = [apply.dispatch(1) for _ in range(4)]
    change(ids[1], awaits_limit=False, has_turn="order_key" in policy)  # the first has committed late
    assert [admit(apply) for _ in bulk.cancel_all(RunFilter(), ids)] == [[]] * 4
    assert states() == ["cancelled"] * 4


def test_parts_go_with_their_workflow_and_hooks_are_called(database, taskflow, mail):
    told = []
    flow = job("flow")(lambda: current_run().gather("all", [mail.part(), mail.part()]))
    (careful := job("careful")(lambda: None)).on_cancel(lambda db: told.append("cancelled"))
    flow.dispatch()
    (parts := Parts()).execute(*parts.take().values())
    parts.store()
    careful.dispatch()
    change(hooked := mail.dispatch(), hooks=[hook(mail.request({}), on=["cancelled"], queue=None)])
    assert "Cancelled 3 runs." in taskflow("queue:cancel", "--queue", "default", "--yes")
    assert [each.cause for each in all_runs(state="cancelled")] == [None, "parent", "parent", None, None]
    assert (told, [each.hook_of for each in all_runs(state="queued")]) == (["cancelled"], [hooked])


def test_hook_that_raises_stops_no_cancel_and_doubles_no_others_writes(database, taskflow, mail):
    careful = job("careful")(lambda number: None)
    careful.on_cancel(lambda db, number: mail.dispatch(1 // number))
    careful.using().dispatch_many({"number": each} for each in (1, 0, 1))
    said = taskflow("queue:cancel", "--job", "careful", "--yes")
    assert ("raised ZeroDivisionError for run 2" in said, states()) == (True, ["cancelled"] * 3 + ["queued"] * 2)


def test_statements_do_not_grow_with_the_runs(taskflow, mail):
    def statements_for(count):
        mail.using().dispatch_many([{}] * count)
        seen = []
        event.listen(Engine, "before_cursor_execute", note := lambda *_: seen.append(1))
        try:
            assert f"Cancelled {count} runs." in taskflow("queue:cancel", "--job", "mail", "--yes")
        finally:
            event.remove(Engine, "before_cursor_execute", note)
        return len(seen)

    assert statements_for(2) >= statements_for(200)


def test_forgetting_a_failed_part_that_its_workflow_needs_frees_its_order_key(database, taskflow):
    apply = job("apply", order_key="account")(lambda account: None)
    job("flow")(lambda: current_run().gather("all", [apply.part(1), apply.part(1)])).dispatch()
    (parts := Parts()).execute(*parts.take().values())
    parts.store()
    [first] = admit(apply)
    end(claim(first), Ending.PERMANENT, "Broken")
    assert admit(apply) == []
    taskflow("queue:forget", first)
    assert (admit(apply), run(first).state) == ([first + 1], "failed")
