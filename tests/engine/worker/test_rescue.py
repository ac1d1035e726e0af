import pytest
from sqlalchemy import select, text
from sqlalchemy.exc import OperationalError

from taskflow.database import engine, reading
from taskflow.database.pools import Pool
from taskflow.database.schema import db_now
from taskflow.ledger.leases import WORKER, Lease, live_processes
from taskflow.ledger.tables import leases, runs
from taskflow.worker.keeper.orders import keepers_orders
from taskflow.worker.keeper.verdict import CANCELLED, FROZEN, GONE, LEFT, OVERDUE, WEDGED, Signs, judge
from taskflow.worker.rescue import rescue
from tests.support.jobs import quick
from tests.support.keepers import keepers_connection
from tests.support.ledger import attempts, change, claim, count_runs, expire_leases, run


@pytest.fixture
def lease(database):
    held = Lease(WORKER, {"queues": ["other"]})
    held.renew()
    return held


def as_its_keeper(lease, order, **parameters):
    orders = keepers_orders(lease, may_kill=True)
    sql, given = orders[order]
    return keepers_connection().execute(sql, given | parameters)


def give_up(lease, verdict):
    as_its_keeper(lease, "end", given_cause=verdict.cause, given_blameless=verdict.blameless)


@pytest.mark.parametrize(
    ("signs", "verdict"),
    [
        (Signs(silent=86400, overdue=-1), None),
        (Signs(silent=86400, overdue=6), OVERDUE),
        (Signs(silent=1, overdue=600), None),
        (Signs(silent=6, overdue=-600, ignores_a_cancel=True), CANCELLED),
        (Signs(silent=19), None),
        (Signs(silent=21), WEDGED),
        (Signs(silent=14, stopped=14, overdue=10), None),
        (Signs(silent=16, stopped=16, overdue=-600), FROZEN),
    ],
)
def test_keeper_waits_for_a_silent_process_while_its_jobs_have_time(signs, verdict):
    assert judge(signs, lease=15) == verdict


def test_keeper_renews_a_lease_until_it_has_been_ended(lease):
    for alive in (1, 0):
        expire_leases()
        as_its_keeper(lease, "renew")
        with reading() as db:
            assert len(live_processes(db, WORKER)) == alive
        give_up(lease, GONE)


def test_only_a_process_known_to_be_gone_is_rescued_just_after_an_outage(lease):
    silent = Lease(WORKER)
    silent.renew()
    of_gone, of_silent = claim(quick.dispatch(), lease.id), claim(quick.dispatch(), silent.id)
    give_up(lease, GONE)
    expire_leases()
    assert rescue(may_judge=lambda: False) == [of_gone]
    assert attempts(of_gone.run_id)[0].reason == f"The worker {lease.id} was lost: its process ended."
    assert rescue() == [of_silent]
    with reading() as db:
        assert db.scalars(select(leases.c.id)).all() == []


def test_killing_a_wedged_process_costs_only_its_overdue_runs_a_try(lease):
    overdue, innocent = (claim(quick.dispatch(), lease.id).run_id for _ in range(2))
    change(overdue, started_at=db_now(-3601))
    give_up(lease, WEDGED)
    rescue()
    assert [(run(each).state, run(each).failures) for each in (overdue, innocent)] == [("queued", 1), ("queued", 0)]
    assert [count_runs(runs.c.id == each, runs.c.suspect) for each in (overdue, innocent)] == [1, 1]


@pytest.mark.parametrize("verdict", [WEDGED, LEFT])
def test_run_with_one_try_does_not_start_again_whatever_ended_its_process(lease, verdict):
    once, last = quick.using(tries=1).dispatch(), quick.using(tries=2).dispatch()
    change(last, failures=1)
    claim(once, lease.id), claim(last, lease.id)
    give_up(lease, verdict)
    rescue()
    assert [(run(each).state, run(each).failures) for each in (once, last)] == [("failed", 1), ("queued", 1)]
    assert run(once).reason.endswith("A run with one try never starts twice.")


def test_run_left_in_the_name_of_a_process_that_signs_off_is_handed_back(lease):
    run_id = claim(quick.dispatch(), lease.id).run_id
    lease.release()
    rescue(may_judge=lambda: False)
    assert (run(run_id).state, run(run_id).failures) == ("queued", 0)


def test_run_that_cannot_be_rescued_as_it_is_stops_no_other(lease):
    broken, sound = quick.using().dispatch_many([{}] * 2)
    change(broken, tries=1, hooks=["nonsense"])
    claim(broken), claim(sound)
    rescue()
    assert [run(each).state for each in (broken, sound)] == ["failed", "queued"]


def test_locked_run_is_rescued_later_and_the_others_now(postgres):
    locked, free = (claim(quick.dispatch()).run_id for _ in range(2))
    with engine().connect() as holder, Pool(deadline=5).in_use():
        holder.execute(text(f"SELECT 1 FROM taskflow_runs WHERE id = {locked} FOR UPDATE"))
        with pytest.raises(OperationalError, match="lock timeout"):
            rescue()
        assert [run(each).state for each in (locked, free)] == ["running", "queued"]
    assert [each.run_id for each in rescue()] == [locked]


def test_lease_that_someone_keeps_locked_loses_no_run(postgres):
    lease = Lease(WORKER)
    lease.renew()
    running = claim(quick.dispatch(), lease.id)
    expire_leases()
    with engine().connect() as holder:
        holder.execute(select(leases).with_for_update())
        assert rescue() == []
    assert rescue() == [running]
