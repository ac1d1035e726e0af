"""Short fair runs are claimed straight from their lines, and keep the promises of those that are admitted."""

from collections import Counter

import pytest

from taskflow import job
from taskflow.database import transaction
from taskflow.ledger import claiming
from taskflow.ledger.pauses import queue_pause, set_pause
from taskflow.ledger.tables import runs
from taskflow.worker import bypass, prefetch
from tests.support.bloat import copy_in, explained, other_session
from tests.support.jobs import quick
from tests.support.ledger import change, count_runs, run

PREFETCHED = 8


class Site:
    """One thread, which has ended enough runs of the job to prefetch them."""

    def __init__(self, parts, queues=(), **options):
        self.started = []
        self.job = job("build", fair_key="tenant", **options)(lambda tenant: self.started.append(tenant))
        self.worker = parts(threads=1, queues=queues, prefetch=PREFETCHED)

    def dispatch(self, using=None, **counts):
        given = [{"tenant": tenant} for tenant, count in counts.items() for _ in range(count)]
        return self.job.using(**using or {}).dispatch_many(given)

    def warm_up(self, **counts):
        self.dispatch(**counts)
        self.work(PREFETCHED, sweeping=True)
        self.work(4 * PREFETCHED)

    def work(self, starts, *, sweeping=False):
        """Without sweeps, nothing is admitted."""
        self.started.clear()
        for _ in range(3 * starts):
            self.worker.sweep() if sweeping else None
            self.worker.round()
            self.worker.execute(*self.worker.handed_over().values())
            if len(self.started) >= starts:
                break
        return "".join(self.started)


@pytest.fixture
def make(parts, monkeypatch):
    monkeypatch.setattr(claiming, "IDLE_SECONDS", 1000)
    monkeypatch.setattr(prefetch, "FAIR_SHORTER", 1)
    monkeypatch.setattr(bypass, "RECENT_SECONDS", 1000)
    return lambda **options: Site(parts, **options)


def test_keys_take_turns_with_no_admission_and_a_new_one_passes_what_is_prefetched(driver, make):
    (site := make()).warm_up(a=200)
    while not site.worker.prefetch.is_low():
        site.work(1)
    site.dispatch(b=1)
    assert site.work(2) == "ab"
    site.dispatch(**dict.fromkeys("bcdefghijklm", 5))
    site.work(2 * PREFETCHED)
    assert Counter(site.work(26)) == dict.fromkeys("abcdefghijklm", 2)


def test_job_with_a_limit_has_none(make):
    (site := make(concurrency=100)).warm_up(a=200)
    assert site.work(1) == ""


def test_other_jobs_and_a_higher_priority_are_not_kept_waiting(make):
    (site := make()).warm_up(a=200)
    plain = quick.dispatch()
    site.worker.sweep()
    site.work(2 * PREFETCHED)
    assert run(plain).state == "done"
    site.dispatch({"priority": 1}, B=20)
    site.worker.sweep()
    assert site.work(2 * PREFETCHED).count("a") <= PREFETCHED + 2  # those that were claimed or admitted already
    assert site.work(20, sweeping=True).count("B") > 15


def test_pause_stops_it(make):
    (site := make()).warm_up(a=200)
    with transaction() as db:
        set_pause(db, queue_pause("default"))
    held = len(site.worker.prefetch) + 1
    assert len(site.work(3 * PREFETCHED)) <= held


def test_it_leaves_what_may_not_start_here(make):
    (site := make(queues=["default"])).warm_up(a=100)
    [delayed], [elsewhere] = site.dispatch({"delay": 3600}, b=1), site.dispatch({"queue": "other"}, c=1)
    assert set(site.work(70)) == {"a"}
    site.worker.store()
    assert [run(each).attempt for each in (delayed, elsewhere)] == [0, 0]
    assert count_runs(runs.c.state == "done") == 100


@pytest.mark.parametrize(
    "columns",
    [
        {"suspect": True},
        {"in_turn": True},
        {"queue": "other"},
        {"queue": "other", "priority": 1},
        {"gate": "a key that it had once"},
        {"gate": "its old key"},
        {"order_key": "its old key"},
    ],
)
def test_it_gives_way_to_admission_for_a_run_that_it_cannot_take(postgres, make, columns):
    (site := make()).warm_up(a=100)
    change(site.dispatch(b=1)[0], **columns)
    assert len(site.work(3 * PREFETCHED)) <= PREFETCHED + 1
    assert not site.worker.claimer.bypass.is_in_use("build")
    assert site.worker.sweeper.hurried


def test_admission_takes_over_as_soon_as_the_lines_are_empty(make):
    (site := make()).warm_up(a=60)
    assert site.worker.claimer.bypass.is_in_use("build")
    site.work(30)
    assert not site.worker.claimer.bypass.is_in_use("build")


def test_round_reads_no_backlog(postgres, make):
    (site := make()).warm_up(a=60)
    with other_session() as other:
        other.execute("ALTER TABLE taskflow_runs SET (fillfactor = 10)")
        copy_in(other, site.dispatch(a=1)[0], 2000)
    with explained() as buffers:
        assert set(site.work(2 * PREFETCHED)) == {"a"}
    assert 0 < max(buffers) < 200
