import random
import re
from contextlib import ExitStack
from datetime import timedelta
from email.utils import parsedate_to_datetime
from itertools import pairwise

import pytest
import time_machine
from sqlalchemy import func, insert, select

from shared.mail.sending import outbox
from shared.migrations import migrate
from shared.tasks.tables import Task
from shared.users.accounts import OwnChanges
from shared.users.tables import User
from taskflow import clock
from taskflow.beat.planning import Beat
from taskflow.database import reading, transaction
from taskflow.hosting.keys import seal
from taskflow.ledger.leases import BEAT, Lease
from taskflow.ledger.tables import runs
from taskflow.ledger.waking import WAIT_IS_OVER, wake
from taskflow.schedule import operations, schedule, schedule_clock
from taskflow.schedule.tables import entries
from taskflow.worker.inline import attempt_in_caller, monitored
from tests.support.ledger import all_runs, change, one_attempt, work_off
from tests.support.mail_server import text_of
from tests.support.people import client, person, task
from tests.support.release import on_first_release
from tests.support.site import configure
from workers.jobs import mail_reminders
from workers.jobs.mail_reminders import mail_reminder
from workers.jobs.remind import update_user_and_reminders

LA, TOKYO = "America/Los_Angeles", "Asia/Tokyo"
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def at(text, zone="UTC"):
    return clock.parse_instant(text if text.startswith("2027") else f"2027-01-{text}", clock.parse_zone(zone))


class Site:
    """A beat and a worker, on a clock that jumps from slot to slot."""

    def __init__(self, traveller, monitor):
        self.jump_to, self._monitor = traveller.move_to, monitor

    def start(self):
        self.beat = Beat({name: each for name, each in schedule.entries().items() if "remind" in name}, Lease(BEAT))
        self.beat.tick()

    def run_until(self, end, *, works=True):
        while True:
            self.beat.tick()
            if works:
                self.work()
            if clock.now() >= end:
                return
            with reading() as db:
                self.jump_to(min(end, db.scalar(select(func.min(entries.c.next_slot)))))

    def work(self):
        while queued := self._queued() or (wake(WAIT_IS_OVER) and self._queued()):
            for run_id in queued:
                attempt_in_caller(run_id, self._monitor)

    def _queued(self):
        with reading() as db:
            return db.scalars(select(runs.c.id).where(runs.c.state == "queued").order_by(runs.c.id)).all()


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(schedule_clock, "now", lambda db=None: clock.now())
    with ExitStack() as stack:
        traveller = stack.enter_context(time_machine.travel(at("04 00:00"), tick=False))
        yield Site(traveller, stack.enter_context(monitored(may_kill=False)))


def choose(user, **choices):
    given = OwnChanges(**choices)
    with transaction() as db:
        update_user_and_reminders(db, user.id, given)


def busy(user, start, end, every):
    """Gives them tasks all the way, each named for its due time."""
    dues = [start + every * number for number in range((end - start) // every)]
    rows = [{"title": clock.iso(due), "due_at": due, "created_by": user.id, "assigned_to": user.id} for due in dues]
    with transaction() as db:
        db.execute(insert(Task), rows)
    return dues


def mails(user):
    return [(parsedate_to_datetime(each["Date"]), each) for each in outbox if user.email in each["To"]]


def times(user, zone="UTC"):
    return [f"{sent.astimezone(clock.parse_zone(zone)):%d %H:%M}" for sent, _ in mails(user)]


def listed(mail):
    return re.findall(r"^- (.*), due", text_of(mail), re.MULTILINE)


def own_entries():
    return [each.name for each in operations.list_entries() if each.added]


def test_each_person_is_reminded_at_their_own_time_and_no_run_starts_between(database, site):
    site.start()
    ana, ben, cleo = person(timezone=LA), person("Ben", timezone=LA), person("Cleo")
    changed = client(ana).patch("/api/v1/me", json={"reminder_time": " 8 AM"}).json
    assert (changed["reminder_time"], changed["overdue_reminders"]) == ("08:00", False)
    assert client(cleo).patch("/api/v1/me", json={"reminder_time": "08:00", "timezone": TOKYO}).status_code == 200
    for user in (ana, ben, cleo):
        busy(user, at("04 00:30"), at("08 00:00"), 6 * HOUR)
    site.run_until(at("06 00:00"))

    assert times(ana, LA) == ["03 16:00", "04 08:00", "05 08:00"]
    assert times(ben, LA) == ["04 01:00", "05 01:00"]
    assert times(cleo, TOKYO) == ["04 09:00", "05 08:00", "06 08:00"]
    assert len(all_runs()) == 16


def test_time_of_day_is_read_as_people_type_it():
    assert {OwnChanges(reminder_time=each).reminder_time for each in ("8:30 p.m.", "8:30PM", "20:30:00")} == {"20:30"}


@pytest.mark.parametrize("typed", ["25:00", "8:60", "", "noonish", "08:00:30", "08:00+02:00", 8, "8\0"])
def test_what_is_no_time_of_day_is_refused(typed):
    refused = client(person()).patch("/api/v1/me", json={"reminder_time": typed})
    assert (refused.status_code, list(refused.json["fields"]), own_entries()) == (422, ["reminder_time"], [])


def test_a_time_has_an_entry_while_someone_has_chosen_it(site, taskflow):
    site.start()
    ana, ben = person(), person("Ben")
    for user in (ana, ben):
        choose(user, reminder_time="8:00")
    assert own_entries() == ["tasks:remind-at 08:00 UTC"]
    taskflow("users:update", ben.email, "--timezone", TOKYO)
    assert client(ana).patch("/api/v1/me", json={"reminder_time": None}).json["reminder_time"] is None
    assert own_entries() == ["tasks:remind-at 08:00 Asia/Tokyo"]

    operations.remove(*own_entries())
    site.run_until(at("04 09:00"))
    assert own_entries() == ["tasks:remind-at 08:00 Asia/Tokyo"]


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ("08:00", {"reminder_time": "18:00"}, ["04 08:00", "05 08:00", "06 18:00"]),
        ("18:00", {"reminder_time": "15:00"}, ["04 18:00", "05 15:00", "06 15:00"]),
        ("18:00", {"reminder_time": "08:00"}, ["04 18:00", "05 12:00", "06 08:00"]),
        ("08:00", {"reminder_time": None}, ["04 08:00", "05 08:00", "06 09:00"]),
        (None, {"reminder_time": "18:00"}, ["04 09:00", "05 09:00", "06 18:00"]),
        ("08:00", {"timezone": LA}, ["04 08:00", "05 08:00", "06 16:00"]),
    ],
)
def test_change_at_noon_neither_doubles_nor_drops_a_reminder(site, first, then, expected):
    site.start()
    choose(ana := person(), reminder_time=first)
    dues = busy(ana, at("04 18:30"), at("07 00:00"), HOUR)
    site.run_until(at("05 12:00"))
    choose(ana, **then)
    site.run_until(at("06 23:00"))
    assert times(ana) == expected
    assert {title for _, mail in mails(ana) for title in listed(mail)} == set(map(clock.iso, dues))


def test_newcomer_who_chooses_a_time_that_has_passed_still_gets_todays(site):
    site.start()
    task(ana := person(), "Today", to=ana, due_at=at("04 15:00"))
    site.run_until(at("04 08:30"))
    choose(ana, reminder_time="08:00")
    site.run_until(at("05 12:00"))
    assert (times(ana), listed(outbox[0])) == (["04 08:30"], ["Today"])


@pytest.mark.parametrize("joined", ["04 00:00", "04 10:00"])
def test_move_to_a_time_that_has_passed_brings_todays_at_once_and_only_once(site, joined):
    site.start()
    site.run_until(at(joined))
    ana = person()
    site.run_until(at("04 12:00"))
    task(ana, "Today", to=ana, due_at=at("04 15:00"))
    for time in ("11:00", "10:00"):
        choose(ana, reminder_time=time)
        site.work()
    site.run_until(at("05 12:00"))
    assert (times(ana), listed(outbox[0])) == (["04 12:00"], ["Today"])


def test_task_that_comes_between_two_reminders_is_in_the_second_and_in_no_later_one(database, site):
    site.start()
    ana, ben = person(), person("Ben")
    moved = task(ana, "Moved", to=ana, due_at=at("04 10:00"))
    handed_on = task(ana, "Handed on", to=ben, due_at=at("04 11:00"))
    reopened = task(ana, "Reopened", to=ana, due_at=at("04 12:00"), status="done")
    task(ana, "Told", to=ana, due_at=at("04 13:00"))
    site.run_until(at("04 14:00"))
    api = client(ana)
    api.post("/api/v1/tasks", json={"title": "New", "assigned_to": ana.id, "due_at": "2027-01-04 16:00"})
    changes = {moved: {"due_at": "2027-01-04 15:00"}, handed_on: {"assigned_to": ana.id}, reopened: {"status": "todo"}}
    for each, body in changes.items():
        api.patch(f"/api/v1/tasks/{each.id}", json=body)
    site.run_until(at("07 00:00"))

    expected = [["Moved", "Told"], ["Handed on", "Reopened", "Moved", "New"]]
    assert [listed(mail) for _, mail in mails(ana)] == expected
    assert "These fell due since your last reminder.\n\n- Handed on" in text_of(outbox[-1])
    assert client(ana).get(f"/api/v1/tasks/{moved.id}").json["updated_at"] == "2027-01-04 14:00:00"


def test_choices_that_are_sent_again_unchanged_bring_no_mail_and_lose_no_task(site):
    site.start()
    choose(ana := person(), reminder_time="08:00")
    site.run_until(at("04 12:00"))
    task(ana, "Missed", to=ana, due_at=at("04 13:00"))
    site.run_until(at("04 14:00"))
    choose(ana, reminder_time="08:00", reminders=True)
    site.run_until(at("06 00:00"))
    assert (times(ana), listed(outbox[0])) == (["05 08:00"], ["Missed"])


def test_task_that_a_move_to_a_later_hour_passes_is_in_that_reminder(site):
    site.start()
    task(ana := person(), "Passed", to=ana, due_at=at("04 12:00"))
    choose(ana, reminder_time="18:00")
    site.run_until(at("06 00:00"))
    assert (times(ana), listed(outbox[0])) == (["04 18:00"], ["Passed"])


def test_tasks_that_a_full_reminder_only_counts_are_listed_in_the_next(site):
    site.start()
    dues = busy(ana := person(), at("04 10:00"), at("06 08:00"), timedelta(minutes=23))
    site.run_until(at("08 00:00"))
    assert sorted(title for mail in outbox for title in listed(mail)) == list(map(clock.iso, dues))
    assert (times(ana), "And 11 more." in text_of(outbox[0])) == (["04 09:00", "05 09:00", "06 09:00"], True)


def test_task_that_comes_between_a_mail_and_its_repeated_attempt_is_not_taken_for_listed(site, monkeypatch):
    site.start()
    task(ana := person(), "First", to=ana, due_at=at("04 15:00"))
    site.run_until(at("04 09:00"), works=False)
    one_attempt(all_runs()[0].id)
    with monkeypatch.context() as dying:
        dying.setattr(mail_reminders, "mark_as_told", lambda sent: 1 / 0)
        one_attempt(all_runs()[1].id)
    task(ana, "Second", to=ana, due_at=at("04 16:00"))
    site.run_until(at("06 00:00"))
    assert [listed(mail) for mail in outbox] == [["First"], ["First", "Second"]]


def test_user_cannot_end_an_operators_pause_of_their_time_by_choosing_it_again(site):
    site.start()
    task(ana := person(), to=ana, due_at=at("05 12:00"))
    choose(ana, reminder_time="08:00")
    operations.pause("tasks:remind-at 08:00 UTC")
    site.run_until(at("04 13:00"))
    task(ana, to=ana, hours=1)
    for time in ("20:00", "08:00"):
        choose(ana, reminder_time=time)
    site.run_until(at("06 00:00"))
    assert outbox == []


def only_in_production():
    schedule.remove("tasks:remind")
    schedule.command("tasks:remind").daily_at("09:00").environments("production")


@pytest.mark.parametrize(
    ("stop", "cause"),
    [
        (lambda: operations.pause("tasks:remind"), "paused"),
        (operations.pause, "paused"),
        (lambda: schedule.remove("tasks:remind"), "not in the schedule"),
        (only_in_production, "production"),
    ],
)
def test_stopping_the_entry_stops_every_daily_reminder_but_not_a_triggered_one(site, stop, cause):
    stop()
    site.start()
    people = _, ben, cleo = person(), person("Ben"), person("Cleo")
    for user in people:
        task(user, to=user, due_at=at("04 15:00"))
    choose(ben, reminder_time="08:00")
    choose(cleo, reminder_time="08:00")
    site.run_until(at("04 07:00"))
    choose(cleo, reminder_time="06:00")
    site.run_until(at("05 00:00"))
    assert outbox == []
    assert all(cause in each.reason for each in all_runs())

    operations.trigger("tasks:remind-at 08:00 UTC")
    task(ben, "Soon", to=ben, hours=1)
    site.work()
    assert times(ben) == ["05 00:00"]


def test_default_reminder_reaches_over_a_day_of_25_hours(site):
    configure(SCHEDULE_TIMEZONE="Europe/Berlin")
    site.jump_to(at("2027-10-30 00:00"))
    site.start()
    task(ana := person(), "Early", to=ana, due_at=at("2027-10-31 08:30", "Europe/Berlin"))
    site.run_until(at("2027-11-01 00:00"))
    assert times(ana, "Europe/Berlin") == ["30 09:00"]


@pytest.mark.parametrize("down", ["beat", "workers"])
def test_after_an_outage_one_mail_tells_what_was_missed_and_is_that_days(site, down):
    site.start()
    choose(ana := person(), reminder_time="08:00")
    for title, due in {"On the dot": "05 08:00", "Missed": "05 15:00", "Ahead": "07 07:00"}.items():
        task(ana, title, to=ana, due_at=at(due))
    site.run_until(at("04 12:00"))
    site.jump_to(at("06 06:00")) if down == "beat" else site.run_until(at("06 06:00"), works=False)
    site.run_until(at("06 23:00"))
    assert times(ana) == ["04 08:00", "06 06:00"]
    assert listed(outbox[1]) == ["Ahead", "Missed"]
    assert "These fell due since your last reminder.\n\n- Missed" in text_of(outbox[1])


@pytest.mark.parametrize("back", ["05 07:00", "05 10:00"])
def test_mail_that_waits_into_the_next_day_is_that_days_only_one(site, back):
    site.start()
    busy(ana := person(), at("04 09:30"), at("07 00:00"), 6 * HOUR)
    site.run_until(at("04 09:00"), works=False)
    one_attempt(all_runs()[0].id)
    site.run_until(at(back), works=False)
    site.run_until(at("05 23:00"))
    assert times(ana) == [back]
    assert len(listed(outbox[0])) == 8


def test_next_reminder_makes_up_for_one_that_was_refused(site, smtp):
    site.start()
    task(ana := person(), "Missed", to=ana, due_at=at("04 15:00"))
    smtp.answers[ana.email] = ["550 5.2.2 Mailbox full"]
    site.run_until(at("07 00:00"))
    assert [(mail["Subject"], listed(mail)) for mail in smtp.mails()] == [("Your overdue tasks", ["Missed"])]


def test_reminders_that_were_off_bring_no_backlog(site):
    site.start()
    choose(ana := person(), reminders=False)
    busy(ana, at("04 12:00"), at("08 12:00"), DAY)
    site.run_until(at("07 00:00"))
    choose(ana, reminders=True)
    site.run_until(at("08 00:00"))
    assert [listed(mail) for mail in outbox] == [["2027-01-07T12:00:00Z"]]


def test_newly_overdue_task_is_worth_one_mail_and_old_ones_only_ride_along(database, site):
    site.start()
    ana, ben = person(), person("Ben")
    assert client(ana).patch("/api/v1/me", json={"overdue_reminders": True}).json["overdue_reminders"] is True
    for user in (ana, ben):
        for title, due in {"Old": "01 12:00", "First": "05 12:00", "Second": "09 12:00"}.items():
            task(user, title, to=user, due_at=at(due))
        task(user, "Done", to=user, due_at=at("07 12:00"), status="done")
    site.run_until(at("12 12:00"))

    assert [(sent.day, mail["Subject"], listed(mail)) for sent, mail in mails(ana)] == [
        (4, "Your overdue tasks", ["Old"]),
        (5, "Your tasks due soon", ["First", "Old"]),
        (6, "Your overdue tasks", ["First", "Old"]),
        (9, "Your tasks due soon", ["Second", "First", "Old"]),
        (10, "Your overdue tasks", ["Second", "First", "Old"]),
    ]
    assert [(sent.day, listed(mail)) for sent, mail in mails(ben)] == [(4, ["Old"]), (5, ["First"]), (9, ["Second"])]


def test_overdue_list_is_brief_and_a_run_by_hand_does_not_nag_either(taskflow):
    choose(ana := person(), overdue_reminders=True)
    for hours in range(1, 14):
        task(ana, f"{hours} late", to=ana, hours=-hours)
    taskflow("tasks:remind")
    assert taskflow("tasks:remind") == "No tasks are due soon.\n"
    [mail] = outbox
    assert listed(mail) == [f"{hours} late" for hours in range(1, 11)]
    assert all("And 3 more." in text_of(mail, kind) for kind in ("plain", "html"))


def test_operators_own_entries_mail_everybody_each_time(site):
    schedule.remove("tasks:remind")
    schedule.command("tasks:remind").twice_daily(9, 15)
    site.start()
    task(ana := person(), to=ana, hours=20)
    site.run_until(at("04 16:00"))
    assert times(ana) == ["04 09:00", "04 15:00"]


def test_mail_queued_by_the_first_release_is_sent():
    task(ana := person(), "Soon", to=ana, hours=1)
    stored = f'{{"user_id": 1, "until": "{clock.iso(clock.now() + DAY)}", "series": null}}'
    change(mail_reminder.dispatch(0, clock.now(), None), arguments=seal(stored))
    work_off()
    assert [listed(mail) for mail in outbox] == [["Soon"]]


@pytest.mark.processes
def test_upgrade_on_the_day_of_a_reminder_goes_on_from_it(empty_database, request):
    slot = clock.now().replace(hour=0, minute=0, second=0, microsecond=0)
    on_first_release(f"""
        from datetime import datetime, timedelta
        from sqlalchemy import update
        from shared.database import transaction
        from shared.queue.tables import runs
        from shared.schedule import operations
        from shared.tasks.tables import Task
        from shared.users.tables import User

        slot = datetime.fromisoformat("{slot}")
        operations.trigger("tasks:remind")
        with transaction() as db:
            db.add(User(name="Ana", email="ana@example.com", password_hash="", stamp="", created_at=slot))
            db.flush()
            for title, hours in [("Old", -99), ("Told", 20), ("Between", 30), ("Ahead", 50)]:
                due = slot + timedelta(hours=hours)
                db.add(Task(title=title, created_by=1, assigned_to=1, due_at=due, created_at=slot))
            db.execute(update(runs).values(slot=slot, state="done", finished_at=slot))
    """)
    migrate()
    site = request.getfixturevalue("site")
    site.jump_to(slot + 12 * HOUR)
    site.start()
    with reading() as db:
        ana = db.get_one(User, 1)
    choose(ana, reminder_time="18:00")
    site.run_until(slot + 2 * DAY)
    assert [(sent - slot, listed(mail)) for sent, mail in mails(ana)] == [(42 * HOUR, ["Ahead", "Between"])]


def test_welcome_promises_reminders_only_of_assigned_tasks():
    client().post("/api/v1/auth/register", json={"name": "A", "email": "a@example.com", "password": "long enough"})
    work_off()
    assert all("assigned to you" in text_of(outbox[0], kind) for kind in ("plain", "html"))


# Their clocks change at 02:00, at midnight, by half an hour, and never.
ZONES = [LA, "Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"]
TIMES = [None, "00:00", "00:30", "01:30", "02:15", "02:30", "08:00", "18:00", "23:30"]


def clock_changes():
    days = [at("2027-01-01") + DAY * number for number in range(365)]
    zones = list(map(clock.parse_zone, ZONES))
    offsets = [(day, [day.astimezone(zone).utcoffset() for zone in zones]) for day in days]
    return [
        (day, zone)
        for (day, before), (_, after) in pairwise(offsets)
        for zone, old, new in zip(ZONES, before, after, strict=True)
        if old != new
    ]


def zone_at(moves, when):
    return clock.parse_zone([name for since, name in moves if since <= when][-1])


@pytest.mark.parametrize(("day", "zone"), clock_changes(), ids=lambda each: str(each)[:19])
def test_one_reminder_a_day_and_no_task_between_two_around_each_clock_change(site, day, zone):
    dice = random.Random(f"{day} {zone}")
    start, end = day - 3 * DAY, day + 3 * DAY
    configure(SCHEDULE_TIMEZONE=dice.choice([zone, "UTC"]))
    site.jump_to(start)
    site.start()
    steady, restless = [person("Steady", timezone=zone)], [person(name, timezone=zone) for name in ("Ana", "Ben")]
    for user in steady + restless:
        choose(user, reminder_time=dice.choice(TIMES))
        dues = busy(user, start, end + 2 * DAY, timedelta(minutes=110))
    moves = {user.id: [(start, zone)] for user in steady + restless}
    site.run_until(start + DAY)

    outages = []
    for moment in sorted(start + DAY + timedelta(minutes=dice.randrange(1, 4 * 1440)) for _ in range(7)):
        if dice.random() < 0.2:
            outages.append((clock.now(), moment))
            site.jump_to(moment) if dice.random() < 0.5 else site.run_until(moment, works=False)
        else:
            site.run_until(moment)
        user = dice.choice(restless)
        if dice.random() < 0.5:
            choose(user, reminder_time=dice.choice(TIMES))
        else:
            moves[user.id].append((moment + timedelta(seconds=1), dice.choice(ZONES)))
            site.jump_to(moves[user.id][-1][0])
            choose(user, timezone=moves[user.id][-1][1])
        site.run_until(clock.now())
    site.run_until(end)

    for user in steady + restless:
        sent, received = zip(*mails(user), strict=True)
        for earlier, later in pairwise(sent):
            there, here = (zone_at(moves[user.id], when) for when in (earlier, later))
            # After a move, the earlier one has a date in the new zone, and one in the zone where it arrived.
            days = [(later.astimezone(here).date() - earlier.astimezone(each).date()).days for each in (here, there)]
            was_out = any(began < later and earlier < ended for began, ended in outages)
            assert days[0] >= 1, ("two on one day", user.name, earlier, later)
            assert min(days) <= 1 or was_out, ("a day without one", user.name, earlier, later)
        assert end - sent[-1] < 2 * DAY
        told = {title for mail in received for title in listed(mail)}
        assert [due for due in dues if due <= sent[-1] and clock.iso(due) not in told] == []
        if user in steady and not outages:
            assert not any("fell due since" in text_of(mail) for mail in received[1:])
