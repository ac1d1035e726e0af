"""No password from an entry's command line is stored in clear, logged or mailed."""

import logging

import pytest
from sqlalchemy import select

from shared.mail.sending import outbox
from shared.migrations import declared_schema, migrate
from taskflow import job
from taskflow.base.errors import BadInput, Refused
from taskflow.clock import parse_instant
from taskflow.database import reading
from taskflow.jobs.output import HEAD, TAIL
from taskflow.monitoring.watcher import Watcher
from taskflow.schedule import operations, schedule
from taskflow.schedule.why import why
from tests.support.ledger import all_runs, output, run, work_off
from tests.support.mail_server import text_of
from tests.support.people import person
from tests.support.release import on_first_release

pytestmark = pytest.mark.usefixtures("no_entries")
LINE, NAME = "PGPASSWORD=hunter2 printenv PGPASSWORD; false", "PGPASSWORD=*** printenv PGPASSWORD; false"
PRINTING = "TOKEN=*** printenv TOKEN"
OLD_BEAT = f"""
    import time_machine
    from beat.planning import Beat
    from shared import clock
    from shared.database import transaction
    from shared.operations.watcher import Watcher
    from shared.queue import control, retention
    from shared.queue.leases import BEAT, Lease
    from shared.schedule import operations, schedule
    from tests.support.ledger import all_runs, work_off
    from tests.support.people import person

    line = {LINE!r}
    schedule._definitions.clear()
    schedule.exec(line).hourly().wait_for_previous().email_output_to("ops@example.com")
    beat = Beat(schedule.entries(), Lease(BEAT))

    def tick(time):
        time_machine.travel(clock.parse_instant("2027-01-04 " + time), tick=False).start()
        beat.lease.renew()
        beat.tick(clock.now())
"""


def everything_stored():
    with reading() as db:
        return str([db.execute(select(table)).all() for table in declared_schema().tables.values()])


@pytest.mark.processes
def test_failing_command_leaks_its_password_nowhere(database, clockwork, caplog):
    caplog.set_level(logging.INFO)
    person("Root", admin=True)

    @job("work")
    def work(password: str = "") -> None:
        raise ValueError(f"{password} is wrong")

    with schedule.group().hourly().wait_for_previous().email_output_to("ops@example.com"):
        schedule.exec(LINE)
        schedule.exec(LINE).name("named")
        schedule.command("work --password hunter2")
    operations.add("work --password=hunter2", "work --password=hunter2", "@hourly")
    beat = clockwork.new_beat()
    clockwork.tick("00:30", "01:00")
    work_off()
    operations.pause(LINE)
    beat.lease.renew()
    Watcher(beat.lease).watch()

    mails = [f"{mail['Subject']} {text_of(mail)} {text_of(mail, 'html')}" for mail in outbox]
    assert (len(mails), "Runs have failed" in mails[-1], NAME in mails[-1]) == (4, True, True)
    assert "hunter2" not in f"{everything_stored()} {mails} {[vars(each) for each in caplog.records]}"
    assert output(all_runs(schedule=NAME)[0].id) == "***\n"


@pytest.mark.processes
def test_password_that_a_command_prints_is_masked_in_its_run_for_good_but_not_in_its_file(taskflow, tmp_path):
    # The second time, it lies across the place at which a long output is cut.
    line = f"DB_PASS=hunter2; echo $DB_PASS; printf %{HEAD - 12}s; echo $DB_PASS; printf %{TAIL + 9}s"
    schedule.exec(line).name("it").yearly().send_output_to(str(tmp_path / "all.log"))
    run_id = operations.trigger("it")
    work_off()
    schedule.remove("it")
    shown = taskflow("runs:show", str(run_id)) + taskflow("runs:show", str(run_id), "--json")
    assert ("***" in shown, "characters cut" in shown, "hunt" in shown) == (True, True, False)
    assert (tmp_path / "all.log").read_text().split() == ["hunter2"] * 2


@pytest.mark.parametrize("line", ["exports:prune --password hunter2", "exports:prune --password 'hunter2"])
def test_mistake_in_an_entry_is_named_without_its_password(line):
    schedule.command(line).daily()
    with pytest.raises(BadInput, match="Entry 'exports:prune --password") as failure:
        schedule.entries()
    assert "hunter2" not in str(failure.value)


@pytest.mark.processes
def test_first_releases_entry_carries_on_without_its_password(empty_database, clockwork):
    on_first_release(f"""{OLD_BEAT}
    person("Root", admin=True)
    for time in ("00:30", "01:00", "02:00", "03:00"):
        tick(time)
        work_off()
    Watcher(beat.lease).watch()
    first, second, _ = all_runs(schedule=line)
    with transaction() as db:
        retention.delete_runs(db, [first.id])
        control.forget(db, second.id)
    tick("04:00")
    operations.pause(line)
    """)
    migrate()
    assert "hunter2" not in everything_stored()

    schedule.exec(LINE).hourly().wait_for_previous().email_output_to("ops@example.com")
    clockwork.tick("06:00")
    work_off()
    verdicts = [why(NAME, parse_instant(f"2027-01-04 0{hour}:00")).verdict for hour in range(1, 7)]
    assert verdicts == ["pruned", "pruned", "failed", "failed", "skipped", "skipped"]
    assert [mail["Subject"] for mail in outbox] == [f"Scheduled run failed: {NAME}"]
    assert "hunter2" not in everything_stored() + text_of(outbox[0])
    with pytest.raises(Refused, match="pruned"):
        operations.backfill(NAME, parse_instant("2027-01-04 01:00"), parse_instant("2027-01-04 02:00"))


def printing(word):
    return schedule.exec(f"TOKEN={word} printenv TOKEN").yearly()


def paused():
    return {each.name: each.paused for each in operations.list_entries()}


def test_entries_that_differ_only_in_a_password_need_names():
    printing("one")
    second = printing("two")
    with pytest.raises(BadInput, match=r"'TOKEN=\*\*\* printenv TOKEN' is defined twice, passwords aside.*name\(\)"):
        schedule.entries()
    second.name("second")
    assert list(schedule.entries()) == [PRINTING, "second"]


@pytest.mark.processes
def test_new_password_keeps_the_pause_and_the_queued_run():
    printing("old")
    operations.pause(PRINTING)
    run_id = operations.trigger(PRINTING)
    schedule.remove(PRINTING)
    printing("new")
    work_off()
    assert (output(run_id), paused()) == ("new\n", {PRINTING: True})


@pytest.fixture
def twins(empty_database):
    """From the first release: two entries with a queued run each, of which "one" is paused."""
    on_first_release("""
        from beat.planning import Beat
        from shared import clock
        from shared.queue.leases import BEAT, Lease
        from shared.schedule import operations, schedule
        for word in ("two", "one"):
            schedule.exec(f"TOKEN={word} printenv TOKEN").yearly()
            operations.trigger(f"TOKEN={word} printenv TOKEN")
        Beat(schedule.entries(), Lease(BEAT)).tick(clock.now())
        operations.pause("TOKEN=one printenv TOKEN")
    """)


@pytest.mark.processes
def test_first_releases_twins_follow_the_names_that_they_are_given(twins):
    printing("one").name("first")
    printing("two")
    migrate()
    work_off()
    assert {each.schedule: output(each.id) for each in all_runs()} == {"first": "one\n", PRINTING: "two\n"}
    assert paused() == {"first": True, PRINTING: False}


@pytest.mark.processes
def test_first_releases_twin_never_runs_or_pauses_the_other(twins):
    printing("two")
    migrate()
    assert "TOKEN=one" not in everything_stored()
    work_off()
    assert ([output(1), output(2)], paused()) == (["two\n", ""], {PRINTING: False})
    printing("one").name(run(2).schedule)
    work_off()
    assert output(2) == "one\n"
