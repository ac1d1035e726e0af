import select

from taskflow import job
from tests.support.ledger import count_runs


def test_dispatching_needs_no_poll_which_eventlet_removes(database, monkeypatch):
    work = job("work")(lambda: None)
    monkeypatch.delattr(select, "poll")
    for _ in range(3):
        work.dispatch()
    assert count_runs() == 3
