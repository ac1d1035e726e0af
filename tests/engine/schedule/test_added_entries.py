"""Entries that are stored while everything runs."""

from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from shared.migrations import migrate
from taskflow import clock, job
from taskflow.base.errors import BadInput
from taskflow.database import transaction
from taskflow.hosting import settings
from taskflow.hosting.keys import generate_key
from taskflow.schedule import catalogue, operations, schedule
from tests.support.ledger import all_runs, output, work_off
from tests.support.release import on_first_release
from tests.support.site import configure

pytestmark = pytest.mark.usefixtures("no_entries")


@pytest.fixture
def greet():
    @job("greet")
    def greet(name: str, day: date | None = None) -> None:
        print(name, repr(day) if day else "", end="")

    return greet


def ran():
    work_off()
    return [(f"{each.slot:%H:%M}", output(each.id).strip()) for each in all_runs(state="done")]


def listed():
    return [(each.name, each.cron, each.paused) for each in operations.list_entries()]


@pytest.mark.parametrize("by_name", [False, True])
def test_arguments_arrive_as_the_values_that_were_given(clockwork, greet, by_name):
    arguments = {"name": "O'Brien --day \"x", "day": date(2027, 5, 1)}
    operations.add("it", " Greet" if by_name else greet, "@hourly", arguments=arguments)
    clockwork.tick("01:00")
    assert ran() == [("01:00", "O'Brien --day \"x datetime.date(2027, 5, 1)")]


def test_entry_outlives_its_key_once_a_beat_has_started_with_the_next(database, clockwork, greet):
    operations.add("lost", "greet Ben", "@hourly")
    configure(APP_KEY=generate_key())
    operations.add("kept", "greet Ana", "@hourly")
    configure(APP_KEY=generate_key(), APP_PREVIOUS_KEYS=settings().app_key)
    clockwork.tick("00:30")
    configure(APP_PREVIOUS_KEYS="")
    clockwork.tick("01:00")
    assert ran() == [("01:00", "Ana")]
    assert "APP_PREVIOUS_KEYS and restart the beat" in all_runs(schedule="lost")[0].reason


def test_internal_job_can_be_added_only_as_itself(clockwork):
    hidden = job("hidden", internal=True)(lambda word: print(word))
    with pytest.raises(BadInput, match="No job"):
        operations.add("it", "hidden", "@hourly", arguments={"word": "hi"})
    operations.add("it", hidden, "@hourly", arguments={"word": "hi"})
    clockwork.tick("01:00")
    assert ran() == [("01:00", "hi")]


@pytest.mark.parametrize(
    ("what", "arguments", "cause"),
    [
        ("greet", {"name": 3}, "name"),
        ("greet", {"day": date(2027, 5, 1)}, "missing"),
        ("greet", ["Ana"], "by the names"),
        ("greet Ana", {"name": "Bo"}, "not both"),
        (print, None, "not a job"),
        ("queue:work", None, "schedule:run --work"),
    ],
)
def test_bad_job_or_arguments_store_nothing(greet, what, arguments, cause):
    with pytest.raises(BadInput, match=cause):
        operations.add("it", what, "@hourly", arguments=arguments)
    assert listed() == []


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("cron", ["@hourly", "*/30 * * * *"])
def test_replacing_loses_and_doubles_no_slot(database, clockwork, greet, planned, cron):
    operations.add("it", "greet old", "@hourly")
    (clockwork.tick if planned else clockwork.set)("01:00")
    operations.add("IT", greet, cron, arguments={"name": "new"}, replace=True)
    clockwork.tick("01:00", "01:00:01")
    work_off()
    clockwork.tick("02:00")
    assert ran() == [("01:00", "old"), ("02:00", "new")]
    assert [each[0] for each in listed()] == ["it"]


def test_replacing_an_entry_whose_job_is_gone_gives_the_due_slot_to_the_new_job(clockwork, greet):
    operations.add("it", gone := job("gone")(lambda: None), "@hourly")
    del gone.broker.actors["gone"]
    clockwork.set("01:00")
    operations.add("it", "greet new", "@hourly", replace=True)
    assert ran() == [("01:00", "new")]


def test_replace_flag_keeps_the_pause_and_leaves_entries_of_the_code_alone(greet, taskflow):
    add = ["schedule:add", "Zoë", "--job", "greet Ana", "--cron"]
    taskflow(*add, "@hourly", "--replace")
    operations.pause("ZOË")
    assert "replace" in taskflow(*add, "@daily", code=2)
    taskflow(*add, "@daily", "--replace")
    assert listed() == [("Zoë", "0 0 * * *", True)]
    schedule.call(print).daily()
    with pytest.raises(BadInput, match="in code"):
        operations.add("Print", "greet Ana", "@daily", replace=True)


def test_many_may_replace_one_new_name_at_once(postgres, greet):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda hour: operations.add("it", "greet Ana", f"0 {hour} * * *", replace=True), range(8)))
    assert len(listed()) == 1


def test_operations_see_each_other_in_one_transaction_and_end_with_it(database, greet):
    def operate():
        for name in ("paused", "resumed", "removed"):
            operations.add(name, greet, "@hourly", arguments={"name": name})
            assert operations.pause(name.upper())
        assert operations.resume("resumed")
        operations.trigger("paused")
        operations.remove("removed")

    with transaction() as db, db.begin_nested() as savepoint:
        operate()
        savepoint.rollback()
    assert (listed(), all_runs()) == ([], [])
    with transaction():
        operate()
    assert listed() == [("paused", "0 * * * *", True), ("resumed", "0 * * * *", False)]
    assert len(all_runs()) == 1


def test_operating_on_one_entry_decodes_no_other(clockwork, greet, monkeypatch):
    for number in range(30):
        operations.add(f"other {number}", "greet other", "@hourly")
    clockwork.set("01:00")
    decoded, unseal = set(), catalogue.unseal
    monkeypatch.setattr(catalogue, "unseal", lambda sealed: decoded.add(unseal(sealed)) or unseal(sealed))
    for _ in range(2):
        operations.add("it", "greet it", "@hourly", replace=True)
    operations.list_entries(only=slice(1))
    for operate in (operations.pause, operations.resume, operations.trigger, operations.remove):
        operate("It")
    assert decoded == {"greet it"}


@pytest.mark.processes
def test_entry_of_the_first_release_runs_as_before_even_with_a_wide_step(empty_database, request):
    on_first_release("""
        from shared.schedule import operations
        operations.add("old", "tasks:remind --hours 4", "*/90 * * * *")
    """)
    migrate()
    [entry] = operations.list_entries()
    assert (entry.job, entry.cron, entry.next_due.minute) == ("tasks:remind", "*/90 * * * *", 0)
    request.getfixturevalue("clockwork").tick(clock.iso(entry.next_due))
    assert [(each.job, each.state) for each in all_runs(schedule="old")] == [("tasks:remind", "queued")]


def test_owners_pause_shows_and_goes_with_its_entry(greet):
    operations.add("it", "greet Ana", "0 * * * *")
    operations.pause("it", by_owner=True)
    assert (operations.resume("it"), listed()) == (False, [("it", "0 * * * *", True)])
    operations.remove("it")
    operations.add("it", "greet Ana", "0 * * * *")
    assert listed() == [("it", "0 * * * *", False)]
    with pytest.raises(BadInput, match="needs the name of an entry"):
        operations.resume(by_owner=True)
