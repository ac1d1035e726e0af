from datetime import datetime, time, timedelta

import pytest
import time_machine
from sqlalchemy import select

from shared.mail.sending import outbox
from shared.users.tables import User
from taskflow import clock, result_of
from taskflow.database import reading, transaction
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.transitions import mark_stopped
from taskflow.ledger.waking import WAIT_IS_OVER, wake
from taskflow.operations import control
from tests.support.ledger import all_runs, change, claim, one_attempt, output, run, work_off
from tests.support.mail_server import text_of
from tests.support.people import task
from workers.jobs import mail_reminders, remind
from workers.jobs.remind import remind_at


@pytest.fixture
def crowd(monkeypatch):
    """Gives a daily run that has queued two batches of three, and one mail alone."""
    monkeypatch.setattr(mail_reminders, "CROWD", 7)
    monkeypatch.setattr(mail_reminders, "BATCH", 3)
    monkeypatch.setattr(remind, "MAX_SHOWN", 2)
    with transaction() as db:
        people = [User(name=name, email=f"{name}@example.com", password_hash="", stamp="") for name in "abcdefg"]
        for user in people:
            user.reminder_time = "08:00"
        db.add_all(people)
    for user in people:
        task(user, f"Task of {user.name}", to=user, hours=1)
    one_attempt(run_id := remind_at.dispatch("08:00", "UTC"))
    return run_id


def recipients(mails):
    return "".join(sorted(mail["To"][0] for mail in mails))


def marked():
    with reading() as db:
        return "".join(db.scalars(select(User.name).where(User.overdue_checked_at.is_not(None)).order_by(User.id)))


def test_in_a_crowd_only_a_mail_that_fails_gets_a_run_of_its_own(database, smtp, crowd, taskflow):
    smtp.answers["a@example.com"] = ["451 4.7.1 Greylisted"]
    smtp.answers["b@example.com"] = ["550 5.1.1 No such user"] * 2
    taskflow("users:update", "d@example.com", "--no-reminders")
    work_off()

    assert (recipients(smtp.mails()), marked()) == ("acefg", "acefg")
    assert all(text_of(mail).count("Task of") == text_of(mail).count(f"of {mail['To'][0]},") for mail in smtp.mails())
    assert [each.state for each in all_runs(job="tasks:mail-reminder")] == ["done", "done", "failed"]
    assert result_of(crowd) == {"sent": 5, "refused": 1, "skipped": 1}
    assert output(crowd).endswith("b@example.com\nAnd 5 more.\n5 sent, 1 refused, 1 skipped.\n")


def test_batch_that_breaks_halfway_repeats_no_mail(crowd, monkeypatch):
    send = mail_reminders.send

    def breaking_once(mail):
        send(mail)
        if mail.name == "b":
            monkeypatch.setattr(mail_reminders, "send", send)
            raise RuntimeError

    monkeypatch.setattr(mail_reminders, "send", breaking_once)
    work_off()
    assert (recipients(outbox), marked(), result_of(crowd)["sent"]) == ("abcdefg", "abcdefg", 7)


def test_mail_that_always_breaks_holds_back_no_other_of_its_batch(crowd, monkeypatch):
    send = mail_reminders.send
    monkeypatch.setattr(mail_reminders, "send", lambda mail: 1 / 0 if mail.name == "b" else send(mail))
    work_off()
    assert (recipients(outbox), result_of(crowd)) == ("acdefg", {"sent": 6, "refused": 1, "skipped": 0})


def test_batch_that_dies_and_goes_on_past_midnight_sends_the_new_days_mails(crowd, monkeypatch):
    with monkeypatch.context() as dying:
        dying.setattr(mail_reminders, "mark_as_told", lambda sent: 1 / 0)
        one_attempt(all_runs(job="tasks:mail-reminders")[0].id)
    assert recipients(outbox) == "abc"
    outbox.clear()
    tomorrow = datetime.combine(clock.now().date() + timedelta(days=1), time(7), clock.now().tzinfo)
    with time_machine.travel(tomorrow):
        work_off()
    assert recipients(outbox) == marked() == "abcdefg"


def cancel(run_id):
    with transaction() as db:
        control.cancel(db, run_id)


def test_slow_batch_hands_its_mails_on_and_those_cancelled_before_a_try_are_skipped(crowd, monkeypatch):
    monkeypatch.setattr(mail_reminders, "BATCH_SECONDS", 0)
    for job in ("tasks:mail-reminders", "tasks:mail-reminder"):
        cancel(all_runs(job=job)[0].id)
    work_off()
    assert (recipients(outbox), len(all_runs(job="tasks:mail-reminder"))) == ("def", 4)
    assert result_of(crowd) == {"sent": 3, "refused": 0, "skipped": 4}


def test_batch_that_is_cancelled_halfway_counts_what_became_of_each_mail(database, smtp, crowd):
    smtp.answers["b@example.com"] = ["451 4.7.1 Greylisted"]
    smtp.answers["c@example.com"] = ["550 5.1.1 No such user"]
    one_attempt(batch := all_runs(job="tasks:mail-reminders")[0].id)
    one_attempt(all_runs(job="tasks:mail-reminder")[1].id)
    cancel(batch)
    work_off()
    assert (recipients(smtp.mails()), result_of(crowd)) == ("abdefg", {"sent": 6, "refused": 1, "skipped": 0})


def test_batch_that_fails_counts_only_its_unsent_mails_as_refused(crowd, monkeypatch):
    send = mail_reminders.send
    monkeypatch.setattr(mail_reminders, "send", lambda mail: 1 / 0 if mail.name == "b" else send(mail))
    change(all_runs(job="tasks:mail-reminders")[0].id, tries=1)
    work_off()
    assert (recipients(outbox), result_of(crowd)) == ("adefg", {"sent": 5, "refused": 2, "skipped": 0})


def test_count_waits_for_a_cancelled_batch_that_may_still_be_sending(crowd):
    (lease := Lease(WORKER, {"queues": ["elsewhere"]})).renew()
    sending = claim(all_runs(job="tasks:mail-reminders")[0].id, lease.id)
    cancel(sending.run_id)
    for each in all_runs(state="queued"):
        one_attempt(each.id)
    wake(WAIT_IS_OVER)
    one_attempt(crowd)
    assert "still stopping" in run(crowd).reason
    with transaction() as db:
        mark_stopped(db, [(sending.run_id, sending.attempt)])
    work_off()
    assert result_of(crowd) == {"sent": 4, "refused": 0, "skipped": 3}
