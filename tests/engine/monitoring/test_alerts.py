import json
from datetime import timedelta

import pytest
import time_machine

from shared.mail.errors import MailError
from shared.mail.sending import outbox, render, send
from taskflow import clock, job
from taskflow.beat.planning import Beat
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.leases import BEAT, WORKER, Lease
from taskflow.monitoring.findings import current_findings
from taskflow.monitoring.watcher import Watcher
from taskflow.schedule import schedule
from taskflow.schedule.operations import trigger
from tests.support.chat_tools import SLACK, ChatTools
from tests.support.jobs import fail, quick
from tests.support.ledger import claim, end, work_off
from tests.support.mail_server import text_of
from tests.support.people import client, person
from tests.support.site import configure


@pytest.fixture
def watch():
    """Let time pass, and have a healthy beat and worker each make a round."""
    person("Root", admin=True)
    leases = [Lease(BEAT), Lease(WORKER, {"queues": ["default", "mail"], "jobs": sorted(known_jobs()), "threads": 0})]
    watchers = [Watcher(lease) for lease in leases]
    with time_machine.travel(clock.now(), tick=False) as traveller:

        def rounds(*pauses):
            for seconds in pauses:
                traveller.shift(seconds)
                for lease in leases:
                    lease.renew()
                for watcher in watchers:
                    watcher.watch()

        yield rounds


def subjects():
    return [mail["Subject"].removeprefix("[TaskFlow] ") for mail in outbox]


def test_flood_of_failures_is_one_alert_that_quotes_no_argument(webhook, watch):
    for _ in range(3):
        fail.using().dispatch_many([{"message": "hunter2"}] * 4)
        work_off()
        watch(60)
    assert subjects() == ["Alert: Runs have failed"]
    assert "test:fail (4). The latest is run 4: ValueError." in text_of(outbox[0])
    watch(900, 900)
    assert subjects() == ["Alert: Runs have failed", "Recovered: Runs have failed"]
    assert [(each["key"], each["status"]) for each in webhook] == [("failures", "firing"), ("failures", "recovered")]
    assert "hunter2" not in f"{webhook} {[text_of(mail) for mail in outbox]}"


def test_trouble_that_passes_within_the_grace_wakes_nobody(watch, taskflow):
    configure(ALERT_EMAILS="On call <oncall@example.com>; boss@example.com")
    brief = quick.using(queue="unserved").dispatch()
    watch(0, 20)
    taskflow("queue:cancel", brief)
    watch(20, 60)
    assert outbox == []

    quick.using(queue="unserved").dispatch()
    watch(0, 31, 31)
    assert [mail["To"] for mail in outbox] == ["oncall@example.com", "boss@example.com"]
    assert "no worker serves the queue unserved" in text_of(outbox[0])


def test_entry_that_keeps_being_skipped_names_the_run(no_entries, watch):
    schedule.job(quick).every_minute()
    beat = Beat(schedule.entries(), Lease(BEAT))
    for _ in range(7):
        beat.tick()
        beat.lease.release()
        watch(60)
    assert subjects() == ["Alert: An entry keeps being skipped"]
    assert "'test:note' has skipped 4 slots behind run 1." in text_of(outbox[0])
    end(claim(1))
    watch(1)
    assert len(outbox) == 2


def test_stuck_export_and_unreachable_redis_are_named(redis, watch, taskflow):
    client(person()).post("/api/v1/exports")
    taskflow("queue:pause", "exports")
    redis.stop()
    watch(0, 31, 3600)
    redis.start()
    watch(1)
    assert subjects() == ["Alert: Redis is unreachable", "Alert: Exports are stuck", "Recovered: Redis is unreachable"]


def test_dead_mail_server_is_reported_by_webhook_and_by_mail_once_it_is_back(smtp, webhook, watch):
    smtp.stop()
    with pytest.raises(MailError):
        send(render("welcome", to="ana@example.com"))
    watch(0, 31, 31)
    assert [(each["title"], each["status"]) for each in webhook] == [("The mail server is unreachable", "firing")]
    smtp.start()
    watch(31, 31)
    assert [each["status"] for each in webhook] == ["firing", "recovered"]
    assert [mail["Subject"].split()[1] for mail in smtp.mails("root@example.com")] == ["Alert:", "Recovered:"]


def test_webhooks_lasting_refusal_is_a_finding_until_it_takes_what_waits(watch, taskflow):
    with ChatTools() as chat:
        configure(ALERT_WEBHOOK_URL=chat.url(SLACK))
        chat.refusal = (410, f"channel_is_archived at {SLACK}")
        fail.dispatch()
        work_off()
        watch(0, 10)
        assert [each.key for each in current_findings()] == ["failures"], "once may be a hiccup"
        watch(21, 5)
        assert subjects() == ["Alert: Runs have failed", "Alert: The webhook takes no alerts"]
        for told in (text_of(outbox[1]), taskflow("doctor", code=1)):
            assert "410: Gone (channel_is_archived" in told
            assert SLACK.rpartition("/")[2] not in told
        chat.refusal = None
        watch(31, 5)
        assert subjects()[2:] == ["Recovered: The webhook takes no alerts"]
        assert "test:fail (1)" in chat.shown[0]


def test_database_outage_is_reported_once_from_memory(postgres, webhook):
    person("Root", admin=True)
    leases = [Lease(BEAT), Lease(BEAT)]
    watchers = [Watcher(lease) for lease in leases]

    def rounds(count):
        for watcher in watchers * count:
            watcher.watch()

    for lease in leases:
        lease.renew()
    rounds(1)
    postgres.stop()
    rounds(1)
    assert outbox == []
    with time_machine.travel(clock.now() + timedelta(seconds=31)):
        rounds(2)
    postgres.start()
    rounds(2)
    assert subjects() == ["Alert: The database is unreachable", "Recovered: The database is unreachable"]
    assert len(webhook) == 2


def test_heartbeat_is_requested_by_a_scheduled_run(webhook, site, taskflow):
    rows = json.loads(site.run("taskflow", "schedule:list", "--json").stdout)
    assert {row["name"]: row["cron"] for row in rows}["monitor:ping"] == "* * * * *"
    taskflow("monitor:ping")
    assert webhook == ["/secret"]


def test_job_that_starts_failing_later_is_announced_too(watch):
    other = job("other", tries=1)(lambda: 1 / 0)
    for failing in (fail, fail, fail, other, other, fail):
        failing.dispatch()
        work_off()
        watch(0, 300)
    assert subjects() == ["Alert: Runs have failed"] * 2
    assert "other (1)" in text_of(outbox[1])


def test_failure_that_keeps_coming_back_stops_announcing_recoveries(watch):
    for _ in range(5):
        fail.dispatch()
        work_off()
        watch(0, 1200)
    assert [each.split(":")[0] for each in subjects()] == ["Alert", "Recovered", "Alert"]
    watch(3600)
    assert len(outbox) == 4


def test_entry_has_not_recovered_until_it_succeeds(no_entries, watch):
    outcomes = [1, 0]
    schedule.call(lambda: 1 / outcomes.pop()).name("nightly").yearly_on((clock.now().month + 5) % 12 + 1, 1, "0:00")
    beat = Beat(schedule.entries(), Lease(BEAT))
    beat.tick()
    beat.lease.release()
    for mails in (1, 2):
        trigger("nightly")
        work_off()
        watch(0, 7200)
        assert len(outbox) == mails


@pytest.mark.parametrize("leader_survives", [True, False])
def test_database_outage_is_reported_once_from_whichever_host_is_left(postgres, redis, leader_survives):
    person("Root", admin=True)
    watchers = []
    for host in "abc":
        lease = Lease(BEAT)
        lease.id = f"{host}:1:x"
        lease.renew()
        watchers.append(Watcher(lease))
    for watcher in watchers:
        watcher.watch()
    postgres.stop()
    for seconds in (0, 31, 61, 600):
        with time_machine.travel(clock.now() + timedelta(seconds=seconds)):
            for watcher in watchers[not leader_survives :]:
                watcher.watch()
    assert subjects() == ["Alert: The database is unreachable"]
