from datetime import date

import pytest
from pydantic import BaseModel
from sqlalchemy import select

from taskflow import RunFailed, current_run, job, result_of
from taskflow.base.errors import NotFound
from taskflow.database import reading, transaction
from taskflow.ledger.tables import runs
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import claim, end, run


class Invoice(BaseModel):
    number: str
    due: date


def test_result_is_typed_by_the_annotation_and_encrypted(database, worker):
    @job("bill")
    def bill() -> list[Invoice]:
        return [Invoice(number="hunter2", due=date(2027, 1, 2))]

    run_id = bill.dispatch()
    worker.work()

    assert result_of(run_id) == bill()
    assert result_of(run_id, typed=False) == [{"number": "hunter2", "due": "2027-01-02"}]
    with reading() as db:
        assert "hunter2" not in str(db.execute(select(runs)).one())


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (int, "many", "does not fit its annotation"),
        (object, object(), "cannot be stored"),
        (OSError, OSError(), "JSON cannot carry"),
        (str, "x" * 1_000_001, "exceeds"),
        (str, "\ud800", "annotation|cannot be stored"),
    ],
    ids=lambda each: ascii(each)[:12],
)
def test_value_that_cannot_be_stored_neither_fails_nor_repeats_the_job(annotation, value, cause):
    def work():
        return value

    work.__annotations__ = {"return": annotation}
    run_in_caller(run_id := job("work")(work).dispatch())

    assert (run(run_id).state, run(run_id).attempt) == ("done", 1)
    with pytest.raises(RunFailed, match=cause) as raised:
        result_of(run_id)
    assert (raised.value.state, raised.value.cause) == ("done", "no result")


def test_result_of_says_why_there_is_none():
    work = job("work", tries=1)(lambda: 1 / 0)
    run_id = work.dispatch()
    with pytest.raises(TimeoutError, match=r"still queued.*no worker serves"):
        result_of(run_id, timeout=0.05)
    run_in_caller(run_id)
    with pytest.raises(RunFailed, match="ZeroDivisionError: division by zero"):
        result_of(run_id)
    with pytest.raises(NotFound):
        result_of(run_id + 1)
    with pytest.raises(RuntimeError, match="inside a transaction"), transaction():
        result_of(work.dispatch())


def test_result_may_follow_completing_and_is_never_mistaken_for_none(database):
    @job("work")
    def work() -> int:
        with current_run().completing():
            pass
        with pytest.raises(TimeoutError):
            result_of(current_run().id, timeout=0)
        return 7

    run_in_caller(run_id := work.dispatch())
    assert (result_of(run_id), run(run_id).cause) == (7, None)

    end(claim(lost := work.dispatch()), awaits_result=True)
    with pytest.raises(RunFailed, match="lost its worker before it returned"):
        result_of(lost)
