import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from math import ceil

import pytest
import time_machine
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import event, func, select
from sqlalchemy.orm import Session

from taskflow import Permanent, clock, current_run, job
from taskflow.beat.planning import Beat
from taskflow.database import engine, reading, transaction
from taskflow.ledger import tallies as rolling
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.endings import BOUNDS, OUTCOMES
from taskflow.ledger.leases import BEAT, Lease
from taskflow.ledger.outcomes import end_attempt
from taskflow.ledger.retention import prune_history, prune_runs
from taskflow.ledger.tallies import DAY, HOUR, MINUTE, SIX_HOURS
from taskflow.ledger.tally_tables import kept_endings, tallies
from taskflow.monitoring.job_figures import figures_by_job, figures_over_time
from taskflow.monitoring.metrics import BUCKETS, exposition
from taskflow.operations import control
from taskflow.schedule import schedule
from tests.support.endings import add_runs, ending
from tests.support.ledger import all_runs, claim, count_runs, end, one_attempt, work_off
from tests.support.people import client, person
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def no_margin(monkeypatch):
    monkeypatch.setattr(rolling, "MARGIN", timedelta())


def roll_up():
    rolling.roll_up(seconds=60)


def scrape(name):
    """Of one job: each sample by the end of its name and its other label."""
    samples = (each for family in text_string_to_metric_families(exposition().decode()) for each in family.samples)
    mine = (each for each in samples if each.labels.pop("job_name", None) == name)
    return {" ".join([each.name.removeprefix("taskflow_job_"), *each.labels.values()]): each.value for each in mine}


def outcomes(name):
    return dict(figures_by_job(clock.now())[name].outcomes)


def stored(name):
    """The runs that have been rolled up."""
    mine = (tallies.c.width == 0, tallies.c.job == name, tallies.c.measure.in_(OUTCOMES))
    with reading() as db:
        return db.scalar(select(func.sum(tallies.c.runs)).where(*mine)) or 0


def operate(action, run_id):
    with transaction() as db:
        action(db, run_id)


def test_counters_and_histograms_are_the_same_before_and_after_a_roll_up_and_a_prune(database, monkeypatch):
    monkeypatch.setattr(rolling, "BATCH", 2)
    month = 40 * 86400
    add_runs(
        *(ending("ship", ago=month + n, waited=0.04, took=took) for n, took in enumerate((0.25, 0.251, 1, 70_000))),
        ending("ship", "failed", ago=month, waited=-3, took=4),  # the sync driver ignores a delay
        ending("ship", "cancelled", ago=month, took=500),
        ending("ship", "skipped", ago=month, started_at=None),
        ending("other", ago=month),
    )
    before = scrape("ship")

    counted = [before[f"runs_total {state}"] for state in ("done", "failed", "cancelled", "skipped")]
    assert counted == [4, 1, 1, 1]
    buckets = [before[f"run_seconds_bucket {le}"] for le in ("0.1", "0.25", "0.5", "1.0", "5.0", "21600.0", "+Inf")]
    assert buckets == [0, 1, 2, 3, 4, 4, 5]
    assert (before["run_seconds_count"], before["run_seconds_sum"]) == (5, 70_005.501)
    assert [before[f"wait_seconds_{each}"] for each in ("bucket 0.01", "bucket 0.05", "sum")] == [1, 5, 0.16]
    roll_up()
    assert (scrape("ship"), stored("ship")) == (before, 7)
    prune_history(days=7, failed_days=30)
    assert (scrape("ship"), count_runs()) == (before, 0)
    assert {round(each * 1000) for each in BUCKETS} <= set(BOUNDS)


def test_job_or_entry_that_never_ran_has_its_series_at_zero():
    job("ship", internal=True)(lambda: None)
    schedule.exec("true").name("backup").daily()
    for samples in map(scrape, ("ship", "backup")):
        assert (samples["runs_total failed"], set(samples.values())) == (0, {0})


def test_with_too_many_runs_to_count_at_once_the_series_are_left_out_and_the_pages_say_why(monkeypatch):
    monkeypatch.setattr(rolling, "MAX_UNTALLIED", 2)
    add_runs(*[ending("ship")] * 3)
    assert (scrape("ship"), scrape(None)["metrics_behind"]) == ({}, 1)
    assert "yet to be counted" in client(person(admin=True)).get("/ops/jobs").json["error"]
    roll_up()
    assert (scrape("ship")["runs_total done"], scrape(None)["metrics_behind"]) == (3, 0)


@pytest.mark.parametrize("between", [roll_up, lambda: None], ids=["rolled up", "not yet"])
def test_each_end_counts_once_whatever_an_operator_then_does(database, between):
    @job("part")
    def part() -> None:
        raise Permanent("No.")

    @job("flow")
    def flow() -> None:
        current_run().gather("both", [part.part(), part.part()])

    @flow.on_failure
    def tell(error) -> None:
        raise Permanent("Nor this.")

    def counted():
        between()
        return [outcomes(name) for name in ("flow", "part", "flow:on_failure")]

    run_id = flow.dispatch()
    work_off()
    assert counted() == [{"failed": 1}, {"failed": 2}, {"failed": 1}]
    operate(control.retry, run_id)
    assert counted() == [{"failed": 1}, {"failed": 2}, {"failed": 1, "cancelled": 1}]
    work_off()
    twice = [{"failed": 2}, {"failed": 4}, {"failed": 2, "cancelled": 1}]
    assert counted() == twice
    operate(control.forget, run_id)
    assert counted() == twice
    roll_up()
    with reading() as db:
        assert (counted(), db.execute(select(kept_endings)).all()) == (twice, [])


@pytest.mark.parametrize("between", [roll_up, lambda: None], ids=["rolled up", "not yet"])
def test_failed_attempt_counts_at_once_and_for_good_though_its_workflow_then_succeeds(database, between):
    @job("flaky", tries=2, backoff=0)
    def flaky() -> None:
        current_run().step("call", lambda: 1 / (current_run().attempt - 1))
        current_run().sleep("rest", 0)

    def counted():
        between()
        samples = scrape("flaky")
        return samples["failed_attempts_total"], samples["runs_total done"], samples["runs_total failed"]

    one_attempt(flaky.dispatch())
    assert counted() == (1, 0, 0)
    work_off()
    assert counted() == (1, 1, 0)
    flaky.dispatch()
    work_off()
    with transaction() as db:
        prune_runs(db, [each.id for each in all_runs()])
    assert counted() == (2, 2, 0)


def test_end_that_commits_after_later_ones_were_rolled_up_and_pruned_is_counted(postgres):
    ship = job("ship")(lambda: None)
    slow, quick = claim(ship.dispatch()), claim(ship.dispatch())
    with Session(engine()) as late:
        end_attempt(late, slow, Outcome(Ending.DONE))
        end(quick)
        roll_up()
        assert prune_history(days=0, failed_days=0) == 1
        assert outcomes("ship") == {"done": 1}
        late.commit()
    assert outcomes("ship") == {"done": 2}
    roll_up()
    assert (outcomes("ship"), stored("ship")) == ({"done": 2}, 2)


def test_tallies_move_on_although_some_transaction_is_always_writing(postgres):
    ship = job("ship")(lambda: None)
    end(claim(ship.dispatch()))
    for _ in range(2):
        with Session(engine()) as writing:
            ship.using(db=writing).dispatch()
            roll_up()
    assert stored("ship") == 1


def test_counts_never_fall_and_end_right_while_many_finish_retry_forget_and_roll_up(database):
    ship, finished = job("ship")(lambda: None), threading.Event()

    def fail_twice_and_forget():
        for run_id in ship.using().dispatch_many([{}] * 4):
            for action in (control.retry, control.forget):
                end(claim(run_id), Ending.PERMANENT, "No.")
                operate(action, run_id)

    def meanwhile(action):
        seen = []
        while not finished.wait(0.01):
            seen.append(action())
        return seen

    with ThreadPoolExecutor(6) as pool:
        others = [
            pool.submit(meanwhile, each) for each in (lambda: outcomes("ship").get("failed", 0), roll_up, roll_up)
        ]
        try:
            for each in [pool.submit(fail_twice_and_forget) for _ in range(3)]:
                each.result()
        finally:
            finished.set()
    seen, *_ = (each.result() for each in others)
    roll_up()

    assert [*seen, 24] == sorted([*seen, 24])
    assert (outcomes("ship"), stored("ship"), scrape("ship")["failed_attempts_total"]) == ({"failed": 24}, 24, 24)


def test_entry_counts_under_its_own_name_and_only_for_slots_that_had_a_run(no_entries):
    schedule.call(lambda: None).name("tick").every_minute().catch_up("none").when(lambda: False)
    beat, start = Beat(schedule.entries(), Lease(BEAT)), clock.now().replace(second=1)
    for minutes in (0, 30, 31, 32):
        with time_machine.travel(start + timedelta(minutes=minutes)):
            beat.tick()
            work_off()

    assert [each.slots for each in all_runs()][-1] == 3  # one row has absorbed the other two
    assert (outcomes("tick"), outcomes("schedule:call")) == ({"skipped": 3}, {})


def test_counting_goes_on_after_a_clock_that_was_far_ahead_is_set_right():
    ship = job("ship")(lambda: None)
    with time_machine.travel(clock.now() + timedelta(days=245)):
        roll_up()
    roll_up()
    one_attempt(ship.dispatch())
    assert outcomes("ship") == {"done": 1}


def test_each_period_holds_its_own_runs_and_older_stretches_are_pruned(database, monkeypatch):
    monkeypatch.setattr(rolling, "BATCH", 0)  # so that each batch has an age of its own
    add_runs(*(ending("ship", ago=ago) for ago in (1, 2 * HOUR, 2 * DAY, 10 * DAY, 31 * DAY)))
    for step in (lambda: None, roll_up):
        step()
        for expected, width in enumerate((MINUTE, HOUR, SIX_HOURS, DAY), 1):
            whole, stretches = figures_over_time("ship", clock.now(), width)
            assert whole.outcomes == figures_by_job(clock.now(), width)["ship"].outcomes == {"done": expected}
            assert sum(each.outcomes["done"] for each in stretches.values()) == expected
    if database == "sqlite":
        with time_machine.travel(clock.now() + timedelta(days=31)), transaction() as db:
            rolling.prune_tallies(db)
            assert set(db.scalars(select(tallies.c.width))) == {0}


@pytest.mark.parametrize(("count", "tolerance"), [(1, 0.001), (40, 0.1), (2000, 0.05)])
def test_percentiles_are_close_to_the_true_ones(count, tolerance, monkeypatch):
    monkeypatch.setattr(rolling, "BATCH", count // 4)
    dice = random.Random(count)
    lengths = sorted(round(dice.lognormvariate(1, 1), 3) for _ in range(count))
    add_runs(*(ending("ship", took=each) for each in lengths))
    before = figures_by_job(clock.now())
    roll_up()
    assert figures_by_job(clock.now()) == before
    for percent in (50, 95):
        true = lengths[ceil(count * percent / 100) - 1]
        assert figures_by_job(clock.now())["ship"].run.percentile(percent) == pytest.approx(true, rel=tolerance)


def test_scrape_never_reads_through_all_runs():
    statements = []
    event.listen(engine(), "before_cursor_execute", lambda *call: statements.append(call[2:4]))
    exposition()
    with reading() as db:
        queries = [each for each in statements if each[0].startswith(("SELECT", "WITH"))]
        plans = [db.connection().exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", given).all() for sql, given in queries]
    steps = {row.detail for plan in plans for row in plan}
    assert any("taskflow_runs_ended" in each for each in steps)
    assert steps.isdisjoint({"SCAN taskflow_runs", "SCAN taskflow_runs USING INDEX taskflow_runs_of_job"})


def test_running_beat_rolls_up_by_itself(site):
    add_runs(ending("ship"))
    site.beat(LEASE_SECONDS=1)
    assert wait_for(lambda: stored("ship"), what="the run is tallied") == 1
