"""Steps that end at the same moment share a statement, and none is the worse for it."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from taskflow.base.errors import Interrupted
from taskflow.database import autocommit, engine, group_commit, reading
from taskflow.database.group_commit import GroupCommit
from taskflow.ledger import steps
from tests.support.jobs import quick
from tests.support.ledger import change, claim
from tests.support.waiting import wait_for


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def expecting(monkeypatch):
    """Has so many threads wait for each other, however slow the machine."""

    def expecting(together, count):
        for limit in ("QUIET_SECONDS", "PATIENCE_SECONDS", "DEADLINE_SECONDS"):
            monkeypatch.setattr(group_commit, limit, 60)
        monkeypatch.setattr(autocommit, "DEADLINE_SECONDS", 60)
        together._expected = count
        return together

    return expecting


@pytest.fixture
def at_once(threads, expecting):
    """Each call comes once the one before it is waiting, so the last writes for all."""

    def at_once(together, function, arguments):
        expecting(together, len(arguments))
        calls = []
        for each in arguments:
            wait_for(lambda: len(together._waiting) == len(calls))
            calls.append(threads.submit(function, *each))
        return calls

    return at_once


@pytest.fixture
def record_at_once(postgres, at_once, monkeypatch):
    monkeypatch.setattr(steps, "_group_commit", GroupCommit(steps._record_unless_locked))

    def record(claimed, name):
        return steps.record_call(None, claimed, 0, name=name, kind="step", after=0, value=f"by {claimed.token}")

    def record_at_once(claims, names=None):
        return at_once(steps._group_commit, record, list(zip(claims, names or ["a"] * len(claims), strict=True)))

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
        assert [each.result(30).run_id for each in others] == [each.run_id for each in claims[1:]]
        assert not locked.done()
    assert locked.result(30).run_id == claims[0].run_id


@pytest.mark.parametrize("order", [1, -1])
def test_replaced_attempt_does_not_take_its_successors_row_for_its_own(record_at_once, order):
    [old] = claimed_runs(1)
    change(old.run_id, token=2)
    replaced, owner = record_at_once([old, old._replace(token=2)][::order])[::order]
    assert (type(replaced.exception(30)), owner.result(30).value) == (Interrupted, "by 2")
    assert stored("SELECT value FROM taskflow_steps") == ["by 2"]


@pytest.mark.parametrize(("fault", "raised"), [(Interrupted, 1), (OperationalError("", {}, None), 1), (ValueError, 0)])
def test_fault_of_the_thread_that_writes_leaves_the_others_to_write_by_themselves(at_once, fault, raised):
    def write_all(_items):
        raise fault

    together = GroupCommit(write_all)
    writes = at_once(together, together.write, [[1], [2], [3]])
    assert [each.result() for each in writes if not each.exception(30)] == [None] * (3 - raised)


def test_interruption_while_the_others_are_woken_leaves_none_waiting(at_once, monkeypatch):
    faults = [Interrupted]

    class Unlucky(SimpleQueue):
        def put(self, item):
            super().put(item)
            if faults:
                raise faults.pop()

    monkeypatch.setattr(group_commit, "SimpleQueue", Unlucky)
    together = GroupCommit(lambda items: items)
    *others, writer = at_once(together, together.write, [[1], [2], [3]])
    assert ([each.result(30) for each in others], type(writer.exception(30))) == ([1, 2], Interrupted)


def test_thread_whose_write_an_interrupted_one_has_dropped_does_not_wait_for_it(threads, expecting):
    together = expecting(GroupCommit(lambda items: items), 0)
    together._waiting = deque(maxlen=0)
    assert threads.submit(together.write, 1).result(30) is None


def test_thread_stops_waiting_for_those_that_do_not_come_and_then_expects_none(threads, expecting):
    together = GroupCommit(lambda items: [len(items)] * len(items))
    together._expected = 8
    assert together.write("first") == 1
    expecting(together, together._expected)
    assert threads.submit(together.write, "second").result(30) == 1
