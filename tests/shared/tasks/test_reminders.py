import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import time_machine
from sqlalchemy import update

from shared.mail.sending import outbox
from shared.settings import settings
from shared.tasks.tables import Task
from shared.users.accounts import UserChanges, update_user
from taskflow import clock, result_of
from taskflow.database import reading, transaction
from taskflow.hosting.keys import generate_key
from taskflow.schedule.operations import trigger
from taskflow.schedule.planner import blockers
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import all_runs, change, one_attempt, output, run, work_off
from tests.support.mail_server import text_of
from tests.support.people import client, person, task
from tests.support.site import configure
from workers.jobs.remind import remind


def listed(mail):
    return re.findall(r"^- (.*), due", text_of(mail), re.MULTILINE)


def alter(user, **changes):
    with transaction() as db:
        update_user(db, user.id, UserChanges(**changes))


def test_each_assignee_gets_one_mail_of_what_is_open_and_due(database, taskflow):
    ana, ben, off, gone = (person(name) for name in ("Ana", "Ben", "Off", "Gone"))
    alter(off, reminders=False)
    alter(gone, active=False)
    assert taskflow("tasks:remind") == "No tasks are due soon.\n"
    for title, hours in {"Second": 20, "First": 3, "Far": 72, "Overdue": -1}.items():
        task(ana, title, to=ben, hours=hours)
    task(ana, "Done", to=ben, hours=1, status="done")
    for assignee in (None, off, gone, ana):
        task(ana, "Other", to=assignee, hours=1)

    assert taskflow("tasks:remind").splitlines() == [
        "Assignee | Tasks | Address",
        "---------+-------+----------------",
        "Ana      | 1     | ana@example.com",
        "Ben      | 2     | ben@example.com",
        "2 sent, 0 refused, 0 skipped.",
    ]
    assert [(mail["Subject"], listed(mail)) for mail in outbox] == [
        ("Your tasks due soon", ["Other"]),
        ("Your tasks due soon", ["First", "Second"]),
    ]


def test_by_hand_one_refusal_stops_no_other_and_a_retry_sends_only_the_rest(smtp, taskflow):
    for name in "ABC":
        user = person(name)
        task(user, to=user, hours=1)
    smtp.answers["b@example.com"] = ["550 Mailbox full"]
    assert "Not sent to B <b@example.com>: The recipient was refused: 550" in taskflow("tasks:remind", code=1)
    taskflow("queue:retry", "all")
    work_off()
    assert [mail["To"][0] for mail in smtp.mails()] == ["A", "C", "B"]


def test_mail_is_true_when_it_is_sent(database):
    ana, ben = person(), person("Ben")
    finished, _ = task(ana, "Finished", to=ana, hours=1), task(ana, "Open", to=ana, hours=2)
    task(ana, to=ben, hours=1)
    one_attempt(remind.dispatch())
    with transaction() as db:
        db.execute(update(Task).where(Task.id == finished.id).values(status="done"))
    alter(ben, reminders=False)
    work_off()
    assert [listed(mail) for mail in outbox] == [["Open"]]
    assert [(each.queue, each.state) for each in all_runs()[1:]] == [("mail", "done"), ("mail", "skipped")]


def test_run_counts_its_mails_and_a_stuck_one_blocks_no_later_slot(database, smtp):
    for name in "ABCD":
        user = person(name)
        task(user, to=user, hours=1)
    smtp.answers["b@example.com"] = ["550 Mailbox full"]
    one_attempt(run_id := trigger("tasks:remind"))
    alter(user, reminders=False)
    *others, stuck = all_runs(parent_id=run_id)
    run_in_caller(*(each.id for each in others))

    with reading() as db:
        assert (run(run_id).state, blockers(db, ["tasks:remind"])) == ("suspended", {})
    run_in_caller(stuck.id)
    assert result_of(run_id) == {"sent": 2, "refused": 1, "skipped": 1}
    assert output(run_id).endswith("D        | 1     | d@example.com\n2 sent, 1 refused, 1 skipped.\n")


def test_old_slot_run_late_mails_nothing_stale():
    ana = person()
    for title, hours in {"Past": -2, "Inside": 3, "Next slot's": 5}.items():
        task(ana, title, to=ana, hours=hours)
    for hours_late in (20, 48):
        change(remind.dispatch(), slot=clock.now() - timedelta(hours=hours_late))
    work_off()
    assert [listed(mail) for mail in outbox] == [["Inside"]]


def test_times_are_in_the_recipients_zone_whatever_the_hosts(taskflow):
    ana = person(timezone="Europe/Warsaw")
    task(ana, "Call", to=ana, due_at=clock.parse_instant("2027-01-15T10:00+01:00"))
    for host in ("UTC", "Asia/Tokyo"):
        with time_machine.travel(datetime(2027, 1, 15, tzinfo=ZoneInfo(host))):  # this sets the host's zone too
            taskflow("tasks:remind", "--hours", 48)
    first, second = map(text_of, outbox)
    assert first == second
    assert "Times are in Europe/Warsaw.\n\n- Call, due 2027-01-15 10:00:00\n" in first


def test_long_list_is_cut_and_titles_stay_text(taskflow):
    ana = person()
    task(ana, "<b>x</b>\r\n- Forged, due now\n.\n--=_taskflow--", to=ana, hours=1)
    for _ in range(59):
        task(ana, to=ana, hours=2)
    taskflow("tasks:remind")
    assert len(listed(outbox[0])) == 50
    assert "And 10 more." in text_of(outbox[0])
    assert "&lt;b&gt;x&lt;/b&gt;" in text_of(outbox[0], "html")


def test_one_click_unsubscribe_works_even_after_a_key_rotation(taskflow):
    ana = person()
    task(ana, to=ana, hours=1)
    taskflow("tasks:remind")
    [mail] = outbox
    link = re.fullmatch(r"<http://localhost:3000(/\S+)>", mail["List-Unsubscribe"])[1]
    assert mail["List-Unsubscribe-Post"] == "List-Unsubscribe=One-Click"
    configure(APP_KEY=generate_key(), APP_PREVIOUS_KEYS=settings().app_key)
    stranger = client()

    assert stranger.get(link).status_code == 200
    assert stranger.post(link[:-4] + "AAAA").status_code == 401
    assert client(ana).get("/api/v1/me").json["reminders"] is True
    assert stranger.post(link, data={"List-Unsubscribe": "One-Click"}).status_code == 200
    assert client(ana).get("/api/v1/me").json["reminders"] is False
