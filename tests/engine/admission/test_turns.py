import pytest

from taskflow import job
from taskflow.ledger.leases import WORKER, Lease
from tests.support.ledger import admit, claim, end, run
from tests.support.parts import Parts


def tenants_job(**options):
    return job("build", fair_key="tenant", **options)(lambda tenant, account=0: None)


def dispatch(build, **counts):
    given = [tenant for tenant, count in counts.items() for _ in range(count)]
    return dict(zip(build.using().dispatch_many({"tenant": each} for each in given), given, strict=True))


def served(build, tenants, turns, **options):
    """Each turn by another worker, which knows only what the ledger says."""
    order = []
    while len(order) < turns:
        order += (admitted := admit(build, **options))
        assert admitted
        for each in admitted:
            end(claim(each))
    return "".join(tenants[each] for each in order)


@pytest.mark.parametrize("options", [{}, {"concurrency": 1}, {"concurrency": 1, "concurrency_key": "tenant"}])
def test_keys_with_due_work_take_turns(database, options):
    build = tenants_job(**options)
    order = served(build, dispatch(build, a=40, b=2, c=4), 14)
    assert [sorted(order[:3]), order[3:6], sorted(order[6:10]), order[10:]] == [[*"abc"], order[:3], [*"aacc"], "aaaa"]


def test_one_key_alone_gets_every_thread_and_one_that_comes_later_the_next_but_one(database):
    build = tenants_job()
    tenants, parts = dispatch(build, a=100), Parts(threads=4)
    running = parts.take()
    assert (len(running), parts.take()) == (4, {})
    tenants |= dispatch(build, b=1)
    parts.execute(*running.values())
    assert sorted(tenants[each] for each in parts.take()) == [*"aaab"]


def test_priority_goes_before_turns(database):
    build = tenants_job()
    tenants = dispatch(build, a=3, b=3)
    tenants |= dict.fromkeys(build.using(priority=1).dispatch_many([{"tenant": "a"}] * 4), "A")
    assert served(build, tenants, 6, demand=1)[:4] == "AAAA"


def test_key_that_is_held_by_its_own_limit_takes_no_turn(database):
    build = tenants_job(rate="1/day", rate_key="tenant")
    tenants = dispatch(build, a=50, b=1)
    assert sorted(tenants[each] for each in admit(build, demand=9)) == ["a", "b"]


def test_key_with_many_order_keys_gets_no_more_turns(database):
    build = tenants_job(order_key="account")
    tenants = dict.fromkeys(build.using().dispatch_many({"tenant": "a", "account": each} for each in range(1, 60)), "a")
    tenants |= dispatch(build, b=3)
    assert sorted(served(build, tenants, 6)) == [*"aaabbb"]


def test_run_keeps_its_place_before_later_runs_of_other_jobs_and_says_what_it_waits_for(database):
    build, plain = tenants_job(), job("plain")(lambda: None)
    Lease(WORKER, {"queues": None, "jobs": ["build"], "threads": 1}).renew()
    first, second, third = dispatch(build, a=3)
    later = plain.dispatch()
    assert (admit(build), run(first).run_at <= run(later).run_at) == ([first], True)
    assert run(third).reason == f"Waits for its key's turn, behind run {first}. Run {second} is the first in its line."
