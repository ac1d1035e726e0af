"""Steps that end at the same moment share a statement, and none is the worse for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from taskflow.database import engine, reading
from taskflow.database.together import Together
from taskflow.errors import Interrupted
from taskflow.ledger import steps
from tests.support.jobs import quick
from tests.support.ledger import change, claim


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def expecting(monkeypatch):
    """Has so many threads wait for each other, however slow the machine."""

    def expecting(together, count):
        for limit in ("QUIET_SECONDS", "PATIENCE_SECONDS"):
            monkeypatch.setattr(f"taskflow.database.together.{limit}", 60)
        together._expected = count
        return together

    return expecting


@pytest.fixture
def record_at_once(postgres, threads, expecting):
    def record(claimed, name):
        return steps.record_call(None, claimed, 0, name=name, kind="step", after=0, value=f"by {claimed.attempt}")

    def record_at_once(claims, names=None):
        expecting(steps._together, len(claims))
        return [threads.submit(record, *each) for each in zip(claims, names or ["a"] * len(claims), strict=True)]

    return record_at_once


def claimed_runs(count):
    return [claim(each) for each in quick.using().dispatch_many([{}] * count)]


def stored(query):
    with reading() as db:
        return db.scalars(text(query)).all()


def test_each_gets_its_own_row_of_one_commit(record_at_once):
    claims, names = claimed_runs(3), ["a", 'é "\\ %s', "a"]
    rows = [each.result(30) for each in record_at_once(claims, names)]
    assert [(row.run_id, row.name) for row in rows] == list(zip([each.run_id for each in claims], names, strict=True))
    assert stored("SELECT count(DISTINCT xmin::text) FROM taskflow_steps") == [1]


def test_locked_run_holds_up_only_its_own_step(record_at_once):
    claims = claimed_runs(3)
    with engine().connect() as holder:
        holder.execute(text(f"SELECT 1 FROM taskflow_runs WHERE id = {claims[0].run_id} FOR UPDATE"))
        locked, *others = record_at_once(claims)
        assert [each.result(5).run_id for each in others] == [each.run_id for each in claims[1:]]
        assert not locked.done()
    assert locked.result(30).run_id == claims[0].run_id


@pytest.mark.parametrize("order", [1, -1])
def test_replaced_attempt_does_not_take_its_successors_row_for_its_own(record_at_once, order):
    [old] = claimed_runs(1)
    change(old.run_id, attempt=2)
    replaced, owner = record_at_once([old, old._replace(attempt=2)][::order])[::order]
    assert (type(replaced.exception(30)), owner.result(30).value) == (Interrupted, "by 2")
    assert stored("SELECT value FROM taskflow_steps") == ["by 2"]


@pytest.mark.parametrize(("fault", "raised"), [(Interrupted, 1), (ValueError, 0)])
def test_fault_of_the_thread_that_writes_leaves_the_others_to_write_by_themselves(threads, expecting, fault, raised):
    def write_all(_items):
        raise fault

    together = expecting(Together(write_all), 3)
    writes = [threads.submit(together.write, each) for each in range(3)]
    assert [each.result() for each in writes if not each.exception(5)] == [None] * (3 - raised)


def test_thread_stops_waiting_for_those_that_do_not_come_and_then_expects_none(threads, expecting):
    together = Together(lambda items: [len(items)] * len(items))
    together._expected = 8
    assert together.write("first") == 1
    expecting(together, together._expected)
    assert threads.submit(together.write, "second").result(5) == 1
