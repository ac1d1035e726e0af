"""A rolling deploy: a run waits for a worker whose code takes its arguments."""

from types import SimpleNamespace

import pytest

from taskflow import job, send_signal
from taskflow.admission.concurrency import MAX_MISFITS
from taskflow.admission.reconcile import hold_stranded
from taskflow.database import reading, transaction
from taskflow.jobs.arguments import BadArguments, Misfit
from taskflow.ledger.bookmarks import move_bookmarks
from taskflow.ledger.tables import runs
from taskflow.monitoring import stalls
from taskflow.monitoring.worker_findings import worker_findings
from taskflow.operations import control
from taskflow.schedule import schedule
from taskflow.schedule.operations import trigger
from taskflow.testing.ledger import _next_due
from taskflow.worker.scope import Scope
from taskflow.worker.until_empty import _anything_left
from tests.support.ledger import all_runs, attempts, count_runs, run, work_off
from tests.support.releases import COLOR, DATACLASS, MODEL, NOTE, OTHER, OUTER, RENAMING, TYPED_DICT, Release
from tests.support.site import configure


def findings():
    with reading() as db:
        return {each.key: each for each in worker_findings(db)}


def carried(value, new, old):
    """What arrives with the old code. Each is an annotation, and the types that it needs."""
    writer = Release(f"it: {new[0]}", new[1])
    stored = writer.ship.signature.dump({"it": eval(value, vars(writer.code))})
    assert writer.ship.signature.load(stored)
    return Release(f"it: {old[0]}", old[1]).ship.signature.load(stored)["it"]


@pytest.mark.parametrize(
    ("value", "new", "old", "named"),
    [
        ("Item(id=1, note='x')", ("Item", MODEL + NOTE), ("Item", MODEL), "it.note"),
        ("Item(id=1, note='')", ("Item", MODEL + NOTE), ("Item", MODEL), "it.note"),
        ("Item(id=1)", ("Item", MODEL + "    key: SecretStr = SecretStr('')"), ("Item", MODEL), "it.key"),
        ("Item(1, 'x')", ("Item", DATACLASS + NOTE), ("Item", DATACLASS), "it.note"),
        ("{'id': 1, 'note': 'x'}", ("Item", TYPED_DICT + "    note: NotRequired[str]"), ("Item", TYPED_DICT), "note"),
        ("[Item(id=1), Item(id=2, note='x')]", ("list[Item]", MODEL + NOTE), ("list[Item]", MODEL), "note"),
        ("Box(items={'a': [Item(1, 'x')]})", ("Box", DATACLASS + NOTE + OUTER), ("Box", DATACLASS + OUTER), "note"),
        ("Item(id=1)", ("Other | Item", MODEL + NOTE + OTHER), ("Other | Item", MODEL + OTHER), "note"),
        ("Other(id=1)", ("Item | Other", MODEL + OTHER), ("Item", MODEL), "holds a Other"),
        ("Color.BLUE", ("Color", COLOR + "    BLUE = 2"), ("Color", COLOR), "should be 1"),
        ("'air'", ("Literal['sea', 'air']", ""), ("Literal['sea']", ""), "'sea'"),
        ("None", ("int | None", ""), ("int", ""), "integer"),
        ("Item(id=1)", ("Item", MODEL), ("Item", MODEL + "    note: str"), "it.note"),
    ],
)
def test_what_other_code_would_drop_or_misread_does_not_fit(value, new, old, named):
    with pytest.raises(Misfit, match=named):
        carried(value, new, old)


@pytest.mark.parametrize(
    ("value", "new", "old", "arrives"),
    [
        ("Item(id=1)", MODEL + NOTE, MODEL, {"id": 1}),
        ("Item(id=1)", MODEL + "    code: int | str = 0", MODEL, {"id": 1}),
        ("Item(1)", DATACLASS + "    tags: list[str] = field(default_factory=list)", DATACLASS, {"id": 1}),
        ("Item(id=1)", MODEL, MODEL + NOTE, {"id": 1, "note": ""}),
        ("Item(id=1, note='x')", MODEL + NOTE, MODEL + "    model_config = ConfigDict(extra='allow')", {"id": 1}),
        ("Item(id=1, note='x')", MODEL + NOTE, MODEL + "    text: str = Field(alias='note')", {"id": 1, "text": "x"}),
        ("Item(id=1, note='x')", MODEL + NOTE, MODEL + RENAMING, {"id": 1}),
    ],
)
def test_what_loses_nothing_or_is_dropped_on_purpose_fits(value, new, old, arrives):
    assert vars(carried(value, ("Item", new), ("Item", old))) == arrives


def test_computed_field_that_the_first_release_stored_is_no_loss():
    computed = "    @computed_field\n    def twice(self) -> int: return 2 * self.id"
    assert Release("it: Item", MODEL + computed).ship.signature.load('{"it":{"id":1,"twice":2}}')["it"].id == 1


@pytest.mark.parametrize("annotation", ["FutureDatetime", "FilePath", "Annotated[str, AfterValidator(int)]"])
def test_value_that_has_gone_bad_since_fails_as_other_code_would_not_help(annotation):
    signature = Release(f"it: {annotation}", "from pydantic import *; from typing import *").ship.signature
    with pytest.raises(BadArguments) as raised:
        signature.load('{"it":"2001-01-01T00:00:00Z"}')
    assert not isinstance(raised.value, Misfit)


def test_shape_is_alike_for_the_same_code_and_differs_with_what_it_accepts():
    codes = [MODEL, MODEL, MODEL + NOTE, MODEL + RENAMING, MODEL + RENAMING.replace("note", "text")]
    shapes = [Release("it: Item", each).ship.signature.shape for each in codes]
    shapes.append(Release("it: Item = None", MODEL).ship.signature.shape)
    assert shapes[0] == shapes[1]
    assert len(set(shapes)) == 5


def test_run_waits_at_no_cost_and_says_so_until_a_worker_fits(database, parts, taskflow, monkeypatch):
    new, old = Release("order: int, gift: bool = False"), Release("order: int").start(parts)
    waits, fits = new.ship.dispatch(1, gift=True), new.ship.dispatch(2)
    assert old.work() == [waits, fits]
    assert (run(waits).state, run(waits).attempt, run(waits).failures, attempts(waits)) == ("queued", 0, 0, [])
    assert run(waits).reason.startswith("Waits for a worker with other code.")
    assert "takes no argument named gift" in taskflow("runs:show", waits)
    assert _next_due() is None

    monkeypatch.setattr(stalls, "stall_seconds", lambda: -1)
    assert new.ship, "whoever looks may have code that fits"
    [(key, finding)] = findings().items()
    assert (key, finding.subjects, f"runs:show {waits}" in finding.remedy) == ("misfits", ["ship"], True)

    new.start(parts)
    assert "misfits" not in findings()
    assert new.work() == [waits]
    assert (run(waits).state, run(waits).attempt, new.code.called) == ("done", 1, [{"order": 1, "gift": True}])


def test_backlog_that_does_not_fit_is_passed_by_without_claiming_each(parts):
    new, old = Release("order: int, gift: bool = False"), Release("order: int").start(parts)
    new.ship.using().dispatch_many({"order": each, "gift": True} for each in range(600))
    fits = new.ship.dispatch(600)
    assert len(claimed := old.work()) < 6
    assert (claimed[-1], count_runs(runs.c.state == "queued", runs.c.attempt == 0)) == (fits, 600)
    assert count_runs(runs.c.awaits_limit) == 600, "no claim steps over them"
    new.start(parts).worker.sweep()
    assert count_runs(runs.c.awaits_limit) == 600 - MAX_MISFITS


def test_limit_that_only_the_fitting_code_has_holds_for_it(parts):
    Release("order: int, gift: bool").ship.using().dispatch_many([{"order": 1, "gift": True}] * 2)
    Release("order: int").start(parts).work()
    new = Release("order: int, gift: bool", options="rate='1/hour'").start(parts)
    assert len(new.work()) == 1


@pytest.mark.parametrize("limit", ["concurrency=1", "rate='1/hour'"])
def test_it_uses_nothing_of_its_jobs_limit(parts, limit):
    new = Release("order: int, gift: bool = False", options=limit)
    old = Release("order: int", options=limit).start(parts)
    waits, fits = new.ship.dispatch(1, gift=True), new.ship.dispatch(2)
    assert old.work() == [waits, fits]


def test_place_that_a_fitting_worker_gave_it_is_taken_back_when_that_one_goes(parts):
    new = Release("order: int, gift: bool = False", options="concurrency=1")
    old = Release("order: int", options="concurrency=1").start(parts)
    waits = new.ship.dispatch(1, gift=True)
    old.work()
    new.start(parts).worker.sweep()
    new.worker.lease.release()
    fits = new.ship.dispatch(2)
    move_bookmarks()
    hold_stranded()
    assert (old.work(), run(waits).state) == ([fits], "queued")


def test_debounced_run_is_judged_by_its_newest_arguments(parts):
    new, old = Release("order: int, gift: bool = False"), Release("order: int").start(parts)
    run_id = new.ship.using(debounce="it").dispatch(1, gift=True)
    old.work()
    assert new.ship.using(debounce="it").dispatch(2) == run_id
    assert "fit" not in run(run_id).reason
    assert (old.work(), old.code.called) == ([run_id], [{"order": 2}])


def test_sync_driver_leaves_it_queued_and_an_operator_can_cancel_it():
    run_id = Release("order: int, gift: bool = False").ship.using(debounce="it").dispatch(1, gift=True)
    Release("order: int")
    configure(QUEUE_CONNECTION="sync")
    work_off()
    assert (run(run_id).state, run(run_id).attempt) == ("queued", 0)
    with transaction() as db:
        control.cancel(db, run_id)
    assert "fit" not in run(run_id).reason


def test_hook_and_slot_wait_as_any_run_does(parts, no_entries):
    new = Release("order: int, gift: bool = False")
    schedule.job(job("first")(lambda: None)).daily().then(new.ship, order=1, gift=True)
    schedule.job(new.ship, order=2, gift=True).daily()
    trigger("first"), trigger("ship")
    Release("order: int").start(parts).work()
    assert [(each.state, each.failures) for each in all_runs(job="ship")] == [("queued", 0)] * 2
    new.start(parts).work()
    assert sorted(each["order"] for each in new.code.called) == [1, 2]


def test_worker_that_stops_when_empty_waits_for_it_only_if_it_may_fit(parts):
    new, old = Release("order: int, gift: bool = False"), Release("order: int").start(parts)
    new.ship.dispatch(1, gift=True)
    old.work()
    process = SimpleNamespace(scope=Scope(1, ()), lease=SimpleNamespace(details={"launcher": "its own"}))
    assert [each.ship and _anything_left(process) for each in (old, new)] == [False, True]


def test_workflow_under_way_goes_to_a_worker_that_may_fit_and_is_held_without_one(parts):
    body = "run = current_run(); run.step('a', int); run.wait_for('one'); run.wait_for('two')"
    old, new = Release("order: int", body=body).start(parts), Release("order: int, gift: bool = False", body=body)
    run_id = new.start(parts).ship.dispatch(1, gift=True)
    new.work()
    send_signal(run_id, "one")
    assert (old.work(), run(run_id).state, new.work()) == ([run_id], "queued", [run_id])

    new.worker.lease.release()
    older = Release("order: float", body=body).start(parts)
    send_signal(run_id, "two")
    older.work()
    assert (run(run_id).cause, run(run_id).failures) == ("held", 0)
    assert run(run_id).reason.startswith("Its arguments cannot be read")
    new.start(parts).work()
    assert run(run_id).state == "done"


def test_run_is_taken_by_code_that_fits_it_although_its_shape_is_the_same(parts):
    retiring = MODEL + RENAMING.replace("'note'", "RETIRED")
    run_id = (new := Release("it: Item", MODEL + NOTE)).ship.dispatch(new.code.Item(id=1, note="x"))
    old, mended = (Release("it: Item", f"RETIRED = {name!r}\n{retiring}") for name in ("fax", "note"))
    assert old.ship.signature.shape == mended.ship.signature.shape
    assert (old.start(parts).work(), old.start(parts).work()) == ([run_id], [])
    assert (mended.start(parts).work(), run(run_id).state) == ([run_id], "done")


@pytest.mark.parametrize(("asks_for", "gets"), [("order", [{"order": 1}]), ("it", []), ("**all", [])])
def test_cancel_hook_is_called_if_what_it_asks_for_fits(asks_for, gets, taskflow):
    new = Release("order: int, it: Item, gift: bool", MODEL + NOTE)
    run_id, called = new.ship.dispatch(1, new.code.Item(id=1, note="x"), True), []
    hook = eval(f"lambda db, {asks_for}: called.append(dict(order=order))", {"called": called})
    Release("order: int, it: Item", MODEL).ship.on_cancel(hook)
    said = taskflow("queue:cancel", run_id)
    assert (called, "was not called" in said, run(run_id).state) == (gets, not gets, "cancelled")
