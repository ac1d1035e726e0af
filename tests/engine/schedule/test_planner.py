import pytest

from taskflow import clock, job
from taskflow.admission.gates import Gates
from taskflow.base.errors import BadInput, Refused
from taskflow.database import reading, transaction
from taskflow.hosting import current_host
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.claims import Ending
from taskflow.ledger.retention import prune_runs
from taskflow.ledger.transitions import mark_stopped
from taskflow.operations import control
from taskflow.schedule import operations, planner, schedule
from taskflow.schedule.decisions import MISSED
from taskflow.schedule.definitions import forget_removed, store_definitions, unknown_to_the_beats
from taskflow.schedule.planner import blockers
from taskflow.schedule.registry import Schedule
from taskflow.schedule.why import why
from taskflow.worker.rescue import rescue
from tests.support.ledger import admit, all_runs, claim, end, expire_leases, run
from tests.support.servers import sqlite_only


@pytest.fixture
def entry(database, no_entries):
    return schedule.job(job("work")(lambda: None)).name("it")


def record(name="it"):
    """Each run's slot, or the reach and reason of each row of skips."""
    return [
        (f"{each.slot:%H:%M}-{each.last_slot:%H:%M}", each.slots, each.reason) if each.slots else f"{each.slot:%H:%M}"
        for each in sorted(all_runs(schedule=name), key=lambda each: each.slot)
    ]


def finish_all():
    for each in all_runs(state="queued"):
        end(claim(each.id))


def admitted():
    return [run(each) for each in admit(known_jobs()["work"])]


def at(text):
    return clock.parse_instant(f"2027-01-04 {text}")


def test_reminder_fires_at_nine_and_the_prune_at_midnight_once_each(database, clockwork):
    clockwork.set("2027-01-04 08:00")
    beats = [clockwork.new_beat(), clockwork.new_beat()]
    for moment in ["08:59:59", "09:00:00", "09:00:01", "23:59:59", "2027-01-05 00:00:00", "00:00:01", "08:00"]:
        for beat in beats:
            clockwork.tick(moment, beat=beat)
        if moment == "08:59:59":
            assert all_runs() == []
    assert (record("tasks:remind"), record("exports:prune")) == (["09:00"], ["00:00"])


def test_restarts_and_a_second_beat_give_one_run_even_after_pruning(entry, clockwork):
    entry.daily_at("08:00").allow_overlapping()
    clockwork.tick("07:00", "08:00")
    clockwork.tick("08:00:20", beat=clockwork.new_beat())
    assert record() == ["08:00"]
    with transaction() as db:
        prune_runs(db, [all_runs()[0].id])
    clockwork.tick("14:00", beat=clockwork.new_beat())
    assert record() == []


@sqlite_only
def test_beat_that_is_held_over_a_slot_runs_it_once(entry, clockwork):
    """A queued run has no age at which it is dropped, so busy workers change nothing."""
    entry.daily_at("03:00")
    clockwork.tick("02:59:50", "03:01:10", "03:01:11", "03:02")
    assert [each.slot for each in admitted()] == [at("03:00")]
    assert record() == ["03:00"]


def test_entry_resumes_by_itself_after_its_worker_is_lost(entry, clockwork):
    entry.every_minute().tries(1)
    clockwork.tick("00:00", "00:01")
    first = claim(all_runs()[0].id)
    clockwork.tick("00:02", "00:03")
    rescue()
    clockwork.tick("00:04")
    assert record() == ["00:01", ("00:02-00:03", 2, f"Run {first.run_id} was still live."), "00:04"]


@sqlite_only
def test_late_finish_of_a_replaced_attempt_lifts_no_block(entry, clockwork):
    entry.every_minute()
    clockwork.tick("00:00", "00:01")
    a = claim(all_runs()[0].id)
    rescue()
    claim(a.run_id)
    assert end(a) is None
    clockwork.tick("00:02")
    assert record() == ["00:01", ("00:02-00:02", 1, f"Run {a.run_id} was still live.")]


def test_block_ends_after_its_minutes(no_entries, clockwork):
    schedule.command("exports:prune").name("it").every_minute().without_overlapping(2.5)
    clockwork.tick("00:00", "00:01", "00:02", "00:03", "00:04", "00:05")
    assert [each if isinstance(each, str) else each[0] for each in record()] == [
        "00:01",
        "00:02-00:03",
        "00:04",
        "00:05-00:05",
    ]


def test_expired_block_does_not_hold_a_caught_up_run(no_entries, clockwork):
    schedule.job(job("work")(lambda: None)).name("it").hourly().without_overlapping(10)
    clockwork.tick("00:30", "01:00")
    claim(all_runs()[0].id)
    clockwork.tick("02:02")
    assert [each.slot for each in admitted()] == [at("02:00")]


def test_catching_up_on_all_drops_no_slot_meanwhile_and_then_skips_as_usual(no_entries, clockwork):
    schedule.job(job("work")(lambda: None)).name("it").every_minute().catch_up("all")
    clockwork.tick("00:00", "00:02:30", "00:03")
    for caught_up in all_runs()[:2]:
        end(claim(caught_up.id))
    clockwork.tick("00:04")
    assert record() == ["00:01", "00:02", "00:03", ("00:04-00:04", 1, "Run 3 was still live.")]


def test_slot_that_was_owed_before_maintenance_is_caught_up(no_entries, clockwork):
    schedule.command("exports:prune").name("it").hourly()
    clockwork.tick("08:59:50")
    clockwork.set("09:00:20")
    operations.down()
    clockwork.set("10:30")
    operations.up()
    assert record() == ["09:00", ("10:00-10:00", 1, "TaskFlow was in maintenance mode.")]


def test_forgotten_run_is_not_repeated_and_blocks_no_other_backfill(entry, clockwork, taskflow):
    entry.hourly()
    clockwork.tick("00:30", "03:00")
    end(claim(all_runs(state="queued")[0].id), Ending.PERMANENT, "Broken")
    taskflow("queue:forget", "all")
    assert [run(each).slot for each in operations.backfill("it", at("01:00"), at("03:00"))] == [
        at("01:00"),
        at("02:00"),
    ]
    assert "an operator has deleted it" in why("it", at("03:00")).explanation


def test_cursor_of_a_removed_entry_is_dropped_unless_a_living_beat_owns_it(entry, clockwork):
    entry.hourly()
    owner = clockwork.new_beat()
    clockwork.tick("00:30")
    for stored in (1, 0):
        forget_removed({}, "another beat", at("05:00"))
        with reading() as db:
            assert len(unknown_to_the_beats(db, schedule.entries())) == 1 - stored
        owner.lease.release()


@sqlite_only
def test_beat_that_was_not_restarted_or_cannot_plan_is_named(entry, clockwork, taskflow):
    entry.hourly()
    beat = clockwork.new_beat()
    clockwork.tick("00:30")
    schedule.job("work").name("new").hourly()
    clockwork.set("01:05")
    beat.lease.renew()
    assert "Restart the beat" in why("new").explanation
    assert "although a beat is alive" in why("it").explanation
    report = taskflow("doctor", code=1)
    assert "these entries are overdue: it." in report
    assert "has other times for them: new." in report


@sqlite_only
def test_clear_cache_lifts_present_blocks(entry, clockwork):
    entry.every_minute()
    clockwork.tick("00:00", "00:01")
    assert operations.clear_cache() == 1
    clockwork.tick("00:02", "00:03")
    assert record()[:2] == ["00:01", "00:02"]
    assert record()[2][2] == f"Run {all_runs()[1].id} was still live."


def test_waiting_runs_go_one_at_a_time_in_slot_order_even_through_a_retry(entry, clockwork):
    entry.every_minute().wait_for_previous()
    clockwork.tick("00:00", "00:01", "00:02", "00:03")
    [first] = admitted()
    end(claim(first.id), Ending.FAILED, "Broken")
    assert admitted() == [], "the first is waiting out its backoff"
    end(claim(first.id))
    [second] = admitted()
    claim(second.id)
    assert (second.slot, admitted()) == (at("00:02"), [])
    operations.clear_cache()
    assert [each.slot for each in admitted()] == [at("00:03")]


@sqlite_only
@pytest.mark.parametrize(
    ("policy", "within", "expected"),
    [
        ("latest", None, [("01:00-03:00", 3, MISSED), "04:00"]),
        ("latest", "10m", [("01:00-04:00", 4, MISSED)]),
        ("all", None, ["01:00", "02:00", "03:00", "04:00"]),
        ("all", "2h", [("01:00-02:00", 2, MISSED), "03:00", "04:00"]),
        ("none", None, [("01:00-04:00", 4, MISSED)]),
    ],
)
def test_catching_up(entry, clockwork, monkeypatch, policy, within, expected):
    monkeypatch.setattr(planner, "MAX_SLOTS", 3)
    entry.hourly().catch_up(policy, within=within)
    clockwork.tick("00:30", "04:30")
    assert record() == expected


@sqlite_only
def test_hiccup_of_a_few_seconds_drops_no_slot(entry, clockwork):
    entry.every_second()
    clockwork.tick("00:00:00", "00:00:03")
    assert [(each.state, each.slot.second) for each in all_runs()] == [("queued", second) for second in (1, 2, 3)]


@sqlite_only
def test_pause_maintenance_and_environment_each_give_their_reason(entry, clockwork):
    entry.hourly().allow_overlapping()
    with schedule.group().hourly().allow_overlapping():
        schedule.job("work").name("essential").even_when_paused().even_in_maintenance_mode()
        schedule.job("work").name("elsewhere").environments("Production", "staging")
    clockwork.tick("00:30")
    for switch_on, switch_off, moments in [
        (operations.pause, operations.resume, ["01:00", "02:00"]),
        (operations.down, operations.up, ["03:00"]),
        (lambda: operations.pause("IT"), lambda: operations.resume("it"), ["04:00"]),
    ]:
        assert switch_on()
        clockwork.tick(*moments, beat=clockwork.new_beat())
        assert switch_off()
    clockwork.tick("05:00")

    assert record() == [
        ("01:00-02:00", 2, "The schedule was paused."),
        ("03:00-03:00", 1, "TaskFlow was in maintenance mode."),
        ("04:00-04:00", 1, "The entry was paused."),
        "05:00",
    ]
    assert record("essential") == ["01:00", "02:00", "03:00", "04:00", "05:00"]
    assert record("elsewhere") == [("01:00-05:00", 5, "The environment is testing, not production or staging.")]


def test_pause_that_no_beat_saw_is_not_caught_up(entry, clockwork):
    entry.hourly().catch_up("all")
    clockwork.tick("00:30")
    operations.pause()
    clockwork.set("02:30")
    operations.resume()
    clockwork.tick("02:31")
    assert record() == [("01:00-02:00", 2, "The schedule was paused.")]


@sqlite_only
def test_entry_stops_with_the_one_that_the_host_names_also_while_no_beat_looks(entry, clockwork, monkeypatch):
    monkeypatch.setattr(current_host(), "paused_with", {"work": "main"})
    entry.hourly().catch_up("all")
    schedule.job("work").name("main").daily()
    clockwork.tick("00:30")
    operations.pause("main")
    clockwork.tick("01:00")
    clockwork.set("02:30")
    operations.resume("main")
    clockwork.tick("02:31", "03:00")
    assert record() == [("01:00-02:00", 2, "It stops with main, which was paused."), "03:00"]


@sqlite_only
def test_old_and_new_beats_overlap_in_a_deploy(entry, clockwork):
    entry.hourly().allow_overlapping()
    changed = Schedule()
    changed.job("work").name("it").hourly_at(20).allow_overlapping()
    old = clockwork.new_beat()
    clockwork.tick("00:30")
    new = clockwork.new_beat(changed.entries())
    clockwork.tick("01:25", beat=new)
    assert record() == ["01:00"], "what was owed runs, and the new times start from now"
    for moment in ("02:00", "02:20"):
        clockwork.tick(moment, beat=old)
        clockwork.tick(moment, beat=new)
        new.lease.renew()
        store_definitions(old.defined, old.lease.id, clock.now(), overrule=False)
    assert record() == ["01:00", "02:20"]

    new.lease.release()
    store_definitions(old.defined, old.lease.id, clock.now(), overrule=False)
    clockwork.tick("03:00", beat=old)
    assert record() == ["01:00", "02:20", "03:00"]


@sqlite_only
def test_added_entry_takes_effect_in_a_running_beat_and_names_only_jobs(entry, clockwork):
    entry.yearly()
    clockwork.tick("00:30")
    operations.add("extra", "tasks:remind --hours 4", "0 10 * * *", "Asia/Tokyo")
    clockwork.tick("01:00")
    operations.remove("extra")
    finish_all()
    clockwork.tick("2027-01-05 01:00")
    assert record("extra") == ["01:00"]
    for name, command in [("x", "rm -rf /"), ("x", "schedule:exec it"), ("IT", "work")]:
        with pytest.raises(ValueError, match=r"No job|exists already"):
            operations.add(name, command, "* * * * *")
    with pytest.raises(Refused, match="in code"):
        operations.remove("it")


@sqlite_only
def test_added_entry_whose_job_is_gone_says_so_and_stops_no_other(entry, clockwork):
    entry.hourly()
    gone = job("gone")(lambda: None)
    operations.add("extra", "gone", "@hourly")
    del gone.broker.actors["gone"]
    clockwork.tick("00:30", "01:00")
    assert record() == ["01:00"]
    assert "No job is named 'gone'" in record("extra")[0][2]


def test_backfill_never_repeats_a_slot(entry, clockwork):
    entry.hourly()
    clockwork.tick("00:30", "03:00")
    finish_all()
    clockwork.set("04:30")
    assert [run(each).slot for each in operations.backfill("it", at("01:00"), at("09:00"))] == [
        at(each) for each in ("01:00", "02:00", "04:00")
    ]
    assert operations.backfill("it", at("01:00"), at("04:00")) == []
    clockwork.tick("04:31")
    assert [each for each in record() if isinstance(each, str)] == ["01:00", "02:00", "03:00", "04:00"]
    assert [each.slot for each in admitted()] == [at("01:00")]

    with transaction() as db:
        prune_runs(db, [each.id for each in all_runs(state="done")])
    with pytest.raises(Refused, match="up to 2027-01-04T03:00:00Z is pruned"):
        operations.backfill("it", at("03:00"), at("04:00"))
    assert why("it", at("03:00")).verdict == "pruned"


def test_a_longer_catch_up_makes_no_slot_dearer(no_entries, clockwork):
    schedule.job(job("work")(lambda: None)).name("it").every_second().catch_up("all")

    def steps_of_sqlite():
        steps = []
        with transaction() as db:
            (gates := Gates([known_jobs()["work"]])).look(db)
            driver = db.connection().connection.dbapi_connection
            driver.set_progress_handler(lambda: steps.append(1), 1)
            assert blockers(db, ["it"])["it"].catching_up
            [first] = gates.admit(db)
            driver.set_progress_handler(None, 1)
        end(claim(first.run_id))
        return len(steps)

    clockwork.tick("00:00:00", "00:01:00")
    short = steps_of_sqlite()
    clockwork.tick("00:20:00")
    assert steps_of_sqlite() < 1.2 * short


def test_cancelled_run_blocks_slots_and_turns_until_its_thread_has_stopped(entry, clockwork):
    entry.hourly()
    clockwork.tick("02:30", "03:00")
    [first], lease = all_runs(), clockwork.new_beat().lease
    lease.renew()
    claim(first.id, lease.id)
    with transaction() as db:
        control.cancel(db, first.id)
    clockwork.tick("04:00")
    operations.backfill("it", at("01:00"), at("02:00"))
    assert (record()[-1], admitted()) == (("04:00-04:00", 1, f"Run {first.id} was still live."), [])

    with transaction() as db:
        mark_stopped(db, [(first.id, 1)])
    assert [each.slot for each in admitted()] == [at("01:00")]


def test_why_answers_for_any_time(entry, clockwork):
    entry.hourly()
    clockwork.tick("00:30", "01:00")
    end(claim(all_runs()[0].id), Ending.PERMANENT, "Broken")
    clockwork.tick("05:00", "06:00")
    clockwork.set("07:30")
    expire_leases()

    expected = {
        "00:00": ("not scheduled yet", "until 2027-01-04T00:30:00Z"),
        "01:00": ("failed", "Broken"),
        "03:00": ("missed", "No beat was alive"),
        "03:15": ("no slot", "The slot after it is 2027-01-04T04:00:00Z"),
        "05:00": ("queued", "no worker"),
        "06:00": ("skipped", "was still live"),
        "07:00": ("missed", "No beat was alive"),
        "08:00": ("upcoming", "still to come"),
    }
    for moment, (verdict, words) in expected.items():
        answer = why("it", at(moment))
        assert (answer.verdict, words in answer.explanation) == (verdict, True), answer
    assert why("it").at == at("07:00")


@sqlite_only
@pytest.mark.parametrize(
    ("time", "slot", "asked", "words"),
    [
        ("02:30", "2027-03-14 07:00", "2027-03-14T02:30-05:00", "skipped 02:30"),
        ("01:30", "2027-11-07 05:30", "2027-11-07T01:30-05:00", "repeated 01:30"),
    ],
)
def test_why_explains_daylight_saving(entry, clockwork, time, slot, asked, words):
    entry.daily_at(time).timezone("America/New_York")
    clockwork.tick(slot[:10], slot)
    answer = why("it", clock.parse_instant(asked))
    assert (answer.verdict, answer.run_id) == ("moved", all_runs()[0].id)
    assert f"Daylight saving {words}" in answer.explanation


@sqlite_only
def test_a_time_without_a_zone_is_refused(entry):
    entry.hourly()
    naive = clock.now().replace(tzinfo=None)
    with pytest.raises(BadInput, match="no time zone"):
        why("it", naive)
    with pytest.raises(BadInput, match="no time zone"):
        operations.backfill("it", naive, clock.now())
