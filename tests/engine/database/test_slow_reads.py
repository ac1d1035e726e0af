"""A read that waits in one thread holds up no other thread's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskflow.admission import policy
from taskflow.jobs.workflow.journal import Journal
from taskflow.jobs.workflow.replay import Replay


@pytest.mark.parametrize(
    ("owner", "read", "ask"),
    [
        (policy, "standings", lambda: policy.Situation(None, []).standings),
        (Journal, "read_all", lambda: Replay(None).records),
    ],
    ids=["a limit's terms", "a workflow's steps"],
)
def test_two_reads_are_under_way_at_once(monkeypatch, owner, read, ask):
    both = threading.Barrier(2, timeout=10)
    monkeypatch.setattr(owner, read, lambda *_: (both.wait(), {})[1])
    with ThreadPoolExecutor(2) as threads:
        asked = [threads.submit(ask) for _ in range(2)]
    assert [each.exception() for each in asked] == [None, None]
