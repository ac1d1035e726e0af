"""Assignment mail and a task's own reminder, from the API to the mail."""

import re
from datetime import timedelta

import pytest
from sqlalchemy import insert, select

from shared.mail.sending import outbox
from shared.tasks import notices
from shared.tasks.tables import Task
from taskflow import clock
from taskflow.database import reading, transaction
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.middleware import process
from taskflow.worker.inline import run_in_caller
from taskflow.worker.rescue import rescue
from tests.support.ledger import all_runs, claim
from tests.support.mail_server import text_of
from tests.support.people import client, person
from tests.support.site import configure
from tests.support.waiting import wait_for
from workers.jobs import task_mail
from workers.jobs.task_mail import gather_notices, mail_notices, reminder_due

TASKS = "/api/v1/tasks"


@pytest.fixture
def ledger(no_entries, ledger):
    return ledger


def add(api, title, **fields):
    """Returns its path."""
    reply = api.post(TASKS, json={"title": title, **fields})
    assert reply.status_code == 201, reply.json
    return f"{TASKS}/{reply.json['id']}"


def after(**length):
    return clock.iso(clock.now() + timedelta(**length))


def mailed():
    """Since the last call: each mail's recipient, and the titles that it lists."""
    found = [(mail["To"].split()[0], re.findall(r"^- ([^,\n]+)", text_of(mail), re.MULTILINE)) for mail in outbox]
    outbox.clear()
    return found


def test_one_mail_has_what_came_within_a_minute_from_anyone_and_is_still_theirs(ledger):
    ana, ben, eve = (
        client(person()),
        person("Ben", timezone="Asia/Tokyo"),
        client(person("<b>Eve", email="e@example.com")),
    )
    add(ana, "Report", assigned_to=ben.id, due_at="2099-01-15 10:00")
    ledger.advance(seconds=40)
    add(eve, "<i>Call\nBcc: x", assigned_to=ben.id)
    ana.patch(add(ana, "Taken back", assigned_to=ben.id), json={"assigned_to": " Me"})
    ana.delete(add(ana, "Deleted", assigned_to=ben.id))
    client(ben).patch(add(ana, "Finished", assigned_to=ben.id), json={"status": "done"})
    add(client(ben), "His own", assigned_to="me")
    ledger.advance(seconds=10)
    assert outbox == []

    ledger.advance(seconds=11)
    [mail] = outbox
    assert (mail["Subject"], "From Ana:\n\n- Report, due 2099-01-15 19:00:00\n" in text_of(mail)) == (
        "You have been assigned 2 tasks",
        True,
    )
    assert not re.search("<b>Eve|<i>", text_of(mail, "html"))
    ledger.advance(hours=1)
    assert mailed() == [("Ben", ["Report", "<i>Call Bcc: x"])]


def test_task_that_goes_back_and_forth_is_mailed_once_and_an_edit_not_at_all(ledger):
    ana, ben, cid = client(person()), person("Ben"), person("Cid")
    path = add(ana, "Ball")
    for assignee in (ben, cid) * 5:
        ana.patch(path, json={"assigned_to": assignee.id})
    ledger.advance(minutes=2)
    ana.patch(path, json={"assigned_to": cid.id, "due_at": after(days=9)})
    ledger.advance(minutes=2)
    assert mailed() == [("Cid", ["Ball"])]


def test_heap_from_one_person_is_cut_short_and_hides_nobody_elses(ledger, monkeypatch):
    monkeypatch.setattr(notices, "MAX_LISTED", 2)
    ana, eve, ben = client(person()), client(person("Eve")), person("Ben")
    for hours in (4, 3, 2, 1):
        add(eve, f"Noise {hours}", assigned_to=ben.id, due_at=after(hours=hours))
    add(ana, "Real", assigned_to=ben.id)
    ledger.advance(minutes=2)
    assert "And 2 more." in text_of(outbox[0])
    assert mailed() == [("Ben", ["Noise 1", "Noise 2", "Real"])]


def test_more_tasks_than_a_runs_arguments_hold_are_still_mailed(ledger):
    ana, ben = person(), person("Ben")
    add(client(ana), "Real", assigned_to=ben.id)
    deleted = {"kind": "assignment", "user_id": ben.id, "sender_id": ana.id}
    with transaction() as db:
        db.execute(insert(notices.notices).values(deleted), [{"task_id": 10**15 + each} for each in range(65_000)])
    ledger.advance(minutes=2)
    assert mailed() == [("Ben", ["Real"])]


def test_task_that_is_handed_over_as_it_is_finished_tells_of_the_next(ledger):
    ana, ben = client(person()), person("Ben")
    ana.patch(add(ana, "Water", due_at=after(hours=1), repeat="daily"), json={"assigned_to": ben.id, "status": "done"})
    ledger.advance(minutes=2)
    ana.patch(f"{TASKS}/2", json={"status": "done"})
    ledger.advance(minutes=2)
    assert mailed() == [("Ben", ["Water"])]


@pytest.fixture
def pass_time(ledger, parts):
    """`ledger` applies no limits, so a worker's own stages take the runs."""
    worker = parts()

    def by(**length):
        for step in (timedelta(**length), timedelta(seconds=3)):
            clock.shift += step
            while taken := worker.take() or worker.take():
                worker.execute(*taken.values())

    return by


def test_own_reminders_come_on_time_up_to_a_rate_of_their_own(pass_time):
    ana, start = client(person()), clock.now()
    for number in range(22):
        add(ana, str(number), remind_at=clock.iso(start + timedelta(minutes=2 * number + 1)))
    for number in range(22):
        pass_time(seconds=(start + timedelta(minutes=2 * number + 1) - clock.now()).total_seconds())
        assert mailed() == ([("Ana", [str(number)])] if number < 20 else [])
    pass_time(minutes=30)
    assert mailed() == [("Ana", ["20", "21"])]


def test_reminders_of_one_time_share_a_mail(ledger):
    ana, when = client(person()), after(minutes=1)
    for title in "abcd":
        add(ana, title, remind_at=when)
    ledger.advance(minutes=2)
    assert mailed() == [("Ana", list("abcd"))]


@pytest.mark.parametrize("kind", ["assignment", "reminder"])
def test_flood_is_held_back_without_losing_a_task_or_delaying_another_sender(pass_time, kind):
    ana, eve, ben = client(person()), client(person("Eve")), person("Ben")
    client(ben).patch("/api/v1/me", json={"assignment_mail": kind == "assignment"})

    def give(api, title):
        add(api, title, assigned_to=ben.id, remind_at=after(seconds=50) if kind == "reminder" else None)
        pass_time(minutes=1)

    for number in range(8):
        give(eve, str(number))
    assert mailed() == [("Ben", [title]) for title in "01234"]
    give(ana, "Real")
    give(eve, "8")
    assert mailed() == [("Ben", ["5", "6", "7", "Real"])]
    pass_time(hours=1)
    assert mailed() == [("Ben", ["8"])]


@pytest.mark.parametrize(("field", "other"), [("assignment_mail", "reminders"), ("reminders", "assignment_mail")])
def test_link_in_each_mail_stops_that_kind_alone_and_a_deactivation_stops_both(ledger, taskflow, field, other):
    ana, ben = client(person()), person("Ben")

    def mails():
        outbox.clear()
        add(ana, "Call", assigned_to=ben.id, remind_at=after(minutes=5))
        ledger.advance(minutes=6)
        return {"reminders" if "reminder" in mail["Subject"] else "assignment_mail": mail for mail in outbox}

    link = re.search(r"/unsubscribe\S+", text_of(mails()[field]))[0]
    assert "gets no more mail" in client().post(link).text
    assert (client(ben).get("/api/v1/me").json[field], list(mails())) == (False, [other])
    client().post(link, data={"undo": "yes"})
    assert len(mails()) == 2

    outbox.clear()
    add(ana, "Call", assigned_to=ben.id, remind_at=after(minutes=5))
    taskflow("users:update", ben.email, "--inactive")
    ledger.advance(minutes=6)
    assert outbox == []


def test_reminder_comes_once_at_its_latest_time_to_whoever_has_the_task_then(ledger):
    ana, ben, first = client(person()), person("Ben"), after(hours=2)
    client(ben).patch("/api/v1/me", json={"assignment_mail": False})
    paths = {title: add(ana, title, remind_at=first) for title in ("Back", "Sooner", "Later", "Given")}
    for title, change in [
        ("Back", {"remind_at": after(hours=1)}),
        ("Back", {"remind_at": first}),
        ("Sooner", {"remind_at": after(hours=1)}),
        ("Later", {"remind_at": after(hours=3)}),
        ("Given", {"assigned_to": ben.id}),
    ]:
        ana.patch(paths[title], json=change)
    assert len(ledger.runs(reminder_due, state="queued")) == 4

    ledger.advance(minutes=59)
    for expected in ([], [("Ana", ["Sooner"])], [("Ana", ["Back"]), ("Ben", ["Given"])], [("Ana", ["Later"])]):
        assert sorted(mailed()) == expected
        ledger.advance(hours=1)
    for status in ("done", "todo"):
        assert ana.patch(paths["Back"], json={"status": status, "remind_at": first}).status_code == 200
    ledger.advance(hours=1)
    assert mailed() == []


def test_finishing_deleting_or_null_drops_the_reminder_and_reopening_brings_it_back(database):
    ana = client(person())
    done, deleted, unset, reopened = (add(ana, "a", remind_at=after(hours=1)) for _ in range(4))
    with reading() as db:
        assert db.scalars(select(Task.changed_at)).all() == [None] * 4
    ana.patch(done, json={"status": "done"})
    assert ana.delete(deleted).status_code == 204
    ana.patch(unset, json={"remind_at": None})
    for status in ("done", "todo", "in_progress"):
        ana.patch(reopened, json={"status": status})
    assert [each.state for each in all_runs(job=reminder_due.name)] == ["cancelled"] * 4 + ["queued"]


def test_dropped_reminder_stays_dropped_if_it_is_retried_or_its_mail_was_waiting(ledger, taskflow):
    ana = client(person())
    path = add(ana, "Call", remind_at=after(minutes=1))
    ana.patch(path, json={"remind_at": after(minutes=2)})
    taskflow("queue:retry", 1)
    taskflow("queue:pause", "mail")
    ledger.advance(minutes=3)
    ana.patch(path, json={"remind_at": after(hours=1)})
    taskflow("queue:resume", "mail")
    ledger.work()
    assert ([each.state for each in ledger.runs(mail_notices)], outbox) == (["skipped"], [])


def test_reminder_needs_a_future_time_of_day_and_the_sync_driver_does_not_send_it_early():
    configure(QUEUE_CONNECTION="sync")
    ana = client(person())
    for when, cause in [("2020-01-01 09:00", "future"), ("15 Jan 2099", "time of day"), (5, "must be a time")]:
        assert cause in ana.post(TASKS, json={"title": "a", "remind_at": when}).json["fields"]["remind_at"][0]
    for wait in (after(hours=1), after(days=800)):
        add(ana, "Call", remind_at=wait)
    assert ([each.state for each in all_runs()], outbox) == (["queued"] * 2, [])


def test_worker_that_is_lost_at_either_step_neither_loses_nor_repeats_the_mail(database, monkeypatch):
    monkeypatch.setitem(task_mail.WAITS, "assignment", 0)
    add(client(person()), "Call", assigned_to=person("Ben").id)
    for job in (gather_notices, mail_notices):
        run_id = all_runs(job=job.name)[0].id
        lost = Attempt(claim(run_id), on_end=lambda _: None)
        rescue()
        process(lost)
        run_in_caller(run_id)
    assert (mailed(), [(each.state, each.attempt) for each in all_runs()]) == ([("Ben", ["Call"])], [("done", 2)] * 2)


def test_real_worker_mails_both_through_a_mail_servers_refusal(deployed, smtp, monkeypatch):
    monkeypatch.setitem(task_mail.WAITS, "assignment", 1)
    ana, ben = client(person()), person("Ben")
    smtp.answers[ben.email].append("451 Try later")
    add(ana, "Call", assigned_to=ben.id, remind_at=after(seconds=5))
    deployed.worker()
    wait_for(lambda: len(all_runs(job=mail_notices.name, state="done")) == 2, what="both are sent")
    assert sorted(mail["Subject"] for mail in smtp.mails()) == ["A reminder of a task", "You have been assigned a task"]
